"""OLMo's order: its files are cut into instances of one length, which a global_indices.npy lists step by step."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sharder import units
from sharder.errors import DamagedError, RangeError, SharderError
from sharder.folder import npy
from sharder.reading.stream import Stream

_USUAL_LENGTHS = [1 << power for power in range(3, 18)]


def _load_order(path: Path) -> NDArray[np.integer]:
    try:
        with path.open("rb") as file:
            has_header = file.read(len(npy.MAGIC)) == npy.MAGIC
        order: NDArray[np.integer] = np.load(path, mmap_mode="r") if has_header else np.memmap(path, "<u4", "r")
        if order.ndim != 1 or order.dtype.kind not in "iu" or not len(order):
            raise ValueError("it is no list of integers")
    except (OSError, ValueError) as error:
        raise SharderError(f"Cannot read {path} as OLMo's global_indices.npy: {error}. Download it again.") from None
    return order


def instance_spans(stream: Stream, order_path: Path, positions: range, seq_len: int) -> list[range]:
    """The tokens of the instances at those positions, once the order is known to be this data's."""
    order = _load_order(order_path)
    firsts = list(accumulate((shard.tokens // seq_len for shard in stream.shards), initial=0))
    expected = int(order.max()) + 1

    def fits(count: int) -> bool:
        """OLMo may drop the last, partial batch from an order, and with it the highest numbers."""
        return count == expected or expected < count < len(order) + len(positions)

    if not fits(firsts[-1]):
        lines = [
            _describe_gap(stream, order_path, seq_len, expected, firsts[-1]),
            "Every instance after the first difference would be other text than OLMo saw, so nothing is shown.",
            _describe_cut_files(stream),
            _describe_what_would_fit(stream, seq_len, fits),
            "Download what is cut or missing, then run `sharder adopt` again.",
        ]
        raise DamagedError("\n".join(lines))
    if positions.stop > len(order):
        last = len(order) // len(positions) - 1
        raise RangeError(f"{order_path} has steps 0 to {last:,}. Each later epoch has an order file of its own.")
    spans = []
    for instance in order[positions.start : positions.stop].tolist():
        at = bisect_right(firsts, instance) - 1
        start = stream.starts[at] + (instance - firsts[at]) * seq_len
        spans.append(range(start, start + seq_len))
    return spans


def _describe_gap(stream: Stream, order_path: Path, seq_len: int, expected: int, found: int) -> str:
    gap = abs(expected - found)
    how = "missing" if found < expected else "too many"
    amount = f"{units.plural(gap, 'instance')} (about {gap * seq_len * stream.dtype.itemsize:,} bytes)"
    return (
        f"{order_path} orders {expected:,} instances, but the {units.plural(len(stream.shards), 'file')} in "
        f"{stream.folder} hold {found:,} of {seq_len:,} tokens: {amount} {how}."
    )


def _describe_cut_files(stream: Stream) -> str:
    last_tokens = [int(stream.read(end - 1, end)[0]) for end in stream.starts[1:]]
    delimiter = stream.manifest.delimiter
    if delimiter is None:
        delimiter = Counter(last_tokens).most_common(1)[0][0]
    if cut := [shard.file for shard, last in zip(stream.shards, last_tokens, strict=True) if last != delimiter]:
        return f"These look cut, because they do not end on the delimiter {delimiter}: {units.some(cut, 30)}."
    return f"No file looks cut: all end on {delimiter}. Compare the list of files with the run's config."


def _describe_what_would_fit(stream: Stream, seq_len: int, fits: Callable[[int], bool]) -> str:
    file_sizes = [shard.tokens * stream.dtype.itemsize for shard in stream.shards]
    lengths = sorted({max(1, seq_len - 1), seq_len, seq_len + 1, *_USUAL_LENGTHS})
    fitting = []
    for dtype in ("uint16", "uint32"):
        for length in lengths:
            instance_bytes = np.dtype(dtype).itemsize * length
            if fits(sum(size // instance_bytes for size in file_sizes)):
                fitting.append(f"--dtype {dtype} with --seq-len {length}")
    if not fitting:
        return "No other dtype or length would fit."
    return f"The count would fit {' or '.join(fitting)}."
