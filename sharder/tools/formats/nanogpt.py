"""nanoGPT: train.bin and val.bin of bare uint16, with the delimiter after each document."""

import pickle
from pathlib import Path

from sharder.paths import quoted
from sharder.tools.formats.convert import Create, ExportedStream

_DEFAULT_VOCAB_SIZE = 50304


def export(tokens: ExportedStream, create: Create, out: Path) -> str:
    if tokens.vocab_size > 1 << 16:
        raise tokens.refusal("nanoGPT would silently misread anything but uint16")
    for split, span in tokens.splits().items():
        with create(f"{split}.bin") as file:
            tokens.write(file, tokens.with_delimiter_last(span), "uint16")
    if len(tokens.splits()) < 2:
        tokens.notes.append("nanoGPT needs both train.bin and val.bin, and this folder has only one split.")
    if (tokens.manifest.vocab_size or 0) > _DEFAULT_VOCAB_SIZE:
        with create("meta.pkl") as file:
            pickle.dump({"vocab_size": tokens.vocab_size}, file, protocol=4)
        tokens.notes.append("meta.pkl gives train.py the vocabulary's size. sample.py cannot use this tokenizer.")
    return f"--dataset={quoted(out)}"  # train.py joins it to data/, which an absolute path replaces
