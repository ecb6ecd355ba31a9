"""Sources in a bucket and at https addresses, and pulling from https."""

import gzip
import socket
from itertools import product

import numpy as np
import pytest

import sharder
from sharder import SharderError, UsageError
from tests.helpers import (
    assert_same_folder,
    cli,
    cli_here,
    contents,
    make_texts,
    manifest_of,
    stream_of,
    tokens_in,
    write_jsonl,
)
from tests.hub import Hub, tls_for_loopback


class OnTheWeb:
    """The stand-in's file server, as any static host."""

    def __init__(self, hub):
        self.hub, self.url = hub, f"{hub.cdn_url}/static/a%20b"

    def put(self, name, data):
        self.hub.static[f"a b/{name}"] = self.hub.written.keep(data)


@pytest.fixture
def web(tmp_path, monkeypatch):
    pytest.importorskip("trustme")
    with Hub(tls=tls_for_loopback(tmp_path / "ca.pem")) as hub:
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        monkeypatch.setenv("HF_ENDPOINT", hub.cdn_url)
        monkeypatch.setenv("HF_TOKEN", "hf_s3cr3t")
        yield OnTheWeb(hub)
        assert not any("Authorization" in seen.headers for seen in hub.seen)


@pytest.fixture(params=["web", pytest.param("bucket", marks=pytest.mark.slow)])
def place(request, corpus):
    """With the corpus's files, and the `source` that names them."""
    place = request.getfixturevalue(request.param)
    paths = sorted(corpus.repo.rglob("*.parquet"))
    for path in paths:
        place.put(f"in/{path.name}", path.read_bytes())
    place.source = (
        f"{place.url}/in/" if request.param == "bucket" else [f"{place.url}/in/{path.name}" for path in paths]
    )
    return place


def options_of(corpus, out):
    return {"out": out, "prefix": "fineweb", "shard_size": corpus.shard_size, "val_tokens": corpus.shard_size}


def test_same_shards_with_resume_and_repair(place, corpus, out):
    sharder.build(place.source, max_shards=3, **options_of(corpus, out))
    assert_same_folder(sharder.build(place.source, **options_of(corpus, out)), corpus.built)
    (out / "fineweb_train_000004.npy").unlink()
    cli_here("verify", out, "--repair")
    assert_same_folder(out, corpus.built)
    assert "000_00000.parquet" in cli_here("show", out, "--document", 0, "--source").stdout
    with pytest.raises(SharderError, match="different settings: the source was"):
        sharder.build(f"{place.url}/in/000_00000.parquet", **options_of(corpus, out))


def test_shuffled_as_from_local_files(place, corpus, out, tmp_path):
    local = sharder.build(corpus.repo, shuffle=True, **options_of(corpus, tmp_path / "local"))
    assert contents(sharder.build(place.source, shuffle=True, **options_of(corpus, out))) == contents(local)


@pytest.mark.slow
def test_on_ray(place, corpus, out):
    pytest.importorskip("ray")
    sources = [place.source] if isinstance(place.source, str) else place.source
    flags = ["--prefix", "fineweb", "--shard-size", corpus.shard_size, "--val-tokens", corpus.shard_size]
    cli("build", *sources, "--out", out, "--ray", "local", "--workers", 2, "--push", out.with_name("pushed"), *flags)
    assert_same_folder(sharder.pull(out.with_name("pushed"), out=out.with_name("pulled")), corpus.built)


@pytest.mark.parametrize(
    "change", [lambda data: data[:9] + b"x" + data[10:], lambda data: data[:100]], ids=["same size", "shorter"]
)
def test_a_file_that_changes_is_named_and_refused(place, corpus, out, change):
    sharder.build(place.source, max_shards=2, **options_of(corpus, out))
    place.put("in/002_00000.parquet", change((corpus.repo / "sample/10BT/002_00000.parquet").read_bytes()))
    with pytest.raises(SharderError, match="002_00000.parquet has changed"):
        sharder.resume(out, max_shards=100)
    assert np.array_equal(tokens_in(out), corpus.stream[: len(tokens_in(out))])


def test_one_compressed_file(place, tmp_path, out):
    texts = make_texts(50)
    place.put("é+1.jsonl.gz", gzip.compress(write_jsonl(tmp_path / "a.jsonl", texts).read_bytes()))
    assert np.array_equal(tokens_in(sharder.build(f"{place.url}/é+1.jsonl.gz", out=out)), stream_of(texts))
    with pytest.raises(SharderError, match="not found|no files at"):
        sharder.build(f"{place.url}/none.jsonl")


