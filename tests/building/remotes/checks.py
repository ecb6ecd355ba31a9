import hashlib
import json
import os

import sharder
from tests.helpers import cli_here


def build_corpus(corpus, out, **options):
    size = corpus.shard_size
    return sharder.build(corpus.repo, out=out, prefix="fineweb", shard_size=size, val_tokens=size, **options)


def assert_whole(remote):
    """Every file that its manifest lists is there with its hash. Returns the number of shards."""
    files = remote.files()
    if "manifest.json" not in files:
        return 0
    manifest = json.loads(files["manifest.json"])
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert manifest["tokenizer"]["sha256"] in hashes.values()
    for number, shard in enumerate(manifest["shards"]):
        assert (hashes[shard["file"]], hashes[f"index/{number:06d}.npy"]) == (shard["sha256"], shard["index_sha256"])
    return len(manifest["shards"])


def one_large_shard(folder, num_bytes):
    """Make an adopted folder whose only shard, train.bin, has that many random bytes."""
    folder.mkdir()
    (folder / "train.bin").write_bytes(b"\x50\xc4" + os.urandom(num_bytes - 2).translate(bytes(range(1, 129)) * 2))
    cli_here("adopt", folder, "--dtype", "uint16")
    return folder
