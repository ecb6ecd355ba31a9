"""Time each export of a folder beside a plain copy of its shards. See docs/benchmarks.md."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from measuring import SHARDER, judge, measure, show, typical

from sharder.folder.state import FolderState

COPY = """
import os, pathlib, shutil, sys
os.mkdir(sys.argv[2])
for path in pathlib.Path(sys.argv[1]).glob("*.npy"):
    with open(shutil.copy(path, sys.argv[2]), "r+b") as file:
        if sys.argv[3] == "synced":
            os.fsync(file.fileno())
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of .npy shards")
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as work:
        out = Path(work, "out")
        commands = {f"copy, {how}": [sys.executable, "-c", COPY, folder, out, how] for how in ("synced", "not synced")}
        for format in ("llmc", "nanogpt", "megatron", "olmo"):
            commands[format] = [*SHARDER, "export", folder, "--format", format, "--out", out]
        # With as many tokens. It takes a part of each folder, and hashes whole shards.
        twin, num_tokens = (
            shutil.copytree(folder, Path(work, "twin")),
            FolderState.load(folder).manifest.tokens_in("train"),
        )
        commands["a mix, llmc"] = [*commands["llmc"], "--mix", twin, "--weights", "0.7,0.3", "--max-tokens", num_tokens]

        def run(command):
            shutil.rmtree(out, ignore_errors=True)
            return measure(command)

        rounds = [[run(command) for command in commands.values()] for _ in range(5)]
        runs = dict(zip(commands, map(typical, zip(*rounds, strict=True)), strict=True))
        for name, each in runs.items():
            show(name, each)
            if name.startswith("a mix"):
                judge("time over a plain export's", each.seconds / runs["llmc"].seconds, at_most=2)
            elif not name.startswith("copy"):
                judge("time over the synced copy's", each.seconds / runs["copy, synced"].seconds, at_most=2)


if __name__ == "__main__":
    main()