@pytest.mark.slow
def test_which_files_of_a_bucket_are_read(bucket, out):
    for name in (
        "a/1.jsonl",
        "a/2.jsonl",
        "a/test.jsonl",
        "a/.hidden.jsonl",
        "ab/3.jsonl",
        "a/_temporary/4.jsonl",
        "a/README.md",
    ):
        bucket.put(name, b'{"text": "%s"}\n' % name.encode())

    def paths(source, **options):
        folder = sharder.build(f"{bucket.url}/{source}", out=out / str(len(list(out.glob("*")))), **options)
        return [file["path"] for file in manifest_of(folder)["recipe"]["source"]["files"]]

    with pytest.raises(SharderError, match="test.jsonl.*--allow held-out"):
        paths("a")
    assert paths("a", exclude="test*") == ["1.jsonl", "2.jsonl"]
    assert paths("*/[13].jsonl") == ["a/1.jsonl", "ab/3.jsonl"]
    bucket.put("ab/_delta_log/00.json", b"{}")
    with pytest.raises(SharderError, match="--allow dead-files"):
        paths("ab")
    with pytest.raises(UsageError, match="in one bucket"):
        sharder.build([f"{bucket.url}/a/1.jsonl", "s3://another/1.jsonl"])


@pytest.mark.slow
def test_a_bucket_gives_the_files_that_a_local_folder_does(bucket, tmp_path, out, caplog):
    data = ["a.metadata.json", "license.jsonl", "p1/a.jsonl", "p2/a.jsonl", "v1/a.jsonl", "v[1]/a.jsonl"]
    for name in [*data, "p1/README.md", "p2/state.json"]:
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b'{"text": "%s"}\n' % name.encode())
        bucket.put(f"data/{name}", path.read_bytes())
    cases = [
        ("", None, data, "README.md"),
        ("*", None, data, "state.json"),
        ("**", "README.md", data, "state.json"),
        ("p[2-9]", "state.json", ["p2/a.jsonl"], None),
        ("v[1]", None, ["v[1]/a.jsonl"], None),
        ("v[1]/*.jsonl", None, ["v[1]/a.jsonl"], None),
        ("p2/*.json*", None, ["p2/a.jsonl", "p2/state.json"], None),
    ]
    for number, (top, (name, exclude, read, warned)) in enumerate(product((tmp_path, bucket.url), cases)):
        caplog.clear()
        built = sharder.build(f"{top}/data/{name}", out=out / str(number), exclude=exclude, val_tokens=0)
        assert np.array_equal(tokens_in(built), stream_of(read)), (top, name)
        assert warned in caplog.text if warned else "Ignored" not in caplog.text


@pytest.mark.parametrize("fault", [None, "ignore-range"])
def test_a_pull_from_https(web, on_path, corpus, out, fault):
    with pytest.raises(SharderError, match="has no manifest.json, and sharder cannot list the files"):
        sharder.pull(web.url, out=out)
    sharder.push(corpus.built, on_path.url)
    for name, data in on_path.files().items():
        web.put(name, data)
    web.hub.fault = lambda seen: fault
    assert_same_folder(sharder.pull(web.url, out=out), corpus.built)
    web.hub.refusal = lambda seen: (401, {})
    with pytest.raises(SharderError, match="returned status 401"):
        sharder.pull(web.url, out=out)


@pytest.mark.slow
def test_files_that_are_added_to_a_bucket_are_named_with_the_way_on(bucket, out):
    bucket.put("in/a/1.jsonl", b'{"text": "one"}')
    commands = [["build", f"{bucket.url}/in/", "--out", out], ["resume", out]]
    assert "now also has" not in cli_here(*commands[0]).stderr + cli_here(*commands[1]).stderr
    bucket.put("in/b/2.jsonl", b'{"text": "two"}')
    for command in commands:
        assert f"now also has {bucket.url}/in/b/2.jsonl. A folder keeps" in cli_here(*command).stderr
    assert np.array_equal(tokens_in(out), stream_of(["one"]))


@pytest.mark.slow
def test_a_finished_folder_does_not_wait_for_a_silent_bucket(bucket, out, monkeypatch):
    bucket.put("in/1.jsonl", b'{"text": "one"}')
    sharder.build(f"{bucket.url}/in/", out=out)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{silent.getsockname()[1]}")
        done = cli("build", f"{bucket.url}/in/", "--out", out)
        silent.settimeout(0)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):  # there was no second try
            silent.accept()
    assert "Nothing to do" in done.stdout and not done.stderr
