"""Write the tokens of a folder, or of a mix of folders, in another trainer's format, without tokenizing again."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from sharder import units
from sharder.commands import export_formats
from sharder.commands.export_stream import ExportedStream, FolderTokens, MixedTokens, Share
from sharder.errors import UsageError
from sharder.folder import files
from sharder.folder.lock import locked
from sharder.folder.state import FolderState, has_manifest
from sharder.loader.mix import check_mix, check_same_tokenizer
from sharder.loader.order import whole_weights
from sharder.loader.stream import open_stream
from sharder.terminal import get_logger
from sharder.tokenizer import loading
from sharder.tokenizer.tokenizer import END_OF_TEXT, load_folder_tokenizer, token_id

log = get_logger(__name__)

_MOST_SHARE_ERROR = 0.02
EXPORTERS = {
    "npy": export_formats.export_npy,
    "llmc": export_formats.export_llmc,
    "nanogpt": export_formats.export_nanogpt,
    "megatron": export_formats.export_megatron,
    "olmo": export_formats.export_olmo,
}


@dataclass(frozen=True)
class Exported:
    """The fields are keys of `export --json`."""

    files: list[str]
    setting: str  # what points the trainer at them
    notes: list[str]
    shares: list[Share]  # of a mix


@dataclass(frozen=True)
class MixRequest:
    """What is asked beyond a copy of one folder."""

    others: Sequence[Path]
    weights: Sequence[float]  # of all
    max_tokens: int | None


def export(folder: Path, format: str, out: Path, eos: str | None = None, mix: MixRequest | None = None) -> Exported:
    """No file gets its name until all are written."""
    if has_manifest(out):
        raise UsageError(f"{out} is a folder of shards itself. Choose another with --out.")
    first = _open_folder(folder)
    eos_id, notes = _eos_for(first.stream.folder_state, format, eos)
    mixed = _open_mix(first, mix, notes) if mix else None
    tokens = ExportedStream(mixed or first, eos_id)
    tokens.notes += notes
    temp_files: dict[str, Path] = {}

    @contextmanager
    def create(name: str) -> Iterator[BinaryIO]:
        temp_files[name] = files.temp_path(out)
        with temp_files[name].open("wb") as file:
            yield file
            files.sync(file)

    def still_needed() -> int:
        return tokens.num_tokens * first.stream.dtype.itemsize - shutil.disk_usage(out.absolute().parent).free

    with files.explaining_disk_errors(out, still_needed), locked(out):
        setting = EXPORTERS[format](tokens, create, out.absolute())
        for name, temp_file in temp_files.items():
            if os.path.lexists(out / name):
                files.check_replaceable(out / name, files.sha256(temp_file))
        for name, temp_file in temp_files.items():
            files.publish(temp_file, out / name)
    for note in tokens.notes:
        log.warning("%s", note)
    return Exported(list(temp_files), setting, tokens.notes, mixed.shares if mixed else [])


def _open_folder(folder: Path) -> FolderTokens:
    """An export hashes all that it copies, whatever is known of it."""
    return FolderTokens(open_stream(folder, split=None, verify=False))


def _open_mix(first: FolderTokens, mix: MixRequest, notes: list[str]) -> MixedTokens:
    folders = [first, *map(_open_folder, mix.others)]
    check_mix([each.stream.folder for each in folders], mix.weights)
    for other in folders[1:]:
        check_same_tokenizer(first.stream, other.stream)
    weights = whole_weights(mix.weights)
    used = [ExportedStream(each, eos=None) for each, weight in zip(folders, weights, strict=True) if weight]
    mixed = MixedTokens(used, [weight for weight in weights if weight], mix.max_tokens)
    notes += [note for each in used for note in each.notes]
    with_val = [share.folder for share in mixed.shares if share.split == "val"]
    if with_val and len(with_val) < len(used):
        notes.append(f"Validation is of {units.some(with_val)} alone, because the others have none.")
    for split, error in mixed.share_errors.items():
        if error > _MOST_SHARE_ERROR:
            notes.append(f"The shares in {split} are up to {error:.0%} off the weights, because it has few documents.")
    return mixed


def _eos_for(folder_state: FolderState, format: str, given: str | None) -> tuple[int | None, list[str]]:
    """The id that is written for each delimiter, or None to keep it; and any notes on that."""
    manifest = folder_state.manifest
    if format in ("npy", "llmc") or manifest.delimiter is None:
        if given is not None:
            raise UsageError("--eos is for nanogpt, megatron and olmo, and a folder whose documents are known.")
        return None, []
    if given is not None:
        return _given_eos(folder_state, given), []
    if not manifest.delimiter_first:  # adopted files may end with it already
        return manifest.delimiter, []
    if manifest.eos is not None:
        return manifest.eos, []
    return None, [
        f"{folder_state.folder} has not recorded its tokenizer's EOS, so each document ends with its delimiter, "
        f"{manifest.delimiter}. If EOS is another token, export again into a new folder with --eos TOKEN."
    ]


def _given_eos(folder_state: FolderState, token: str) -> int:
    folder, manifest = folder_state.folder, folder_state.manifest
    record = manifest.tokenizer
    ids = {}
    if record and record.name in loading.TIKTOKEN_NAMES:
        ids = {END_OF_TEXT: loading.from_tiktoken_name(record.name, None).delimiter}
    elif record and record.pattern is None:
        added = load_folder_tokenizer(folder_state).settings()["added_tokens"]
        ids = {each["content"]: each["id"] for each in added}
    elif not token.isdecimal():
        raise UsageError(f"{folder} does not keep the texts of its special tokens. Give --eos as an id.")
    return token_id(f"the tokenizer of {folder}", token, ids, manifest.vocab_size or 1 << 16, "--eos")
