"""Giving shards that were made elsewhere a manifest and an index, if they are whole. No shard is changed."""

import logging
import re
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from sharder import progress, units
from sharder.errors import DamagedError, SharderError, UsageError
from sharder.folder import files, index, layout, manifests, tokenizer_copy
from sharder.folder.lock import locked
from sharder.folder.manifest import Dtype, Manifest, Shard
from sharder.tokenizing import loading
from sharder.tokenizing.tokenizer import Tokenizer
from sharder.tools.formats import foreign

log = logging.getLogger(__name__)

_GPT2 = (50256, 50257)  # the delimiter, and the size of the vocabulary
_LLAMA3 = (128000, 128256)
_LLAMA3_EOS = 128001


@dataclass(frozen=True)
class Known:
    """What the user says of the files."""

    dtype: Dtype | None = None
    files: Path | None = None
    tokenizer: str | None = None
    delimiter: str | None = None
    vocab_size: int | None = None


def adopt(folder: Path, known: Known) -> Manifest:
    if not folder.is_dir():
        raise SharderError(f"There is no folder {folder}. Give the folder that holds the shards.")
    before = manifests.load(folder) if manifests.exists(folder) else None
    if before and before.recipe:
        raise SharderError(f"Sharder built {folder}, so it needs no adopting. To check it, run `sharder verify`.")
    names = foreign.find(folder, known.files)
    format, dtype = foreign.detect(folder, names)
    if dtype and known.dtype not in (None, dtype):
        raise UsageError(f"The headers in {folder} say {dtype}, not {known.dtype}. Leave out --dtype.")
    dtype = dtype or known.dtype
    if dtype is None:
        raise UsageError(
            f"{folder / names[0]} has no header. Add --dtype: uint16 for nanoGPT and OLMo 1, uint32 for OLMo 2."
        )
    manifest = Manifest("complete", dtype, 0, [], format, delimiter_first=format != "raw")
    tokenizer = _identify(folder / names[0], manifest, known)
    with files.explaining_disk_errors(folder), locked(folder):
        drafts = _scan_all(folder, names, manifest)
        earlier = _indexes_of(before) if before else {}
        for name in drafts.keys() - earlier.keys():
            files.check_replaceable(folder / name, files.sha256(drafts[name]))
        if tokenizer:
            tokenizer_copy.keep(folder, tokenizer.record(), tokenizer.data)
        else:
            tokenizer_copy.discard(folder)
        for name, draft in drafts.items():
            files.publish(draft, folder / name)
        manifests.save(folder, manifest)
        for name, sha256 in earlier.items():
            if name not in drafts and files.has_hash(folder / name, sha256):
                (folder / name).unlink()
    _warn_of_doubts(manifest, before)
    return manifest


def _indexes_of(manifest: Manifest) -> dict[str, str]:
    """The hash of each, by name."""
    numbered = enumerate(manifest.shards)
    return {index.name(number): shard.index_sha256 for number, shard in numbered if shard.index_sha256}


def _identify(first: Path, manifest: Manifest, known: Known) -> Tokenizer | None:
    """Set the delimiter and the vocabulary, from what was given or else from the look of the first file."""
    tokenizer = None
    if known.tokenizer:
        tokenizer = loading.load(known.tokenizer, known.delimiter, prefer_eos=not manifest.delimiter_first)
        manifest.delimiter, manifest.vocab_size = tokenizer.delimiter, tokenizer.vocab_size
    elif known.delimiter is not None:
        manifest.delimiter = units.parse_count(known.delimiter, "Without --tokenizer, --delimiter")
    else:
        dtype = layout.token_dtype(manifest)
        with first.open("rb") as file:
            file.seek(layout.shard_bytes(manifest, 0))
            data = file.read(1 << 22)
        ids: NDArray[np.unsignedinteger] = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
        if len(ids) and _GPT2[0] in (ids[0], ids.max()):
            manifest.delimiter, manifest.vocab_size = _GPT2
            try:
                tokenizer = loading.load("gpt2")
            except SharderError:
                log.warning(
                    "These are GPT-2's ids, but its vocabulary could not be downloaded, so `show` will not work."
                )
        elif (manifest.format, manifest.dtype) == ("llmc", "uint32") and _LLAMA3[0] in ids:
            manifest.delimiter, manifest.vocab_size = _LLAMA3
            manifest.eos = _LLAMA3_EOS
    manifest.vocab_size = known.vocab_size or manifest.vocab_size
    if tokenizer:
        manifest.tokenizer, manifest.eos = tokenizer.record(), tokenizer.eos
    return tokenizer


