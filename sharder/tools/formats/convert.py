"""What the exporters share: a folder's one token stream, copied out with the delimiter on either side."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.folder import files, layout
from sharder.folder.manifest import Manifest
from sharder.reading.documents import Documents
from sharder.reading.stream import Stream

# Opens a new output file by name. It gets that name only when the whole export has been written.
Create = Callable[[str], AbstractContextManager[BinaryIO]]
# The tokens of a range of the stream, with or without a delimiter put before and after them.
Part = tuple[bool, range, bool]

_BLOCK_TOKENS = 1 << 21


class Tokens:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.manifest, self.stream = manifest, Stream(folder, manifest, None)
        self.stream.check()
        self.documents = Documents(self.stream)
        self.notes: list[str] = []
        self.vocab_size = manifest.vocab_size or 1 << 8 * self.stream.dtype.itemsize

    def _is_delimiter(self, token: int) -> bool:
        return 0 <= token < self.stream.num_tokens and self.stream.read(token, token + 1)[0] == self.manifest.delimiter

    def splits(self) -> dict[str, range]:
        middle = self.stream.starts[len(self.manifest.numbers("val"))]
        both = {"val": range(middle), "train": range(middle, self.stream.num_tokens)}
        return {split: span for split, span in both.items() if span}

    def document_splits(self) -> dict[str, range]:
        """Splits of whole documents. One that runs from val into train belongs to val."""
        self.documents.check_indexed()
        end, splits = self.stream.num_tokens, self.splits()
        if not self.manifest.is_complete:
            end = self.documents.span(len(self.documents) - 1).start
            self.notes.append("The build has not finished, so its last document, which may be cut, was left out.")
        middle = min(end, self.document_start_from(splits["val"].stop) if "val" in splits else 0)
        if middle == end:
            raise SharderError(
                f"No whole document begins in the train split of {self.stream.folder}, and this format needs that. "
                "Build with --lines or --separator, or with --val-tokens 0."
            )
        return {split: span for split, span in (("val", range(middle)), ("train", range(middle, end))) if span}

    def document_start_from(self, token: int) -> int:
        """The first start of a document at or after a token, or the stream's end."""
        return self.documents.span(self.documents.at(token - 1)).stop if token else 0

    def entries(self, span: range) -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
        """For a run of whole documents, in blocks: where each ends once its delimiter is last, and its index entry."""
        first = self.documents.at(span.start)
        last = self.documents.at(span.stop - 1)
        _, kept, appended = self.moved(span, first=False)
        shift = self.manifest.delimiter_first - kept.start  # a document then ends just after the next one's delimiter
        for start in range(first, last + 1, 1 << 18):
            stop = min(last + 1, start + (1 << 18))
            found = self.documents.entries(range(start, min(stop + 1, last + 1)))
            ends = found["offset"][1:].astype(np.int64) + shift
            yield (np.append(ends, len(kept) + appended) if stop > last else ends), found[: stop - start]

    def moved(self, span: range, first: bool) -> Part:
        """A span with the delimiter before each document, or after."""
        if self.manifest.delimiter is None or first == self.manifest.delimiter_first:
            return False, span, False
        if first:
            return True, span[: len(span) - int(self._is_delimiter(span[-1]))], False
        ends_document = span.stop == self.stream.num_tokens or self._is_delimiter(span.stop)
        return False, span[int(self._is_delimiter(span[0])) :], bool(ends_document)

    def write(self, output: BinaryIO, part: Part, dtype: str) -> None:
        """Files are read and not mapped, so that memory stays flat."""
        before, span, after = part
        stream, target = self.stream, np.dtype(dtype).newbyteorder("<")
        delimiter = np.array([self.manifest.delimiter or 0], target).tobytes()
        output.write(delimiter * before)
        block = np.empty(_BLOCK_TOKENS, stream.dtype)
        for at in range(stream.shard_at(span.start), stream.shard_at(span.stop - 1) + 1) if span else ():
            path = stream.folder / stream.shards[at].file
            if not path.exists():
                raise stream.absence(at, path)
            start, stop = max(span.start, stream.starts[at]), min(span.stop, stream.starts[at + 1])
            with path.open("rb") as file:
                offset = layout.first_token_offset(file, self.manifest, stream.shards[at])
                file.seek(offset + (start - stream.starts[at]) * stream.dtype.itemsize)
                for position in range(start, stop, _BLOCK_TOKENS):
                    ids = block[: stop - position]
                    if file.readinto(ids.data) != ids.nbytes:
                        raise SharderError(f"{path} shrank while it was being read. Check it with `sharder verify`.")
                    files.start_writeback(output, output.write(ids.astype(target, copy=False).data))
        output.write(delimiter * after)

    def narrowest_dtype(self) -> str:
        if self.vocab_size > 1 << 32:
            raise self.refusal("the trainer reads at most uint32")
        return "uint16" if self.vocab_size <= 1 << 16 else "uint32"

    def refusal(self, why: str) -> SharderError:
        advice = "Use another format" if self.manifest.vocab_size else "If they fit, adopt it again with --vocab-size"
        return SharderError(f"The ids in {self.stream.folder} go up to {self.vocab_size - 1:,}, and {why}. {advice}.")
