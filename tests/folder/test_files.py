"""What sharder needs of a file system."""

import errno
import gc
import io
import sys
import time
from pathlib import Path

import pytest

import sharder
from sharder.concurrency import threads
from sharder.folder import files
from sharder.format import layout
from tests.helpers import posix_only


class AppendOnly(io.FileIO):
    def write(self, data):
        if self.tell() != Path(self.name).stat().st_size:
            raise OSError(errno.EINVAL, "Invalid argument")
        return super().write(data)


def test_a_mount_that_only_appends_is_refused_before_any_download(hub, out, monkeypatch):
    usual = Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, mode="r", *rest, **options: (
            AppendOnly(path, "w") if mode == "wb" else usual(path, mode, *rest, **options)
        ),
    )
    with pytest.raises(sharder.SharderError, match="only appends.*local disk"):
        sharder.fineweb(out=out)
    assert not hub.seen and not out.exists()


@posix_only
@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_is_asked_to_empty_the_drives_cache(tmp_path, monkeypatch, is_supported):
    import fcntl

    calls = []

    def control(file, command):
        calls.append(command)
        if not is_supported:
            raise OSError(errno.ENOTSUP, "Not supported")

    with (tmp_path / "a").open("wb") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", control)
        patch.setattr("os.fsync", lambda _: calls.append("fsync"))
        files.sync(file)
    assert calls == ([51] if is_supported else [51, "fsync"])


def test_threads_can_read_npy_headers_at_once():
    """Python 3.11's parser fails if a collection, by running Python code, lets another thread into it."""

    def let_others_run(phase, info):
        time.sleep(1e-5)

    def read_many(depth):
        if depth:
            return read_many(depth - 1)
        return {layout.read_npy_header(io.BytesIO(layout.npy_header("uint16", 7))) for _ in range(200)}

    before = gc.get_threshold()
    gc.callbacks.append(let_others_run)
    try:
        for threshold in range(5, 45, 5):
            gc.set_threshold(threshold, 10**6, 10**6)
            started = [threads.start(read_many, 3 * number) for number in range(4)]
            assert all(threads.result(each) == {("uint16", 7)} for each in started)
    finally:
        gc.callbacks.remove(let_others_run)
        gc.set_threshold(*before)


def test_the_check_of_a_file_system_leaves_no_file(tmp_path):
    files.check_can_rewrite(tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
