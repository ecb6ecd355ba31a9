"""Push one shard to SeaweedFS through a slow uplink, and count the bytes that go up. See docs/benchmarks.md."""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from measuring import SHARDER, judge, measure, show

from tests import buckets

DELIMITER = 50256


def make_folder(folder: Path, num_tokens: int) -> Path:
    """Write and adopt one shard of random ids, in documents of 700 tokens. Return the shard's path."""
    ids = np.random.default_rng(0).integers(1, DELIMITER, num_tokens, dtype=np.uint16)
    ids[::700] = DELIMITER
    folder.mkdir()
    np.save(path := folder / "data_train_000000.npy", ids)
    measure([*SHARDER, "adopt", folder, "--delimiter", DELIMITER, "--vocab-size", DELIMITER + 1])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=200, help="the size of the shard")
    parser.add_argument("--mbit", type=float, default=10, help="the speed of the uplink, in Mbit/s")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work, rate = Path(name), given.mbit * 1e6 / 8
        shard_bytes = make_folder(work / "folder", int(given.megabytes * 1e6 / 2)).stat().st_size
        with buckets.s3_server(work) as port, closing(buckets.Relay(port, uplink_bytes_per_second=rate)) as relay:
            # A new server makes its first small write wait for over 10 s.
            buckets.client_of(port).put_object(Bucket="tests", Key="warm", Body=b"x")
            run = measure([*SHARDER, "push", work / "folder", "s3://tests/a"], buckets.variables_for(relay.port))
        show(
            f"{given.megabytes:g} MB at {given.mbit:g} Mbit/s", run, f"the shard alone needs {shard_bytes / rate:.0f} s"
        )
        print(f"  {relay.bytes_up:,} bytes went up for a shard of {shard_bytes:,}")
        judge("bytes sent over the shard's size", relay.bytes_up / shard_bytes, at_most=1.1)


if __name__ == "__main__":
    main()
