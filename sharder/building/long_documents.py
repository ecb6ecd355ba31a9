"""A long text file is one document, and is tokenized in parts. To be shuffled or left out, it must be whole again."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from sharder.errors import SharderError
from sharder.folder.document_hashes import hashes_of
from sharder.folder.manifest import item_file_of
from sharder.sources import chunks
from sharder.transforms.tokens import LOST, Summary, Tokens

Piece = TypeVar("Piece")


def gathered(pieces: Iterable[Piece], summary_of: Callable[[Piece], Summary]) -> Iterator[list[Piece]]:
    """The parts of each such document together, up to the limit on a record. Any other piece comes by itself."""
    parts: list[Piece] = []
    for piece in pieces:
        summary = summary_of(piece)
        if not summary.part:
            yield [piece]
        elif summary.part.end_offset <= chunks.MAX_RECORD_BYTES and not (summary.part.is_continued and not parts):
            parts.append(piece)
            if summary.part.is_last:
                yield parts
                parts = []
        else:
            for each in (*parts, piece):
                _refuse_match(summary_of(each))
                yield [each]
            parts = []


def _refuse_match(summary: Summary) -> None:
    if summary.part and summary.part.match:
        raise SharderError(
            f"{summary.part.match}. That file is one document of over {chunks.MAX_RECORD_BYTES // 10**6} MB, which "
            "--decontaminate will not leave out whole. Split it with --lines or --separator, in a new folder."
        )


def joined(parts: list[Tokens]) -> Tokens:
    if len(parts) == 1:
        return parts[0]
    first, last = parts[0], parts[-1]
    if matching := [part for part in parts if part.summary.part and part.summary.part.match]:
        of_first_file = min(matching, key=lambda part: [item_file_of(reason) for reason in part.skipped])
        return replace(of_first_file, summary=last.summary)
    ids = np.concatenate([part.ids for part in parts])
    return replace(
        first,
        ids=ids,
        hashes=hashes_of(ids, first.starts),
        skipped={LOST: np.zeros(sum(part.summary.lost_bytes for part in parts), np.int64)},
        summary=last.summary,
    )


def with_whole_documents(pieces: Iterable[Tokens]) -> Iterator[Tokens]:
    return map(joined, gathered(pieces, lambda piece: piece.summary))
