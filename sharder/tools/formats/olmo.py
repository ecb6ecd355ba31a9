"""OLMo: headerless .npy files of whole documents, each cut into instances that a global_indices.npy puts in order."""

import csv
import gzip
import io
import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from sharder import units
from sharder.errors import DamagedError, RangeError, SharderError
from sharder.folder import index, npy
from sharder.reading.stream import Stream
from sharder.tools.formats.convert import Create, Tokens


def export(tokens: Tokens, create: Create, out: Path) -> str:
    dtype, paths = tokens.narrowest_dtype(), []
    for split, whole in tokens.document_splits().items():
        starts = {tokens.document_start_from(start) for start in tokens.stream.starts if start in whole}
        cuts = sorted({whole.start, whole.stop} | {start for start in starts if start in whole})
        for number, span in enumerate(range(*ends) for ends in pairwise(cuts)):
            name = f"{split}/part-0-{number:05d}"
            with create(f"{name}.npy") as file:
                tokens.write(file, tokens.moved(span, first=False), dtype)
            with create(f"{name}.csv.gz") as file:
                _write_sidecar(file, tokens, span)
            if split == "train":
                paths.append(f"\n    - {json.dumps(str(out / name) + '.npy', ensure_ascii=False)}")
    return f"model:\n  eos_token_id: {tokens.eos}\ndata:\n  memmap_dtype: {dtype}\n  paths:{''.join(paths)}"


def _write_sidecar(file: BinaryIO, tokens: Tokens, span: range) -> None:
    """A row for each document: start, end, id, source file, and its row there counted from 1, or else its byte."""
    recipe, start = tokens.manifest.recipe, 0
    with gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
        for ends, entries in tokens.entries(span):
            names = {
                each: _cell(recipe.source.files[each].path if recipe else "")
                for each in np.unique(entries["file"]).tolist()
            }
            rows = zip(
                np.append(start, ends[:-1]).tolist(),
                ends.tolist(),
                entries["file"].tolist(),
                (entries["row"] % index.BYTE_ROW).tolist(),
                strict=True,
            )
            packed.write(
                "".join([f"{a},{b},{f}-{row},{names[f]},{row + 1}\n" for a, b, f, row in rows]).encode(errors="replace")
            )
            start = ends[-1]


def _cell(path: str) -> str:
    if path.startswith(("=", "+", "-", "@", "\t", "\r")):  # a spreadsheet would take it for a formula
        path = f"./{path}"
    output = io.StringIO()
    csv.writer(output).writerow([path])  # which quotes a line break only if it ends its rows with one
    return output.getvalue().removesuffix("\r\n")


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
        raise DamagedError("\n".join(_disagreement(stream, order_path, seq_len, expected, firsts[-1], fits)))
    if positions.stop > len(order):
        last = len(order) // len(positions) - 1
        raise RangeError(f"{order_path} has steps 0 to {last:,}. Each later epoch has an order file of its own.")
    spans = []
    for instance in order[positions.start : positions.stop].tolist():
        at = bisect_right(firsts, instance) - 1
        start = stream.starts[at] + (instance - firsts[at]) * seq_len
        spans.append(range(start, start + seq_len))
    return spans


def _disagreement(
    stream: Stream, order_path: Path, seq_len: int, expected: int, found: int, fits: Callable[[int], bool]
) -> list[str]:
    width, gap = stream.dtype.itemsize, abs(expected - found)
    how = "missing" if found < expected else "too many"
    amount = f"{units.plural(gap, 'instance')} (about {gap * seq_len * width:,} bytes)"
    lines = [
        f"{order_path} orders {expected:,} instances, but the {units.plural(len(stream.shards), 'file')} in "
        f"{stream.folder} hold {found:,} of {seq_len:,} tokens: {amount} {how}.",
        "Every instance after the first difference would be other text than OLMo saw, so nothing is shown.",
    ]
    last_tokens = [int(stream.read(end - 1, end)[0]) for end in stream.starts[1:]]
    delimiter = stream.manifest.delimiter
    if delimiter is None:
        delimiter = Counter(last_tokens).most_common(1)[0][0]
    if cut := [shard.file for shard, last in zip(stream.shards, last_tokens, strict=True) if last != delimiter]:
        lines.append(f"These look cut, because they do not end on the delimiter {delimiter}: {units.some(cut, 30)}.")
    else:
        lines.append(f"No file looks cut: all end on {delimiter}. Compare the list of files with the run's config.")
    others = [
        f"--dtype uint{8 * other_width} with --seq-len {length}"
        for other_width in (2, 4)
        for length in sorted({seq_len, seq_len - 1, seq_len + 1, *(1 << power for power in range(3, 18))} - {0})
        if fits(sum(shard.tokens * width // (other_width * length) for shard in stream.shards))
    ]
    lines.append(f"The count would fit {' or '.join(others)}." if others else "No other dtype or length would fit.")
    return [*lines, "Download what is cut or missing, then run `sharder adopt` again."]
