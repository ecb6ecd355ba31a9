"""A build gives the same folder, or the same error, whether or not small files go to the workers in bundles."""

import codecs
import gzip
import json
import os
import random
import shutil

import numpy as np
import pytest

import sharder
from sharder import SharderError
from sharder.building import small_files, tokenize
from sharder.concurrency import pool
from sharder.sources import file_feed, fingerprints, shuffle_rounds
from sharder.sources.file_feed import FileFeed
from tests.helpers import TINY_TOKENIZER, contents, count_calls, make_texts, manifest_of, stream_of, tokens_in

QUICK = {"tokenizer": TINY_TOKENIZER, "delimiter": "299", "shard_size": 900, "val_tokens": 300}
ODD_FILES = [
    (".txt", b""),
    (".txt", codecs.BOM_UTF8),
    (".txt", codecs.BOM_UTF8 + b"with a mark\r\n"),
    (".txt", "in UTF-16".encode("utf-16")),
    (".md", b"a surrogate \xed\xa0\xbd"),
    (".txt", b"a duplicate"),
    (".txt.gz", gzip.compress(b"compressed")),
    (".json.gz", gzip.compress(b'{"text": "compressed"}')),
    (".txt", b"not UTF-8 \xff"),
    (".jsonl", b'{"text": "one"}\n{"text": null}\nnot JSON\n{"text": "two"}\n'),
    (".csv", b"id,text\n1,one\n2,two\n"),
]
FILES_WITH_ERRORS = [
    (".txt", b"not UTF-8 \xff"),
    (".txt", b"one\n<|endoftext|>\ntwo\n"),
    (".txt", b"binary \0\1\2\0 data"),
    (".txt", b"BZh91AY&SY"),
    (".txt.gz", b"not compressed"),
    (".txt", "no mark".encode("utf-16-le")),
    (".jsonl", b'{"other": "a column"}\n'),
]


@pytest.fixture(autouse=True)
def _small_bundles(monkeypatch):
    monkeypatch.setattr(file_feed, "SAMPLE_FILES", 2)
    monkeypatch.setattr(shuffle_rounds, "SAMPLE_FILES", 2)
    monkeypatch.setattr("sharder.building.plan.SAMPLE_FILES", 2)
    monkeypatch.setattr(file_feed, "CHUNK_BYTES", 12_000)


def write_files(folder, files):
    folder.mkdir()
    for number, (extension, data) in enumerate(files):
        (folder / f"{number:03d}{extension}").write_bytes(data)
    return folder


def text_files(count, seed=0):
    return [(".txt", f"{number} {text}".encode()) for number, text in enumerate(make_texts(count, seed, words=10))]


def outcome(source, out, **options):
    """The folder's files, its manifest and any error."""
    shutil.rmtree(out, ignore_errors=True)
    error = None
    try:
        sharder.build(source, out=out, **QUICK, **options)
    except SharderError as raised:
        error = str(raised)
    return contents(out), manifest_of(out), error


def assert_same_without_bundles(monkeypatch, source, out, **options):
    with monkeypatch.context() as patch:
        bundles = count_calls(patch, small_files.Bundle, "tokenize")
        found = outcome(source, out, **options)
        assert bundles
    with monkeypatch.context() as patch:
        patch.setattr(FileFeed, "is_small", lambda *_: False)
        assert found == outcome(source, out, **options)
    return found


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "dedup": "all"}, {"lines": True}])
def test_any_mix_of_files(tmp_path, out, monkeypatch, options):
    rng, files = random.Random(0), text_files(70)
    for odd in ODD_FILES * 2 + [(".txt", b"")] * 3:
        files.insert(rng.randrange(3, len(files)), odd)
    source = write_files(tmp_path / "source", files + [(".txt", b"")] * 30)
    before, manifest, error = assert_same_without_bundles(monkeypatch, source, out, on_error="skip", **options)
    assert error is None and manifest["skipped"]["bad"] == 4
    (out / manifest["shards"][2]["file"]).unlink()
    assert contents(sharder.resume(out)) == before


