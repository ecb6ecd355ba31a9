"""Giving shards that were made elsewhere a manifest and an index, if they are whole. No shard is changed."""

import hashlib
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

import numpy as np

from sharder import progress, units
from sharder.cache import hashed
from sharder.doubts import Doubt, refuse
from sharder.errors import DamagedError, SharderError, UsageError
from sharder.folder import files, index, layout
from sharder.folder.ledger import LOCAL, MANIFEST, Ledger
from sharder.folder.local import LastRun, RunOptions
from sharder.folder.lock import locked
from sharder.folder.manifest import Dtype, Manifest, Shard
from sharder.reading.stream import TokenArray
from sharder.safe_text import get_logger
from sharder.tokenizing.for_transformers import keep_copy
from sharder.tokenizing.tokenizer import Tokenizer
from sharder.tools.formats import foreign, foreign_doubts
from sharder.tools.formats.identify import Known, identify

log = get_logger(__name__)

_NUMBERED = re.compile(r"(?P<prefix>.*_)(?:train|val)_(?P<number>\d{6})\.\w+")
BYTES_TO_RECOGNISE = 1 << 22


def adopt(folder: Path, known: Known) -> Ledger:
    if not folder.is_dir():
        raise SharderError(f"There is no folder {folder}. Give the folder that holds the shards.")
    earlier = Ledger.load_if_present(folder)
    before = earlier.manifest if earlier else None
    if earlier and earlier.pulled:
        _refuse_pulled(earlier)
    if before and before.recipe:
        raise SharderError(f"Sharder built {folder}, so it needs no adopting. To check it, run `sharder verify`.")
    if earlier and not earlier.is_finished:
        raise SharderError(
            f"{folder} is unfinished: it has only the first shards of a push. {earlier.how_to_finish}\nTo take these "
            f"shards for the whole data, delete {folder / MANIFEST} and adopt the folder again."
        )
    run = RunOptions(allow=known.allow)
    allowed = earlier.options_after(run).allow if earlier else run.allow
    names = foreign.find(folder, known.files, known.exclude, allowed)
    manifest = empty_manifest([folder / name for name in names], str(folder / names[0]), known.dtype)
    first_ids = ((name, first_ids_of(folder / name, manifest)) for name in names)
    refuse(foreign_doubts.about_ids(first_ids, manifest), allowed)
    tokenizer = identify(folder, first_ids_of(folder / names[0], manifest), manifest, known, earlier)
    ledger = Ledger(folder, manifest, LastRun(RunOptions(allow=allowed)))
    with files.explaining_disk_errors(folder), locked(folder):
        files.check_can_rewrite(folder)
        stamps = [files.stamp(folder / name) for name in names]
        drafts = _scan_all(folder, names, manifest, allows_zeros="zeros" in allowed)
        refuse(_changes(manifest, before), allowed)
        _record(ledger, tokenizer, drafts, earlier_indexes=_indexes_of(before) if before else {})
        _note_as_hashed(ledger, stamps)
    warn_of_oddities(manifest)
    return ledger


def _refuse_pulled(ledger: Ledger) -> NoReturn:
    message = f"{ledger.folder} was pulled, so it needs no adopting."
    if ledger.manifest.recipe is None:
        message += " For another tokenizer or delimiter, pull into a new folder with those flags."
        if ledger.is_finished and not ledger.max_disk:
            message += f" Or delete {ledger.folder / LOCAL}, so that it forgets its remote, and adopt it then."
    raise SharderError(message)


def empty_manifest(paths: list[Path], first_name: str, given_dtype: Dtype | None) -> Manifest:
    """By the headers of those files. The name is for a message."""
    format, dtype = foreign.detect(paths)
    if dtype and given_dtype not in (None, dtype):
        raise UsageError(f"The header of {first_name} says {dtype}, not {given_dtype}. Leave out --dtype.")
    dtype = dtype or given_dtype
    if dtype is None:
        raise UsageError(f"{first_name} has no header. Add --dtype: uint16 for nanoGPT and OLMo 1, uint32 for OLMo 2.")
    return Manifest("complete", dtype, shard_size=0, shards=[], format=format, delimiter_first=format != "raw")


def _record(
    ledger: Ledger, tokenizer: Tokenizer | None, drafts: dict[str, Path], earlier_indexes: dict[str, str]
) -> None:
    """Put the indexes and the manifest in place of those of an earlier adoption."""
    folder = ledger.folder
    for name in drafts.keys() - earlier_indexes.keys():
        if (folder / name).exists() and not files.has_hash(folder / name, files.sha256(drafts[name])):
            raise SharderError(f"{folder / 'index'} holds other indexes, which were left alone. Move that folder away.")
    if tokenizer:
        keep_copy(folder, tokenizer)
    for name, draft in drafts.items():
        files.publish(draft, folder / name)
    ledger.save()
    for name, sha256 in earlier_indexes.items():
        if name not in drafts and files.has_hash(folder / name, sha256):
            (folder / name).unlink()


