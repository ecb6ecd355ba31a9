"""Only a failure of the network, or a transient answer, is retried. Any other fails at once with its own message."""

import bz2
import gzip
import lzma
import sys
from contextlib import closing

import pyarrow as pa
import pytest

import sharder
from sharder import SharderError
from sharder.storage import hub_push, retry
from sharder.storage.addresses import open_storage, open_writable
from sharder.storage.files import DownloadOptions
from sharder.storage.interface import Entry, Publication, Upload
from tests.helpers import FINEWEB, SAMPLE, cli, patched, write_jsonl

LINES = b'{"text": "one"}\n{"text": "two"}\n'


@pytest.fixture
def no_retries(monkeypatch):
    def wait(self, seconds):
        assert seconds <= 0, "the request was retried"

    monkeypatch.setattr(retry.RetryPolicy, "wait", wait)


def open_bucket(scheme="s3"):
    """Open it as a long run has it, which would retry for the full time."""
    return open_storage(f"{scheme}://tests", DownloadOptions(waits_for_network=True))


@pytest.mark.parametrize("name", ["in", "in/a.jsonl"], ids=["listed", "named"])
def test_an_object_that_gcs_unpacks_on_the_way_is_named(bucket_server, no_retries, name):
    def respond(request):
        if "list-type" in request.path:
            request.send_listing({"in/a.jsonl": len(gzip.compress(LINES))})
        else:
            request.answer(200 if request.path.endswith("jsonl") else 404, LINES, is_chunked=True)

    bucket_server.respond = respond
    with pytest.raises(SharderError, match="Cannot read gs://tests/in/a.jsonl: .*Content-Encoding: gzip"):
        sharder.build(f"gs://tests/{name}")


def test_an_object_that_is_stored_with_gzip_encoding_is_named(bucket_server, no_retries):
    bucket_server.respond = lambda request: request.send_file(gzip.compress(LINES), {"Content-Encoding": "gzip"})
    with pytest.raises(SharderError, match=r"s3://tests/a.jsonl is compressed with gzip.*Add \.gz to its name"):
        sharder.build("s3://tests/a.jsonl")


@pytest.mark.parametrize(
    ("name", "compress", "said"),
    [
        ("a.txt", gzip.compress, r"with gzip.*Add \.gz"),
        ("a.csv", bz2.compress, r"with bz2.*Add \.bz2"),
        ("a.jsonl", lzma.compress, r"with xz.*Add \.xz"),
        ("a.jsonl", lambda data: pa.compress(data, "zstd", asbytes=True), r"with zstd.*Add \.zst"),
        ("a.jsonl.gz", lambda data: gzip.compress(gzip.compress(data)), "twice"),
    ],
)
def test_compressed_bytes_are_never_read_as_text(tmp_path, name, compress, said):
    (tmp_path / name).write_bytes(compress(LINES))
    with pytest.raises(SharderError, match=f"{name} is compressed {said}"):
        sharder.build(tmp_path / name, encoding="latin-1", on_error="skip")


def test_an_https_server_that_gives_no_size_is_refused(https_server, no_retries):
    https_server.respond = lambda request: request.answer(200, LINES, is_chunked=True)
    with pytest.raises(SharderError, match="Cannot read .*a.jsonl: the server does not give its size"):
        sharder.build(f"{https_server.url}/a.jsonl")


def test_a_loop_of_redirects_is_not_waited_out(https_server, no_retries):
    https_server.respond = lambda request: request.answer(302, headers={"Location": request.path})
    with pytest.raises(SharderError, match="redirects too many times"):
        sharder.build(f"{https_server.url}/a.jsonl")


