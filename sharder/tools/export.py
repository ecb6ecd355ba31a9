"""Writing the tokens of a folder, or of a mix, in another trainer's layout, without tokenizing again."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from sharder import units
from sharder.errors import UsageError
from sharder.folder import files
from sharder.folder.ledger import Ledger, has_manifest
from sharder.folder.lock import locked
from sharder.reading.mix import check_mix, check_same_tokenizer
from sharder.reading.schedule import whole_weights
from sharder.reading.stream import open_stream
from sharder.safe_text import get_logger
from sharder.tokenizing import from_tiktoken
from sharder.tokenizing.tokenizer import END_OF_TEXT, load_folder_tokenizer, token_id
from sharder.tools.formats import megatron, nanogpt, olmo, shards
from sharder.tools.formats.convert import ExportedStream
from sharder.tools.formats.folder_tokens import FolderTokens
from sharder.tools.formats.mixed_tokens import MixedTokens, Share

log = get_logger(__name__)

_MOST_SHARE_ERROR = 0.02
EXPORTERS = {
    "npy": shards.export_npy,
    "llmc": shards.export_llmc,
    "nanogpt": nanogpt.export,
    "megatron": megatron.export,
    "olmo": olmo.export,
}


@dataclass(frozen=True)
class Exported:
    """The fields are keys of `export --json`."""

    files: list[str]
    setting: str  # what points the trainer at them
    notes: list[str]
    shares: list[Share]  # of a mix


@dataclass(frozen=True)
class Mix:
    """What is asked beyond a copy of one folder."""

    others: Sequence[Path]
    weights: Sequence[float]  # of all
    max_tokens: int | None


def _given_eos(ledger: Ledger, token: str) -> int:
    folder, manifest = ledger.folder, ledger.manifest
    record = manifest.tokenizer
    ids = {}
    if record and record.name in from_tiktoken.NAMES:
        ids = {END_OF_TEXT: from_tiktoken.by_name(record.name, None).delimiter}
    elif record and record.pattern is None:
        added = load_folder_tokenizer(ledger).settings()["added_tokens"]
        ids = {each["content"]: each["id"] for each in added}
    elif not token.isdecimal():
        raise UsageError(f"{folder} does not keep the texts of its special tokens. Give --eos as an id.")
    return token_id(f"the tokenizer of {folder}", token, ids, manifest.vocab_size or 1 << 16, "--eos")


def export(folder: Path, format: str, out: Path, eos: str | None = None, mix: Mix | None = None) -> Exported:
    """No file gets its name until all are written."""
    if has_manifest(out):
        raise UsageError(f"{out} is a folder of shards itself. Choose another with --out.")
    first = _open_folder(folder)
    eos_id, notes = _eos_for(first.stream.ledger, format, eos)
    mixed = _open_mix(first, mix, notes) if mix else None
    tokens = ExportedStream(mixed or first, eos_id)
    tokens.notes += notes
    drafts: dict[str, Path] = {}

    @contextmanager
    def create(name: str) -> Iterator[BinaryIO]:
        drafts[name] = files.draft_path(out)
        with drafts[name].open("wb") as file:
            yield file
            files.sync(file)

    def still_needed() -> int:
        return tokens.num_tokens * first.stream.dtype.itemsize - shutil.disk_usage(out.absolute().parent).free

    with files.explaining_disk_errors(out, still_needed), locked(out):
        setting = EXPORTERS[format](tokens, create, out.absolute())
        for name, draft in drafts.items():
            if os.path.lexists(out / name):
                files.check_replaceable(out / name, files.sha256(draft))
        for name, draft in drafts.items():
            files.publish(draft, out / name)
    for note in tokens.notes:
        log.warning("%s", note)
    return Exported(list(drafts), setting, tokens.notes, mixed.shares if mixed else [])


def _open_folder(folder: Path) -> FolderTokens:
    """An export hashes all that it copies, whatever is known of it."""
    return FolderTokens(open_stream(folder, split=None, verify=False))


def _open_mix(first: FolderTokens, mix: Mix, notes: list[str]) -> MixedTokens:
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


def _eos_for(ledger: Ledger, format: str, given: str | None) -> tuple[int | None, list[str]]:
    """The id that is written for each delimiter, or None to keep it; and any notes on that."""
    manifest = ledger.manifest
    if format in ("npy", "llmc") or manifest.delimiter is None:
        if given is not None:
            raise UsageError("--eos is for nanogpt, megatron and olmo, and a folder whose documents are known.")
        return None, []
    if given is not None:
        return _given_eos(ledger, given), []
    if not manifest.delimiter_first:  # adopted files may end with it already
        return manifest.delimiter, []
    if manifest.eos is not None:
        return manifest.eos, []
    return None, [
        f"{ledger.folder} has not recorded its tokenizer's EOS, so each document ends with its delimiter, "
        f"{manifest.delimiter}. If EOS is another token, export again into a new folder with --eos TOKEN."
    ]
