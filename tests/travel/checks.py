import hashlib
import json

import sharder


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