def _note_as_hashed(ledger: Ledger, stamps: list[files.Stamp | None]) -> None:
    """The stamps are the shards', from before they were read."""
    folder = ledger.folder
    for number, (shard, stamp) in enumerate(zip(ledger.manifest.shards, stamps, strict=True)):
        hashed.note(folder, hashed.listed_shard(shard, number), stamp)
        if shard.index_sha256:
            hashed.note(folder, hashed.listed_index(shard, number), files.stamp(folder / index.name(number)))


def _indexes_of(manifest: Manifest) -> dict[str, str]:
    """The hash of each, by name."""
    numbered = enumerate(manifest.shards)
    return {index.name(number): shard.index_sha256 for number, shard in numbered if shard.index_sha256}


def first_ids_of(path: Path, manifest: Manifest) -> TokenArray:
    dtype = layout.token_dtype(manifest)
    with path.open("rb") as file:
        file.seek(layout.shard_bytes(manifest, 0))
        data = file.read(BYTES_TO_RECOGNISE)
    return np.frombuffer(data, dtype, len(data) // dtype.itemsize)


def _scan_all(folder: Path, names: list[str], manifest: Manifest, allows_zeros: bool) -> dict[str, Path]:
    """Fill in the manifest's shards, and return the drafts of their indexes."""
    drafts = {}
    damage = []
    unfinished = []
    with progress.bar("reading", sum((folder / name).stat().st_size for name in names), "B", leave=False) as bar:
        for number, name in enumerate(names):
            draft = files.draft_path(folder)
            try:
                shard, last_id = scan_file(folder / name, name, manifest, draft, bar.update, allows_zeros)
            except ValueError as error:
                damage.append(f"\n  {name} {error}")
                continue
            manifest.shards.append(shard)
            if shard.index_sha256:
                drafts[index.name(number)] = draft
                if not manifest.delimiter_first and last_id != manifest.delimiter:
                    unfinished.append(name)
    if damage:
        raise DamagedError(
            f"Nothing was adopted, because of damage in {folder}:{''.join(damage)}\n"
            "Download or make these again, or leave out with --exclude any that hold no tokens. "
            "If all are named, check --dtype and --tokenizer."
        )
    if unfinished:
        log.warning("These may be cut, because they do not end on the delimiter: %s.", units.some(unfinished, 30))
    manifest.shard_size = max(shard.tokens for shard in manifest.shards)
    return drafts


def scan_file(
    path: Path, name: str, manifest: Manifest, draft: Path, on_read: Callable[[int], object], allows_zeros: bool
) -> tuple[Shard, int | None]:
    """One file's record and last id. Its index is written to the draft."""
    digest = hashlib.sha256()
    num_tokens = num_documents = 0
    last_id = manifest.delimiter  # a file begins with a document
    with draft.open("wb") as file:
        file.write(index.header(0))
        for ids in foreign.checked_blocks(path, manifest, digest, allows_zeros):
            if manifest.delimiter is not None:
                begins_document = ids == manifest.delimiter
                if not manifest.delimiter_first:
                    begins_document = np.append(last_id == manifest.delimiter, begins_document[:-1])
                entries = np.zeros(np.count_nonzero(begins_document), index.DTYPE)
                entries["offset"] = np.flatnonzero(begins_document) + num_tokens
                file.write(entries.tobytes())
                num_documents += len(entries)
            num_tokens += len(ids)
            last_id = int(ids[-1])
            on_read(ids.nbytes)
        files.finish(file, index.header(num_documents))
    index_sha256 = None if manifest.delimiter is None else files.sha256(draft)
    return Shard(name, foreign.split_of(name), num_tokens, digest.hexdigest(), num_documents, index_sha256), last_id


def _after_gaps(names: list[str]) -> list[str]:
    """Those whose number is more than one above that of the name before."""
    found = []
    for before, after in pairwise(map(_NUMBERED.fullmatch, names)):
        if (
            before
            and after
            and before["prefix"] == after["prefix"]
            and int(after["number"]) > int(before["number"]) + 1
        ):
            found.append(after.string)
    return found


def _changes(manifest: Manifest, before: Manifest | None) -> Iterator[Doubt]:
    """Adopting again must not make damage that `verify` has found look whole."""
    recorded = {shard.file: shard.sha256 for shard in before.shards} if before else {}
    if changed := [shard.file for shard in manifest.shards if recorded.get(shard.file, shard.sha256) != shard.sha256]:
        message = f"These have changed since they were last adopted: {units.some(changed)}. If by damage, restore them."
        yield Doubt("changed-files", message)


def warn_of_oddities(manifest: Manifest) -> None:
    if gaps := _after_gaps([shard.file for shard in manifest.shards]):
        log.warning("The numbering has a gap before %s. Is a shard missing?", units.some(gaps))
    if manifest.delimiter is not None and not manifest.total_documents:
        log.warning(
            "No file holds the delimiter %d, so no document is known. Give the right one with --delimiter.",
            manifest.delimiter,
        )
    if manifest.delimiter is None:
        log.warning(
            "The delimiter is unknown, so there is no index of documents. --tokenizer or --delimiter gives one."
        )
