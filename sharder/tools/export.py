"""Writing a folder's tokens in another trainer's layout, without tokenizing again."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from sharder.errors import UsageError
from sharder.folder import files
from sharder.folder.ledger import Ledger, has_manifest
from sharder.folder.lock import locked
from sharder.reading.stream import open_stream
from sharder.safe_text import get_logger
from sharder.tokenizing import from_tiktoken
from sharder.tokenizing.tokenizer import END_OF_TEXT, load_folder_tokenizer, token_id
from sharder.tools.formats import llmc, megatron, nanogpt, olmo
from sharder.tools.formats.convert import ExportedStream

log = get_logger(__name__)


EXPORTERS = {"llmc": llmc.export, "nanogpt": nanogpt.export, "megatron": megatron.export, "olmo": olmo.export}


@dataclass(frozen=True)
class Exported:
    """The fields are keys of `export --json`."""

    files: list[str]
    setting: str  # what points the trainer at them
    notes: list[str]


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


def export(folder: Path, format: str, out: Path, eos: str | None = None) -> Exported:
    """No file gets its name until all are written."""
    tokens = _open_tokens(folder, format, eos)
    if has_manifest(out):
        raise UsageError(f"{out} is a folder of shards itself. Choose another with --out.")
    _check_all_there(tokens)
    drafts: dict[str, Path] = {}

    @contextmanager
    def create(name: str) -> Iterator[BinaryIO]:
        drafts[name] = files.draft_path(out)
        with drafts[name].open("wb") as file:
            yield file
            files.sync(file)

    def still_needed() -> int:
        return tokens.stream.num_tokens * tokens.stream.dtype.itemsize - shutil.disk_usage(out.absolute().parent).free

    with files.explaining_disk_errors(out, still_needed), locked(out):
        setting = EXPORTERS[format](tokens, create, out.absolute())
        for name, draft in drafts.items():
            if os.path.lexists(out / name):
                files.check_replaceable(out / name, files.sha256(draft))
        for name, draft in drafts.items():
            files.publish(draft, out / name)
    for note in tokens.notes:
        log.warning("%s", note)
    return Exported(list(drafts), setting, tokens.notes)


def _open_tokens(folder: Path, format: str, eos: str | None) -> ExportedStream:
    stream = open_stream(folder, split=None, verify=False)  # it hashes all that it copies, whatever is known
    manifest = stream.manifest
    if format == "llmc" or manifest.delimiter is None:
        if eos is not None:
            raise UsageError("--eos is for nanogpt, megatron and olmo, and a folder whose documents are known.")
        return ExportedStream(stream, eos=None)
    eos_id = manifest.eos if manifest.delimiter_first else manifest.delimiter  # adopted files may end with it already
    if eos is not None:
        eos_id = _given_eos(stream.ledger, eos)
    tokens = ExportedStream(stream, eos_id)
    if eos_id is None:
        tokens.notes.append(
            f"{folder} has not recorded its tokenizer's EOS, so each document ends with its delimiter, "
            f"{manifest.delimiter}. If EOS is another token, export again into a new folder with --eos TOKEN."
        )
    return tokens


def _check_all_there(tokens: ExportedStream) -> None:
    stream = tokens.stream
    if evicted := sorted(stream.files.absent):
        raise stream.files.absence(evicted[0], stream.files.path(evicted[0]))
    if stream.is_unfinished:
        raise stream.unfinished_error()
    tokens.check_indexes()