def test_a_file_server_that_refuses_new_signatures_is_not_waited_out(hub, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_CONTACT_SECONDS", 0.3)
    with closing(open_storage(f"hf://datasets/{FINEWEB}", DownloadOptions())) as storage:
        file = storage.open(storage.listing()[0])
        assert file.read(0, 4) == b"PAR1"
        hub.refusal = lambda seen: (403, {}) if seen.kind == "cdn" else None
        with pytest.raises(SharderError, match=r"Cannot reach .*\(status 403\)"):
            file.read(0, 4)
    assert len(hub.requests("resolve")) > 1


def test_a_lapsed_login_fails_at_once(bucket_server, no_retries, tmp_path, monkeypatch):
    pytest.importorskip("boto3")
    (program := tmp_path / "keys.py").write_text(
        "import json, os, sys\n"
        "if os.path.exists(__file__ + '.given'): sys.exit('s3cr3t has expired')\n"
        "open(__file__ + '.given', 'w')\n"
        "print(json.dumps(dict(Version=1, AccessKeyId='a', SecretAccessKey='b', Expiration='2020-01-01T00:00:00Z')))"
    )
    (tmp_path / "config").write_text(f'[default]\ncredential_process = "{sys.executable}" -S "{program}"\n')
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(SharderError, match="Cannot renew the credentials of the AWS profile default.*Log in") as caught:
        open_bucket().listing()
    assert "s3cr3t" not in str(caught.value) and not bucket_server.seen


@pytest.mark.parametrize(
    ("scheme", "variable", "value", "said"),
    [
        ("az", "AZURE_STORAGE_ACCOUNT_KEY", "not base64!", "Cannot use az://tests .*STORAGE_ACCOUNT_KEY"),
        ("s3", "AWS_ENDPOINT_URL_S3", "", "AWS_ENDPOINT_URL_S3 is empty"),
        ("s3", "AWS_REGION", "us-east-1\r", "AWS_REGION contains an invalid character"),
        ("s3", "AWS_ENDPOINT_URL", "127.0.0.1:1", "AWS_ENDPOINT_URL must start with"),
        ("s3", "AWS_ENDPOINT_URL", "http://127.0.0.1:1\r", "AWS_ENDPOINT_URL must start with"),
        ("s3", "AWS_ACCESS_KEY_ID", "key\r", "AWS_ACCESS_KEY_ID contains an invalid character"),
    ],
)
def test_an_unreadable_key_fails_at_once(bucket_server, no_retries, monkeypatch, scheme, variable, value, said):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SharderError, match=said):
        open_bucket(scheme).listing()


@pytest.mark.parametrize(
    ("respond", "said"),
    [
        (lambda request: request.send_listing({"a//b": 1}), 'name of an object.*"a//b"'),
        (lambda request: request.answer(200, b"<html><p>Hello</html>"), "invalid list response"),
        (lambda request: request.refuse(403, "AccessDenied"), r"refused the credentials \(status 403 AccessDenied\)"),
        (lambda request: request.refuse(400, "ExpiredToken"), "refused the credentials"),
        (lambda request: request.refuse(404, "NoSuchBucket"), "There is no bucket s3://tests"),
        (lambda request: request.refuse(507, "InsufficientStorage"), "settings and quota"),
        (lambda request: request.answer(301), "AWS_REGION"),
    ],
)
def test_a_bucket_that_refuses_a_listing_is_not_waited_out(bucket_server, no_retries, respond, said):
    bucket_server.respond = respond
    with pytest.raises(SharderError, match=said) as caught:
        open_bucket().listing()
    assert bucket_server.url not in str(caught.value)


def test_an_expired_login_is_named_although_the_answer_to_a_head_request_has_no_body(bucket_server, no_retries):
    bucket_server.respond = lambda request: request.refuse(400, "ExpiredToken")
    with pytest.raises(SharderError, match=r"refused the credentials \(status 400 ExpiredToken\)"):
        open_bucket().find("a.jsonl")


def test_a_timeout_on_a_head_request_is_not_a_refusal(bucket_server):
    def respond(request):
        request.refuse(400, "RequestTimeout") if request.command == "HEAD" else request.send_file(LINES)

    bucket_server.respond = respond
    assert open_bucket().find("a.jsonl").size == len(LINES)


def test_the_marker_of_an_empty_folder_is_no_file_whatever_its_ending(bucket_server):
    def respond(request):
        if "list-type" in request.path:
            request.send_listing({"a.jsonl": 5, "empty.parquet": 0, "old.parquet/": 0})
        else:
            request.answer(200 if request.path.endswith("empty.parquet") else 404)

    bucket_server.respond = respond
    assert [entry.path for entry in open_bucket().listing()] == ["a.jsonl", "empty.parquet"]