def _scan_all(folder: Path, names: list[str], manifest: Manifest) -> dict[str, Path]:
    """Fill in the manifest's shards, and return the drafts of their indexes."""
    drafts, damage, unfinished = {}, [], []
    with progress.bar("reading", sum((folder / name).stat().st_size for name in names), "B", leave=False) as bar:
        for number, name in enumerate(names):
            draft = files.draft_path(folder)
            try:
                found, count = _scan(folder / name, manifest, draft, bar)
            except ValueError as error:
                damage.append(f"\n  {name} {error}")
                continue
            index_sha256 = None
            if manifest.delimiter is not None:
                drafts[index.name(number)], index_sha256 = draft, files.sha256(draft)
                if not manifest.delimiter_first and found.last != manifest.delimiter:
                    unfinished.append(name)
            manifest.shards.append(
                Shard(name, foreign.split_of(name), found.num_tokens, found.sha256, count, index_sha256)
            )
    if damage:
        raise DamagedError(
            f"Nothing was adopted, because of damage in {folder}:{''.join(damage)}\n"
            "Download or make these again. If all are named, check --dtype and --tokenizer."
        )
    if unfinished:
        log.warning("These may be cut, because they do not end on the delimiter: %s.", units.some(unfinished, 30))
    manifest.shard_size = max(shard.tokens for shard in manifest.shards)
    return drafts


def _scan(path: Path, manifest: Manifest, draft: Path, bar: "progress.Bar") -> tuple[foreign.Scan, int]:
    """Also writes the file's index, and gives the number of its documents."""
    count, ended = 0, True

    def note(file: BinaryIO, start: int, ids: NDArray[np.unsignedinteger]) -> None:
        nonlocal count, ended
        bar.update(ids.nbytes)
        if manifest.delimiter is not None:
            begins = ids == manifest.delimiter
            if not manifest.delimiter_first:
                begins, ended = np.append(ended, begins[:-1]), bool(begins[-1])
            entries = np.zeros(np.count_nonzero(begins), index.DTYPE)
            entries["offset"] = np.flatnonzero(begins) + start
            file.write(entries.tobytes())
            count += len(entries)

    with draft.open("wb") as file:
        file.write(index.header(0))
        found = foreign.scan(path, manifest, partial(note, file))
        file.seek(0)
        file.write(index.header(count))
        files.sync(file)
    return found, count


def _warn_of_doubts(manifest: Manifest, before: Manifest | None) -> None:
    numbered = [re.fullmatch(r"(.*_)(?:train|val)_(\d{6})\.\w+", shard.file) for shard in manifest.shards]
    if gaps := [b[0] for a, b in pairwise(numbered) if a and b and a[1] == b[1] and int(b[2]) > int(a[2]) + 1]:
        log.warning("The numbering has a gap before %s. Is a shard missing?", units.some(gaps))
    recorded = {shard.file: shard.sha256 for shard in before.shards} if before else {}
    if changed := [shard.file for shard in manifest.shards if recorded.get(shard.file, shard.sha256) != shard.sha256]:
        log.warning("These have changed since they were last adopted: %s.", units.some(changed))
    if manifest.delimiter is None:
        log.warning(
            "The delimiter is unknown, so there is no index of documents. --tokenizer or --delimiter gives one."
        )
