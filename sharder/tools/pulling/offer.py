"""What a remote offers: the shards of its manifest, or token files that have none."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import numpy as np

from sharder import units
from sharder.doubts import Doubt, refuse
from sharder.errors import DamagedError, SharderError, UsageError
from sharder.folder import layout, publishing
from sharder.folder.ledger import MANIFEST, Ledger
from sharder.folder.local import Pulled
from sharder.folder.manifest import Manifest, Shard
from sharder.remote.manifests import is_shard_name, read_manifest
from sharder.remote.remote import Entry, Remote
from sharder.remote.store import CLAIMS
from sharder.tokenizing.tokenizer import Tokenizer
from sharder.tools import adopt
from sharder.tools.formats import foreign, foreign_doubts
from sharder.tools.formats.identify import Known, identify

_PULLED = " (pulled)"


@dataclass(frozen=True)
class Offer:
    manifest: Manifest  # with every shard. Of token files, only the names and sizes are known
    pulled: Pulled
    tokenizer: Tokenizer | None = None  # that token files have been found to have

    @property
    def has_own_manifest(self) -> bool:
        return not self.pulled.token_files

    def num_shards_for(self, max_shards: int | None, max_tokens: int | None) -> int | None:
        """Return how many shards a folder with these limits is meant to have.

        If the remote is unfinished, that can be more than it has yet, or None for all that it will get.
        """
        manifest = self.manifest
        if max_tokens is not None:
            max_shards = self._num_shards_holding(max_tokens)
        final_num_shards = len(manifest.shards) if manifest.is_finished else manifest.requested_shards
        return min(filter(None, [max_shards, final_num_shards]), default=None)

    def _num_shards_holding(self, train_tokens: int) -> int:
        """Count the shards up to that many training tokens. Shards that are still to come are taken to be full."""
        manifest = self.manifest
        trained = accumulate(shard.tokens if shard.split == "train" else 0 for shard in manifest.shards)
        for number, total in enumerate(trained):
            if total >= train_tokens:
                return number + 1
        num_further = units.divide_up(train_tokens - manifest.tokens_in("train"), manifest.shard_size)
        return max(len(manifest.shards), layout.num_val_shards(manifest)) + num_further


def as_pinned(remote: Remote, ledger: Ledger) -> Offer:
    """Return what the last run has seen. If that was too little to finish the folder, look for newer shards."""
    assert ledger.pulled
    if ledger.pulled.token_files:
        return _of_token_files(ledger.manifest, ledger.pulled, None)
    offer = as_it_is(remote, ledger, Known())
    if offer.manifest.is_finished_at(ledger.max_shards):
        return offer
    return with_newest_shards(remote, ledger)


def with_newest_shards(remote: Remote, ledger: Ledger) -> Offer:
    """Look again at a remote that is still being pushed."""
    remote.refresh()
    return as_it_is(remote, ledger, Known())


def as_it_is(remote: Remote, ledger: Ledger | None, known: Known) -> Offer:
    """It must have the data that the folder has."""
    found = read_manifest(remote)
    listing = [] if found else remote.listing()
    if any(entry.path == MANIFEST for entry in listing):  # a push has just ended
        found = read_manifest(remote)
    if found:
        offer = _of_manifest(remote, found[0], known)
        difference = ledger and publishing.first_difference(ledger.manifest, offer.manifest)
    else:
        offer = _of_listing(remote, listing, ledger, known)
        difference = ledger and _difference_in_files(remote, ledger, offer)
    if ledger and not difference and len(offer.manifest.shards) < len(ledger.manifest.shards):
        difference = "it has fewer shards, as when some were withdrawn"
    if ledger and difference:
        raise SharderError(
            f"{remote.url} holds other data than {ledger.folder}: {difference}. Nothing was changed. Choose another "
            "folder with --out."
        )
    return offer


def _of_manifest(remote: Remote, manifest: Manifest, known: Known) -> Offer:
    if replace(known, allow=()) != Known():
        raise UsageError(
            f"{remote.url} has a manifest, which says what its shards are. Leave out --dtype, --exclude, --tokenizer, "
            "--delimiter and --vocab-size."
        )
    if manifest.distrust:
        raise DamagedError(f"{remote.url} may hold wrong token ids. When it was built, {manifest.distrust}")
    if not manifest.shards:
        raise SharderError(f"{remote.url} has no shard yet. Pull again once it has.")
    if recipe := manifest.recipe:  # so that nothing here is ever read from where a stranger says
        manifest.recipe = replace(recipe, source=replace(recipe.source, is_detached=True))
    else:
        manifest.val_shards, manifest.val_end = layout.num_val_shards(manifest), manifest.val_tokens
        if (tokenizer := manifest.tokenizer) and tokenizer.name != "gpt2":  # likewise: this names no file and no model
            manifest.tokenizer = replace(tokenizer, name=f"{tokenizer.name.removesuffix(_PULLED)}{_PULLED}")
    if manifest.is_complete or not manifest.estimated_tokens:
        manifest.estimated_tokens, manifest.estimated_documents = manifest.total_tokens, manifest.total_documents
    return Offer(manifest, Pulled(remote.url, remote.commit))


def _of_listing(remote: Remote, listing: list[Entry], ledger: Ledger | None, known: Known) -> Offer:
    if not listing:
        raise SharderError(f"There is no folder at {remote.url}, or it is empty. Check the address.")
    if any(entry.path.startswith((f"{CLAIMS}/", "index/0")) for entry in listing):
        raise SharderError(f"{remote.url} has no {MANIFEST} yet: the push to it has not got so far. Let it go on.")
    before = ledger.pulled if ledger else None
    exclude = known.exclude or (before.exclude if before else ())
    entries = {entry.path: entry for entry in listing if foreign.may_hold_tokens(PurePosixPath(entry.path))}
    names = foreign.choose(PurePosixPath(), remote.url, list(entries), exclude, known.allow, are_all_meant=False)
    if unfit := [name for name in names if not is_shard_name(name)]:
        raise SharderError(f"{unfit[0]!r} is no name for a shard. Leave it out with --exclude.")
    refuse(_several_folders(remote.url, names), known.allow)
    pulled = Pulled(remote.url, remote.commit, tuple(entries[name] for name in names), exclude)
    if ledger and ledger.manifest.shards and replace(known, allow=(), exclude=()) == Known():
        return _of_token_files(ledger.manifest, pulled, None)
    manifest, tokenizer = _recognise(remote, pulled.token_files[0], known)
    return _of_token_files(manifest, pulled, tokenizer)


def _several_folders(url: str, names: list[str]) -> Iterator[Doubt]:
    """A repository often has a folder for each of several tokenizers."""
    folders = defaultdict(set)
    for name in names:
        folders[foreign.split_of(name)].add(f"{PurePosixPath(name).parent}/")
    if several := sorted({folder for of_split in folders.values() if len(of_split) > 1 for folder in of_split}):
        message = f"{url} has token files in several folders, which would be mixed: {units.some(several)}."
        yield Doubt("several-folders", f"{message} Add one of them to the address.")


def _recognise(remote: Remote, first: Entry, known: Known) -> tuple[Manifest, Tokenizer | None]:
    """By the start of the first file."""
    with TemporaryDirectory() as empty_folder:
        start = Path(empty_folder, "start")
        start.write_bytes(remote.open(first).read(0, min(first.size, adopt.BYTES_TO_RECOGNISE)))
        manifest = adopt.empty_manifest([start], remote.url_of(first.path), known.dtype)
        ids = adopt.first_ids_of(start, manifest)
        refuse(foreign_doubts.about_ids([(first.path, ids)], manifest), known.allow)
        tokenizer = identify(Path(empty_folder), ids, manifest, known, None)
    num_documents = int(np.count_nonzero(ids == manifest.delimiter))
    manifest.estimated_tokens, manifest.estimated_documents = len(ids), num_documents
    return manifest, tokenizer


def _of_token_files(like: Manifest, pulled: Pulled, tokenizer: Tokenizer | None) -> Offer:
    header_bytes, token_bytes = layout.shard_bytes(like, 0), layout.token_dtype(like).itemsize
    shards = [
        Shard(file.path, foreign.split_of(file.path), max(1, (file.size - header_bytes) // token_bytes), sha256="")
        for file in pulled.token_files
    ]
    manifest = replace(like, status="complete", shards=shards, shard_size=max(shard.tokens for shard in shards))
    manifest.val_shards, manifest.val_end = len(manifest.numbers("val")), manifest.tokens_in("val")
    manifest.estimated_tokens = manifest.total_tokens
    manifest.estimated_documents = (
        (like.estimated_documents or 0) * manifest.total_tokens // (like.estimated_tokens or 1)
    )
    return Offer(manifest, pulled, tokenizer)


def _difference_in_files(remote: Remote, ledger: Ledger, offer: Offer) -> str | None:
    """Of those that the folder has recorded."""
    if not ledger.manifest.shards:
        return None
    if not (ledger.pulled and ledger.pulled.token_files):
        return "it has no manifest"
    files = zip(ledger.manifest.shards, ledger.pulled.token_files, offer.pulled.token_files, strict=False)
    is_same_commit = remote.commit and (remote.url, remote.commit) == (ledger.pulled.url, ledger.pulled.commit)
    for shard, before, now in files:
        is_same = before.path == now.path if is_same_commit else before == now  # an older record may have no digest
        if not is_same and not (now.path == shard.file and remote.has_hash(now, shard.sha256)):
            return f"{before.path} has changed, or another file has come before it"
    ours, theirs = (replace(manifest, shards=[]) for manifest in (ledger.manifest, offer.manifest))
    if ours.vocab_size != theirs.vocab_size:
        return "they differ in their vocabulary's size"
    if ledger.manifest.numbers("train") and ours.val_shards != theirs.val_shards:
        return "they differ in their validation"
    return publishing.first_difference(ours, theirs)