def test_an_unreadable_token_file_is_named(hub, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("hf_s3cr3t", "utf-16")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    with pytest.raises(SharderError, match="Cannot read the file that contains the Hub token"):
        sharder.fineweb()


def test_a_bucket_with_an_untrusted_certificate_is_not_waited_out(https_server, no_retries, monkeypatch):
    pytest.importorskip("obstore")
    monkeypatch.setenv("AWS_ENDPOINT_URL", https_server.url)
    with pytest.raises(SharderError, match="certificate of s3://tests is not trusted"):
        open_bucket().listing()


def hang_up(request):
    request.close_connection = True


@pytest.mark.parametrize(
    "fault",
    [hang_up, lambda request: request.refuse(503, "SlowDown"), lambda request: request.refuse(429, "TooMany")],
    ids=["closed", "503", "429"],
)
def test_a_read_from_a_bucket_outlasts_the_retries_of_its_client(bucket_server, fault):
    bucket_server.respond = lambda request: fault(request) if len(bucket_server.seen) < 5 else request.send_file(LINES)
    assert open_bucket().open(Entry("a", len(LINES), "etag:one")).read(3, 20) == LINES[3:20]


def test_an_upload_is_repeated_after_request_timeout(bucket_server, tmp_path):
    (path := tmp_path / "a.bin").write_bytes(LINES)
    faults, stored = ["RequestTimeout"], {}

    def respond(request):
        name = request.path.rpartition("/")[2]
        if request.command == "PUT" and faults:
            request.refuse(400, faults.pop())
        elif request.command == "PUT":
            stored[name] = request.body
            request.answer(200)
        else:
            request.answer(200 if name in stored else 404, stored.get(name, b""), {"x-amz-meta-sha256": "0" * 64})

    bucket_server.respond = respond
    with closing(open_writable("s3://tests/p")) as storage:
        storage.publish(Publication([Upload("a.bin", path, "0" * 64)], b"{}", None, ""), lambda _: None)
    assert not faults and stored == {"a.bin": LINES, "manifest.json": b"{}"}


def push_by_xet(on_hub, corpus, tmp_path, status):
    """Push in a process of its own, because the Hub's client reads its variables once. sharder gives up after 2 s."""
    pytest.importorskip("hf_xet")
    env = {"HF_HUB_DISABLE_XET": "0", "HF_XET_TELEMETRY_ENABLED": "0", "HF_HOME": str(tmp_path / "home")}
    env |= {"HF_XET_DATA_DEFAULT_CAS_ENDPOINT": on_hub.hub.cdn_url, "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "0"}
    command = patched("from sharder.storage import retry; retry.RETRY_SECONDS = 2")
    return cli("push", corpus.built, on_hub.url, command=command, env=env, status=status).stderr


@pytest.mark.parametrize(
    ("refused", "said"),
    [("xet-write-token", '(status 403). The Hub says: "Storage is full"'), ("/xorbs/", "(status 403).")],
)
def test_a_refused_xet_upload_fails_at_once(on_hub, corpus, tmp_path, refused, said):
    on_hub.hub.refusal = lambda seen: (403, {"X-Error-Message": "Storage is full"}) if refused in seen.path else None
    stderr = push_by_xet(on_hub, corpus, tmp_path, status=1)
    assert f"The Hub refused the push to me/shards {said}" in stderr and "s3cr3t" not in stderr


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["500", "reset"])
def test_a_xet_upload_that_meets_an_outage_is_retried(on_hub, corpus, tmp_path, fault):
    on_hub.hub.fault = lambda seen: fault if "/xorbs/" in seen.path else None
    assert "Gave up on" in push_by_xet(on_hub, corpus, tmp_path, status=1)


def test_a_conflict_that_remains_is_reported_with_the_hubs_reason(on_hub, corpus, monkeypatch):
    monkeypatch.setattr(hub_push, "_CONFLICT_WAITS", (0, 0))
    on_hub.hub.refusal = lambda seen: (409, {"X-Error-Message": "It is locked."}) if "/commit/" in seen.path else None
    with pytest.raises(SharderError, match=r'\(status 409\). The Hub says: "It is locked."'):
        sharder.push(corpus.built, on_hub.url)


def test_a_push_waits_for_a_commit_that_is_in_progress(on_hub, corpus, monkeypatch):
    monkeypatch.setattr(hub_push, "_CONFLICT_WAITS", (0, 0))
    refusals = [(409, {}), (409, {})]
    on_hub.hub.refusal = lambda seen: refusals.pop() if refusals and "/commit/" in seen.path else None
    sharder.push(corpus.built, on_hub.url)
    assert not refusals and "manifest.json" in on_hub.files()


def test_only_errors_about_a_benchmark_file_itself_get_the_note_on_flags(hub, tmp_path):
    (tmp_path / "wide.jsonl").write_bytes(LINES.decode().encode("utf-16-le"))
    (tmp_path / "items.xyz").write_bytes(LINES)
    for name in ("wide.jsonl", "items.xyz"):
        with pytest.raises(SharderError, match="only for the source"):
            sharder.build(SAMPLE, decontaminate=str(tmp_path / name))
    hub.publish("example/items", {"a.jsonl": write_jsonl(tmp_path / "a.jsonl", ["a"])})
    hub.refusal = lambda seen: (403, {"X-Error-Message": "See --exclude."}) if seen.kind == "resolve" else None
    for name in ("hf://datasets/example/items/a.jsonl", str(tmp_path / "absent.jsonl")):
        with pytest.raises(SharderError) as caught:
            sharder.build(SAMPLE, decontaminate=name)
        assert "only for the source" not in str(caught.value)
