"""The least that any build must do: decode a share of the row groups with Arrow, and call gigatoken. It keeps nothing.

python floor.py RANKS NUMBER NUM_PROCESSES FILE...
"""

import sys

import gigatoken
import pyarrow as pa
import pyarrow.parquet as pq

ranks, number, num_processes, *paths = sys.argv[1:]
encode = gigatoken.Tokenizer.from_tiktoken(ranks, "gpt2").backend.encode
for path in paths:
    file = pq.ParquetFile(path, pre_buffer=False)
    for group in range(int(number), file.num_row_groups, int(num_processes)):
        for batch in file.iter_batches(128, [group], ["text"], use_threads=False):
            for text in batch[0].cast(pa.binary()).to_pylist():
                encode(text)
