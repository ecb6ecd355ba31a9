"""What an export copies: one folder's tokens. mixed_tokens.py has those of a mix."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from sharder.errors import DamagedError
from sharder.folder import files, index
from sharder.folder.manifest import Manifest
from sharder.reading.documents import DocumentIndex, Documents, check_indexed, delimiters_in
from sharder.reading.stream import Stream, TokenArray

BLOCK_TOKENS = 1 << 21


class SourceTokens(Protocol):
    """Validation and then training, as one stream."""

    name: str  # for a message
    manifest: Manifest  # for what its ids are
    val_tokens: int
    shard_starts: Sequence[int]  # and then the end
    source_paths: Sequence[str]  # by the `file` of a document's entry
    ends_with_a_document: bool

    @property
    def documents(self) -> DocumentIndex: ...

    def blocks(self, span: range, delimiter: int | None) -> Iterator[TokenArray]:
        """Those tokens, with that id for each document's delimiter."""


class FolderTokens:
    """Each shard and index is checked against its hash before it is copied."""

    def __init__(self, stream: Stream) -> None:
        if evicted := sorted(stream.files.absent):
            raise stream.files.absence(evicted[0], stream.files.path(evicted[0]))
        if stream.is_unfinished:
            raise stream.unfinished_error()
        self.stream = stream
        self.name = str(stream.folder)
        self.manifest = manifest = stream.manifest
        self.val_tokens = manifest.tokens_in("val")
        self.shard_starts: Sequence[int] = stream.starts
        self.source_paths: Sequence[str] = (
            [file.path for file in manifest.recipe.source.files] if manifest.recipe else [""]
        )
        self.ends_with_a_document = manifest.is_complete
        self._checked: set[str] = set()
        for at, shard in enumerate(stream.shards):
            if shard.index_sha256:
                self._check_hash(at, index.name(stream.numbers[at]), shard.index_sha256)

    @cached_property
    def documents(self) -> Documents:
        check_indexed(self.stream)
        return Documents(self.stream)

    def _check_hash(self, at: int, name: str, sha256: str) -> None:
        folder = self.stream.folder
        if name in self._checked:
            return
        if not (folder / name).exists():
            raise self.stream.files.absence(at, folder / name)
        if not files.has_hash(folder / name, sha256):
            raise DamagedError(f"{folder / name} does not have its recorded hash. {self.stream.ledger.remedy}")
        self._checked.add(name)

    def blocks(self, span: range, delimiter: int | None) -> Iterator[TokenArray]:
        stream = self.stream
        for at, tokens in stream.by_shard(span):
            self._check_hash(at, stream.shards[at].file, stream.shards[at].sha256)
            delimiters = None
            if delimiter != self.manifest.delimiter:
                check_indexed(stream)
                delimiters = delimiters_in(stream, tokens)
            for start in tokens[::BLOCK_TOKENS]:
                ids = stream.read_unmapped(range(start, min(start + BLOCK_TOKENS, tokens.stop)))
                if delimiters is not None and delimiter is not None:
                    first, stop = np.searchsorted(delimiters, [start, start + len(ids)])
                    ids[delimiters[first:stop] - start] = delimiter
                yield ids
