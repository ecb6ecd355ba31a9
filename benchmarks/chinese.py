"""Time sharder's engine on Chinese, beside tokenizers 1.x, which must be installed. See docs/benchmarks.md.

Both remember the phrases that they have seen, so repeating a sample would flatter them. Instead, new text is drawn a
character at a time, each from those that follow the last one in the sample.
"""

import argparse
import random
import re
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import tokenizers
from huggingface_hub import hf_hub_download
from measuring import judge

from sharder.tokenizer.engine import Engine
from sharder.tokenizer.loading import load

MODELS = {"gpt2": "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct": None}
DOCUMENT_CHARACTERS, BATCH_DOCUMENTS = 1500, 250


def is_chinese(text: str) -> bool:
    return len(re.findall("[\u4e00-\u9fff]", text)) > 0.4 * len(text) and not re.search("[\u3040-\u30ff]", text)


def documents_like(sample: str, count: int) -> list[str]:
    followers = defaultdict(list)
    for character, follower in pairwise(sample + sample[0]):
        followers[character].append(follower)
    rng, characters = random.Random(0), [sample[0]]
    for _ in range(count * DOCUMENT_CHARACTERS - 1):
        characters.append(rng.choice(followers[characters[-1]]))
    return ["".join(characters[at : at + DOCUMENT_CHARACTERS]) for at in range(0, len(characters), DOCUMENT_CHARACTERS)]


def compare(name: str, repo: str, texts: list[str]) -> None:
    engine = Engine(load(name))
    peer = tokenizers.Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json")).compile()
    our_seconds = their_seconds = num_bytes = 0
    for at in range(0, len(texts), BATCH_DOCUMENTS):
        batch = [text.encode() for text in texts[at : at + BATCH_DOCUMENTS]]
        started = time.perf_counter()
        ours = engine.encode(batch)
        between = time.perf_counter()
        theirs = [np.from_dlpack(peer.encode(text.decode(), add_special_tokens=False).ids_dlpack) for text in batch]
        our_seconds, their_seconds = our_seconds + between - started, their_seconds + time.perf_counter() - between
        num_bytes += sum(map(len, batch))
        if not np.array_equal(np.delete(ours.ids, ours.starts), np.concatenate(theirs)):
            raise SystemExit("The two gave different ids.")
    print(f"{name}: sharder {num_bytes / our_seconds / 1e6:.1f} MB/s, tokenizers {num_bytes / their_seconds / 1e6:.1f}")
    judge("time over that of tokenizers", our_seconds / their_seconds, at_most=1.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a Parquet file whose text column has some Chinese documents")
    parser.add_argument("--documents", type=int, default=25_000)
    given = parser.parse_args()
    sample = "\n".join(filter(is_chinese, pq.read_table(given.sample)["text"].to_pylist()))
    texts = documents_like(sample, given.documents)
    print(f"{sum(len(text.encode()) for text in texts) / 1e6:.0f} MB, from {len(sample):,} characters")
    for name, repo in MODELS.items():
        compare(name, repo or name, texts)


if __name__ == "__main__":
    main()
