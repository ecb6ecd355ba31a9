"""The pool and its processes: what they survive, what they report, and what they import."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import sharder
from sharder import threads
from sharder.workers import pool, resources, shared_memory
from sharder.workers.pool import Pool, Task
from sharder.workers.shared_memory import SharedMemory
from tests.helpers import (
    ROOT,
    SAMPLE,
    SAMPLE_TEXTS,
    cli,
    gpt2,
    importing_from,
    plant_modules,
    posix_only,
    stream_of,
    tokens_in,
)


@pytest.fixture(autouse=True)
def _workers_can_import_this_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # they are not given the working folder


@dataclass
class Misbehave:
    """Fails on item 2, as often as there are files in a folder."""

    how: str
    chances: Path

    def __call__(self, shared, item):
        if item == 2 and (chance := next(self.chances.iterdir(), None)):
            chance.unlink()
            self.fail()
        return np.full(500_000, item)

    def fail(self):
        if self.how == "panic":
            gpt2().encode_ordinary(" " * 2_000_000 + "x")
        if self.how == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        if self.how == "memory":
            raise MemoryError
        if self.how == "raise":
            raise KeyError("a bug")
        os._exit(3)


def misbehaving(how, times, folder):
    for number in range(times):
        (folder / str(number)).touch()
    with closing(Pool(2)) as workers:
        tasks = (Task(f"item {item}", item) for item in range(9))
        return [result[-1] for result in workers.map(Misbehave(how, folder), tasks)]


@pytest.mark.parametrize(
    ("how", "times"), [("die", 2), ("panic", 1), ("memory", 1), pytest.param("freeze", 1, marks=posix_only)]
)
def test_a_lost_workers_task_is_done_again(tmp_path, monkeypatch, how, times):
    monkeypatch.setattr(pool, "STUCK_SECONDS", 6 if how == "freeze" else 600)
    assert misbehaving(how, times, tmp_path) == list(range(9))
    assert not list(tmp_path.iterdir())


def test_workers_that_die_at_start_up_end_the_build(tmp_path, out):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'sharder.workers.worker' in sys.orig_argv: os._exit(3)"
    )
    done = cli("build", SAMPLE, "--out", out, env=importing_from(tmp_path), status=1)
    assert "A worker failed 3 times" in done.stderr and "status 3" in done.stderr


def test_the_third_loss_names_the_task(tmp_path):
    with pytest.raises(sharder.SharderError, match="3 times on item 2 .*status 3"):
        misbehaving("die", 3, tmp_path)


def test_an_exception_is_not_retried_and_keeps_its_traceback(tmp_path, caplog):
    with pytest.raises(sharder.SharderError, match="on item 2: KeyError: 'a bug'") as caught:
        misbehaving("raise", 2, tmp_path)
    assert len(list(tmp_path.iterdir())) == 1 and not caplog.text
    assert "memory" not in str(caught.value)
    assert 'raise KeyError("a bug")' in "".join(traceback.format_exception(caught.value))


def test_debug_shows_the_line_that_failed_in_a_worker(tmp_path, out):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/tiktoken.py").write_text("def Encoding(*_, **__):\n    return 1 / 0\n")
    command, env = ["build", SAMPLE, "--out", out, "--quiet"], importing_from(tmp_path / "broken")
    (message,) = cli(*command, env=env, status=1).stderr.splitlines()
    assert "sample.jsonl, line 1 to 16: ZeroDivisionError" in message and "--debug" in message
    assert "return 1 / 0" in cli(*command, "--debug", env=env, status=1).stderr


def describe(shared, item):
    return len(shared), item


def test_tasks_get_their_shared_bytes_and_come_back_in_order():
    shared = [b"a" * 100_000, b"", b"bb"]
    with closing(Pool(2)) as workers:
        tasks = [Task("", item, shared[item // 7 % 3], weight=1 + item % 20) for item in range(50)]
        assert list(workers.map(describe, tasks)) == [(len(task.shared), task.item) for task in tasks]


def numbered(shared, item):
    return np.full(3_000_000 if item == 7 else 100_000, item, np.uint32)


def test_results_stay_whole_while_they_are_held_and_after_the_workers_end():
    """Through shared memory, whose slots run out here, and are used again once a result is dropped."""
    with closing(Pool(1)) as workers:
        results = workers.map(numbered, (Task("", item) for item in range(200)))
        held = {item: result[5:] for item, result in enumerate(results) if item % 7 == 0}
    assert len(held) == 29 and all((part == item).all() for item, part in held.items())


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
def test_a_slot_of_shared_memory_is_lent_again_only_when_nothing_refers_to_it():
    descriptor = shared_memory.create()
    parent, child = SharedMemory(os.dup(descriptor), is_parent=True), SharedMemory(descriptor, is_parent=False)
    first = child.lend(memoryview(b"abc"))
    part = np.frombuffer(parent.borrow(first), np.uint8)[1:]
    assert child.lend(memoryview(b"xyz")).slot != first.slot and part.tobytes() == b"bc"
    del part
    assert child.lend(memoryview(b"xyz")).slot == first.slot


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
def test_both_sides_can_lend_at_the_same_time():
    """Their descriptors share one file offset, as those of a parent and its child do."""
    descriptor = shared_memory.create()
    parent, child = SharedMemory(os.dup(descriptor), is_parent=True), SharedMemory(descriptor, is_parent=False)

    def count_wrong_loans(lender, borrower, first_byte):
        messages = (bytes([first_byte + number % 100]) * 1000 for number in range(20_000))
        return sum(borrower.borrow(lender.lend(memoryview(data))) != data for data in messages)

    sides = [threads.start(count_wrong_loans, parent, child, 0), threads.start(count_wrong_loans, child, parent, 100)]
    assert [side.result() for side in sides] == [0, 0]


def test_a_failure_in_one_of_the_pools_threads_reaches_the_caller(monkeypatch):
    with closing(Pool(1)) as workers, pytest.raises(TypeError, match="cannot pickle"):
        list(workers.map(describe, [Task("", threading.Lock())]))
    monkeypatch.setattr(sys, "executable", "no-such-python")
    with closing(Pool(1)) as workers, pytest.raises(sharder.SharderError, match="Cannot start a worker"):
        list(workers.map(describe, [Task("", 1)]))


def test_handing_over_stops_both_sides_when_either_fails():
    def fail_at_three(items):
        for item in items:
            if item == 3:
                raise OSError("full")
            yield item

    assert threads.hand_over(range(100), sum, depth=2).result() == 4950
    endless = iter(range(10**12))
    with pytest.raises(OSError, match="full"):
        threads.hand_over(endless, lambda items: sum(fail_at_three(items)), depth=2)
    assert next(endless) < 10
    finished = []
    with pytest.raises(OSError, match="full"):
        threads.hand_over(fail_at_three(range(9)), lambda items: finished.append(sum(items)), depth=2)
    assert not finished


def test_the_users_modules_in_the_working_folder_are_not_run(tmp_path, out):
    plant_modules(tmp_path, ["tokenize", "token", "random", "json", "tiktoken", "numpy"])
    cli("build", SAMPLE, "--out", out, cwd=tmp_path)
    assert np.array_equal(tokens_in(out), stream_of(SAMPLE_TEXTS))


def test_a_script_runs_once_and_the_modules_beside_it_reach_no_worker_or_builder(tmp_path, out):
    (tmp_path / "code").mkdir()
    plant_modules(tmp_path / "code", ["tiktoken", "gigatoken", "typer"])
    plant_modules(tmp_path, ["tokenize", "random"])
    (tmp_path / "code/train.py").write_text(
        "import sharder\nprint('began')\n"
        f"sharder.build({str(SAMPLE)!r}, out='out', shard_size=100, val_tokens=0, max_disk='1GB', workers=2)\n"
        "print(sharder.Loader('out', 1, 10, shuffle=False).batch(50)[0][0].tolist())"
    )
    done = subprocess.run([sys.executable, "code/train.py"], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, f"began\n{stream_of(SAMPLE_TEXTS)[500:510].tolist()}\n")


def test_workers_find_a_zipped_sharder_and_what_only_the_scripts_folder_has(tmp_path):
    archive = shutil.make_archive(tmp_path / "bundle", "zip", ROOT, "sharder")
    (tmp_path / "library.py").write_text("import sharder\ndef where(*_):\n    return sharder.__file__\n")
    (tmp_path / "job.py").write_text(
        f"import sys; sys.path.insert(0, {archive!r})\n"
        "import library; from sharder.workers.pool import Pool, Task\n"
        "print(*Pool(1).map(library.where, [Task('', 0)]))"
    )
    assert cli(command=[sys.executable, "job.py"]).stdout.strip() == str(Path(archive, "sharder/__init__.py"))


def test_workers_fit_the_containers_limits(tmp_path):
    unlimited = resources.num_cpus(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000")
    assert resources.num_cpus(tmp_path) == unlimited
    (tmp_path / "memory.max").write_text("1300000000")
    assert resources.default_workers(tmp_path) == 1
    (tmp_path / "cpu.max").write_text("50000 100000")
    assert resources.num_cpus(tmp_path) == 1


@pytest.mark.parametrize(("gigabytes", "expected"), [(256, 48), (20, 33), (0.5, 1)])
def test_a_large_machine_gets_a_worker_for_each_core_that_has_memory(tmp_path, monkeypatch, gigabytes, expected):
    monkeypatch.setattr(resources, "num_cpus", lambda _: 48)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=int(gigabytes * 1e9)))
    assert resources.default_workers(tmp_path) == expected
