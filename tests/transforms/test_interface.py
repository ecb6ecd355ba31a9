"""The example transform of docs/architecture.md, added as that page says."""

import json
import re
import sys
from types import ModuleType

import numpy as np
import pytest

import sharder
from sharder import SharderError, options, transforms
from tests.helpers import ROOT, assert_same_folder, cli_here, make_texts, manifest_of, stream_of, tokens_in, write_jsonl

TEXTS = make_texts(300, words=30)
SIZES = {"shard_size": 2000, "val_tokens": 2000}


@pytest.fixture
def min_bytes(monkeypatch):
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    module = ModuleType("sharder.transforms.min_bytes")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(re.search(r"```python\n(# sharder/transforms/min_bytes.py.*?)```", page, re.DOTALL)[1], vars(module))
    monkeypatch.setattr(transforms, "NAMES", ("min_bytes", *transforms.NAMES))
    monkeypatch.setitem(options.flags_of(options.BuildOptions), "min_bytes", options.Flag("N", "Drop short documents."))


def test_a_new_transform_is_applied_recorded_resumed_and_reported(min_bytes, tmp_path, out):
    source, kept = write_jsonl(tmp_path / "a.jsonl", TEXTS), [text for text in TEXTS if len(text.encode()) >= 100]
    whole = sharder.build(source, out=tmp_path / "whole", min_bytes=100, dedup="none", **SIZES)
    assert np.array_equal(tokens_in(whole), stream_of(kept)) and 0 < len(kept) < len(TEXTS)
    assert f"Dropped: {len(TEXTS) - len(kept)} rows shorter than 100 bytes." in cli_here("info", whole).stdout

    sharder.build(source, out=out, min_bytes=100, dedup="none", max_shards=2, **SIZES)
    for given, clause in (({"min_bytes": 50}, "was 100 and is now 50"), ({}, "was 100 and is now not given")):
        with pytest.raises(SharderError, match=f"--min-bytes {clause}"):
            sharder.build(source, out=out, **given, **SIZES)
    assert_same_folder(sharder.resume(out, max_shards=99), whole)


def test_a_folder_with_an_unknown_transform_can_be_read_but_not_extended(tmp_path, out):
    sharder.build(write_jsonl(tmp_path / "a.jsonl", TEXTS), out=out, max_shards=2, **SIZES)
    manifest = manifest_of(out)
    manifest["recipe"]["reading"]["transforms"] = ["language=en"]
    (out / "manifest.json").write_text(json.dumps(manifest))
    assert len(sharder.Shards(out)) == 2000
    cli_here("info", out)
    with pytest.raises(SharderError, match="built with --language, which this version of sharder does not support"):
        sharder.resume(out, max_shards=3)
