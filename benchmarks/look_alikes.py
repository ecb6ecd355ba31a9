"""Start builds of look-alikes of popular data sets on the Hub stand-in. See docs/benchmarks.md."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import pyarrow as pa
from measuring import SHARDER, judge, measure, parquet_files, parquet_texts

from tests.hub import Hub
from tests.look_alikes import LOOK_ALIKES, publish

PACKED_TEXT_BYTES = 400_000_000  # which makes a file of about the size of DCLM's


def write_packed(folder: Path, path: Path) -> None:
    with pa.output_stream(path, compression="zstd") as file:
        num_bytes = 0
        for text in parquet_texts(folder):
            num_bytes += file.write(json.dumps({"text": text}).encode() + b"\n")
            if num_bytes >= PACKED_TEXT_BYTES:
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Parquet files with a text column")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Hub(latency=0.05) as hub:
        work = Path(name)
        (work / "a.parquet").symlink_to(parquet_files(given.folder)[0])
        write_packed(given.folder, work / "a.jsonl.zst")

        def build(look_alike, *arguments):
            shutil.rmtree(work / "out", ignore_errors=True)
            hub.seen = []
            config = ["--config", look_alike.config] if look_alike.config else []
            command = [*SHARDER, "build", look_alike.repo, *config, *arguments, "--out", work / "out", "--quiet"]
            command += ["--allow", "copies", "--dedup", "none"]  # all files of a look-alike are the same one
            return measure(command, {"HF_ENDPOINT": hub.url, "HF_TOKEN": ""})

        for look_alike in LOOK_ALIKES:
            publish(hub, look_alike, work)
            first = build(look_alike, "--shard-size", 1, "--val-tokens", 0, "--max-shards", 1)
            whole = build(look_alike, "--max-shards", 2)
            print(
                f"{look_alike.repo}, {len(look_alike.wanted()):,} files: two shards in {whole.seconds:.1f} s, from "
                f"{hub.bytes_sent / 1e6:.0f} MB, {len(hub.requests('api'))} API calls and "
                f"{len(hub.requests('resolve'))} resolves"
            )
            judge("seconds to a first shard of one token", first.seconds, at_most=15)


if __name__ == "__main__":
    main()