@pytest.mark.parametrize("bad", FILES_WITH_ERRORS)
def test_a_bad_file_stops_the_build_at_the_same_place(tmp_path, out, monkeypatch, bad):
    files = text_files(40)
    source = write_files(
        tmp_path / "source", [*files[:3], (".jsonl", b'{"text": "a"}'), *files[3:30], bad, *files[30:]]
    )
    _, manifest, error = assert_same_without_bundles(monkeypatch, source, out)
    assert f"031{bad[0]}" in error and manifest["shards"]


def test_a_build_that_stops_before_a_bad_file_succeeds(tmp_path, out, monkeypatch):
    monkeypatch.setattr(file_feed, "CHUNK_BYTES", 10**6)
    source = write_files(tmp_path / "source", [*text_files(40), FILES_WITH_ERRORS[1]])
    assert assert_same_without_bundles(monkeypatch, source, out, max_shards=1)[2] is None


def repeated_or_dropped(row):
    return None if row["text"].startswith("1") else row["text"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_map_that_enlarges_the_files(tmp_path, out, monkeypatch, own_cache, shuffle):
    monkeypatch.setattr(tokenize, "MOST_TASK_TOKENS", 200)
    monkeypatch.setattr(tokenize, "BATCH_BYTES", 100)
    records = b"".join(json.dumps({"text": text}).encode() + b"\n" for text in make_texts(20, words=10))
    source = write_files(
        tmp_path / "source", [*text_files(20), (".jsonl", records), *text_files(9), (".jsonl", records)]
    )
    _, manifest, error = assert_same_without_bundles(monkeypatch, source, out, map=repeated_or_dropped, shuffle=shuffle)
    assert error is None and manifest["skipped"]["dropped"] >= 12


@pytest.mark.slow
@pytest.mark.real_workers
def test_many_files_in_real_processes(tmp_path, out, monkeypatch):
    files = text_files(300)
    source = write_files(tmp_path / "source", files)
    expected = manifest_of(sharder.build(source, out=tmp_path / "expected", val_tokens=0, shard_size=1000))
    monkeypatch.setattr(fingerprints, "_WORTH_PROCESSES_FILES", 100)
    monkeypatch.setattr(fingerprints, "_FILES_IN_A_TASK", 70)
    sharder.build(source, out=out, val_tokens=0, shard_size=1000, max_shards=2)
    (source / "299.txt").write_bytes(files[299][1].swapcase())
    with pytest.raises(SharderError, match="299.txt has changed since the build started: its content differs"):
        sharder.resume(out, max_shards=1000)
    (source / "299.txt").write_bytes(files[299][1])
    assert manifest_of(sharder.resume(out, max_shards=1000))["shards"] == expected["shards"]
    assert np.array_equal(
        tokens_in(out), stream_of(data.decode().replace("\r\n", "\n").replace("\r", "\n") for _, data in files)
    )


def crashing_on_file_250(row):
    if row["text"].startswith("250 "):
        os._exit(1)
    return row["text"]


@pytest.mark.slow
@pytest.mark.real_workers
def test_a_file_that_kills_a_worker_is_named_and_the_earlier_files_are_kept(tmp_path, out, monkeypatch, own_cache):
    monkeypatch.setattr(file_feed, "CHUNK_BYTES", 10**6)
    monkeypatch.setattr(pool, "ATTEMPTS", 1)
    source = write_files(tmp_path / "source", text_files(300))
    expected = outcome(source, tmp_path / "expected", exclude=["2[5-9]?.txt"])[1]["shards"][:-1]
    _, manifest, error = outcome(source, out, map=crashing_on_file_250, workers=1)
    assert "250.txt" in error and [each["sha256"] for each in manifest["shards"]] == [
        each["sha256"] for each in expected
    ]
