"""One empty remote of each kind, and ways to look at it and to change it that do not go through sharder."""

import itertools
import uuid
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests import buckets
from tests.hub import Hub


class OnPath:
    def __init__(self, root):
        self.root, self.url = root, str(root)

    def files(self):
        found = {}
        for path in filter(Path.is_file, self.root.rglob("*")):
            with suppress(FileNotFoundError):  # a push that is under way has renamed it
                found[path.relative_to(self.root).as_posix()] = path.read_bytes()
        return found

    def put(self, name, data):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(data)

    def delete(self, name):
        (self.root / name).unlink()

    def cut_some_bodies(self):
        pytest.skip("a path has no bodies")


class OnHub:
    repo, url = "me/shards", "hf://datasets/me/shards/a folder"

    def __init__(self, hub):
        self.hub = hub

    def _paths(self):
        return self.hub.commits.get(self.hub.heads.get(self.repo), {})

    def files(self):
        return {
            name.removeprefix("a folder/"): path.read_bytes() for name, path in self._paths().items() if "/" in name
        }

    def put(self, name, data):
        self.hub.publish(self.repo, self._paths() | {f"a folder/{name}": self.hub.written.keep(data)})

    def delete(self, name):
        self.hub.publish(self.repo, {key: path for key, path in self._paths().items() if key != f"a folder/{name}"})

    def cut_some_bodies(self):
        faults = itertools.cycle([None, "cut", None, None, "reset", None, "cut-unannounced"])
        self.hub.fault = lambda seen: next(faults)


class InBucket:
    def __init__(self, port, relay):
        self.client, self.relay, self.prefix = buckets.client_of(port), relay, f"{uuid.uuid4().hex}/a b/"
        self.url = f"s3://tests/{self.prefix}".rstrip("/")

    def files(self):
        found = {}
        for entry in self.client.list_objects_v2(Bucket="tests", Prefix=self.prefix).get("Contents", []):
            with suppress(self.client.exceptions.NoSuchKey):  # a push that is under way has deleted it
                body = self.client.get_object(Bucket="tests", Key=entry["Key"])["Body"]
                found[entry["Key"].removeprefix(self.prefix)] = body.read()
        return found

    def put(self, name, data):
        self.client.put_object(Bucket="tests", Key=self.prefix + name, Body=data)

    def delete(self, name):
        self.client.delete_object(Bucket="tests", Key=self.prefix + name)

    def cut_some_bodies(self):
        self.relay.cut = itertools.cycle([30_000, 700, 400_000]).__next__


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    pytest.importorskip("obstore")
    if not buckets.WEED:
        pytest.skip("needs SeaweedFS: micromamba create -p .venv/seaweedfs -c conda-forge seaweedfs")
    with buckets.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def bucket(s3_port, monkeypatch):
    with closing(buckets.Relay(s3_port)) as relay:
        for name, value in buckets.variables_for(relay.port).items():
            monkeypatch.setenv(name, value)
        yield InBucket(s3_port, relay)


@pytest.fixture
def on_hub(monkeypatch):
    with Hub() as hub:
        hub.token = "hf_s3cr3t"
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)  # which has read the variable at import
        monkeypatch.setenv("HF_TOKEN", hub.token)
        yield OnHub(hub)


@pytest.fixture
def on_path(tmp_path):
    return OnPath(tmp_path / "a volume")


@pytest.fixture(params=["on_path", "on_hub", pytest.param("bucket", marks=pytest.mark.slow)])
def remote(request):
    return request.getfixturevalue(request.param)
