"""Pushing over a slow or faulty uplink. The timeouts are shortened, and the link is faster in proportion."""

import os
import re
from contextlib import closing

import pytest

import sharder
from sharder.building import pushing
from sharder.folder import files
from sharder.storage import bucket as storage_bucket
from sharder.storage.addresses import open_writable
from sharder.storage.interface import FileByFileStorage, Publication, Upload
from tests import buckets
from tests.building.remotes.checks import one_large_shard
from tests.helpers import assert_same_folder, cli, cli_here, on_a_terminal, patched, posix_only, wait_for

PART_BYTES = 5 << 20
SHARD_BYTES = 32_000_000


@pytest.fixture
def hurried(bucket, monkeypatch):
    """A request may take 2 s, and one that holds a part 6 s. At 4 MB/s, a part takes 1.3 s, and the shard 8 s."""
    bucket.put("warm", b"x")  # a new server makes its first small write wait
    monkeypatch.setattr(storage_bucket, "_ANSWER_SECONDS", 2)
    monkeypatch.setattr(storage_bucket, "_SLOWEST_BYTES_PER_SECOND", 1_000_000)
    monkeypatch.setattr(storage_bucket, "_BATCH_SECONDS", 0.5)
    monkeypatch.setattr(pushing, "_LINE_SECONDS", 0.2)
    bucket.relay.uplink_bytes_per_second = 4_000_000
    return bucket


def megabytes_shown(text):
    return [float(number) for number in re.findall(r"Pushing to .*: ([\d.]+) MB of", text)]


@pytest.mark.slow
def test_a_shard_is_sent_once_with_progress(hurried, tmp_path):
    folder = one_large_shard(tmp_path / "large", SHARD_BYTES)
    shown = megabytes_shown(cli_here("push", folder, hurried.url).stderr)
    assert shown == sorted(shown) and {6.08, 11.3, 16.6, 21.8, 27.1} <= set(shown)  # the tokenizer, and parts
    assert hurried.relay.bytes_up < SHARD_BYTES + 1_000_000  # with the tokenizer
    assert_same_folder(sharder.pull(hurried.url), folder)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_connection_that_fails_costs_only_its_part(hurried, tmp_path, fault):
    folder = one_large_shard(tmp_path / "large", 3 * PART_BYTES)
    faults = [fault] * (4 if fault == "cut" else 1)
    hurried.relay.upload_fault = lambda bytes_up: bytes_up > 2.5 * PART_BYTES and faults and faults.pop()
    sharder.push(folder, hurried.url)
    assert not faults and hurried.relay.bytes_up < 4 * PART_BYTES
    assert_same_folder(sharder.pull(hurried.url), folder)


@pytest.mark.slow
def test_a_large_manifest_arrives(hurried):
    manifest = os.urandom(12_000_000)
    with closing(open_writable(hurried.url)) as remote:
        remote.publish(Publication([], manifest, None, ""), lambda _: None)
    assert hurried.files()["manifest.json"] == manifest and hurried.relay.bytes_up < 1.01 * len(manifest)


@pytest.mark.slow
def test_a_fast_link_gets_many_parts_at_once_and_no_byte_is_counted_twice(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(storage_bucket, "_BATCH_SECONDS", 1000)
    monkeypatch.setattr(storage_bucket, "_MOST_BATCH_BYTES", 2 * PART_BYTES)
    (path := tmp_path / "a.bin").write_bytes(bytes(3 * PART_BYTES + 7))
    refusals, steps = [(400, "RequestTimeout")], []  # after which the file is sent again
    bucket.relay.refusal = lambda head: "partNumber=2" in head and refusals and refusals.pop()
    with closing(open_writable(bucket.url)) as remote:
        remote.publish(Publication([Upload("a.bin", path, "0" * 64)], b"{}", None, ""), steps.append)
    assert not refusals and steps == [PART_BYTES, 2 * PART_BYTES, 7]


@pytest.mark.slow
@posix_only
def test_the_bar_moves_within_a_shard(hurried, tmp_path):
    hurried.relay.uplink_bytes_per_second = 2_000_000
    shown = on_a_terminal("push", one_large_shard(tmp_path / "large", 2 * PART_BYTES), hurried.url)
    assert re.search(r"pushing: +58%", shown) and "Pushing to" not in shown


@pytest.mark.parametrize("limit", [["--max-shards", 2], ["--max-disk", "1.35MB"]], ids=["at its end", "for room"])
def test_a_build_shows_progress_while_it_waits(on_path, corpus, out, monkeypatch, limit):
    """The upload goes on only once a line has been shown."""
    lines, line, publish = [], pushing.PushProgress._line, FileByFileStorage.publish
    monkeypatch.setattr(pushing, "_LINE_SECONDS", 0.02)
    monkeypatch.setattr(pushing.PushProgress, "_line", lambda *given: lines.append(1) or line(*given))
    monkeypatch.setattr(FileByFileStorage, "publish", lambda *given: (wait_for(lambda: lines), publish(*given)))
    sizes = ["--shard-size", corpus.shard_size, "--val-tokens", corpus.shard_size]
    said = cli_here("build", corpus.repo, "--out", out, *sizes, *limit, "--push", on_path.url).stderr
    assert re.search(rf"Pushing to {re.escape(on_path.url)}: 0 bytes of \d+ kB\.", said)


def test_an_lfs_upload_to_the_hub_reports_progress_within_a_file(on_hub, tmp_path):
    (path := tmp_path / "a.bin").write_bytes(data := os.urandom(1_000_000))
    steps = []
    with closing(open_writable(on_hub.url)) as remote:
        remote.prepare(is_public=False)
        remote.publish(Publication([Upload("a.bin", path, files.sha256(path))], b"{}", None, ""), steps.append)
    assert on_hub.files()["a.bin"] == data and sum(steps) == len(data) and max(steps) < len(data) / 4


@pytest.mark.slow
def test_a_xet_upload_to_the_hub_reports_progress_and_has_a_longer_timeout(on_hub, tmp_path):
    reporting = pytest.importorskip("huggingface_hub.utils._xet_progress_reporting")
    if not hasattr(reporting, "XetUploadProgressReporter"):
        pytest.skip("this version of huggingface_hub reports Xet uploads in another way")
    hub, folder = on_hub.hub, one_large_shard(tmp_path / "large", SHARD_BYTES)
    for path in folder.rglob("*.*"):
        if path.is_file():
            hub.written.keep(path.read_bytes())  # the stand-in cannot put Xet's blocks together
    watching = """
import hf_xet, sharder.building.pushing
sharder.building.pushing._LINE_SECONDS = 0.2
session = hf_xet.XetSession
hf_xet.XetSession = lambda config: print(dict(config.items())["client.read_timeout"]) or session(config=config)
"""
    with closing(buckets.Relay(int(hub.cdn_url.rpartition(":")[2]), uplink_bytes_per_second=8e6)) as relay:
        hub.xet_url = f"http://127.0.0.1:{relay.port}"
        env = {"HF_HUB_DISABLE_XET": "0", "HF_XET_TELEMETRY_ENABLED": "0", "HF_HOME": str(tmp_path / "home")}
        env["HF_XET_DATA_DEFAULT_CAS_ENDPOINT"] = hub.xet_url
        done = cli("push", folder, on_hub.url, command=patched(watching), env=env)
    assert relay.bytes_up > SHARD_BYTES / 2 and done.stdout.startswith("0:20:00")
    assert any(0 < megabytes < 30 for megabytes in megabytes_shown(done.stderr)) and "|" not in done.stderr
