"""Any history of a folder under --max-disk gives the batches and states that it gives with a full folder.

For a long run: SHARDER_HISTORIES=100 pytest tests/folder/test_budget_histories.py
"""

import gc
import json
import os
import re
import shutil
import signal
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import sharder
from sharder import Loader
from sharder.folder.lock import has_writer
from tests.helpers import Source, cli, posix_only, wait_for

SECONDS_FOR_A_STEP = 60
MOST_SHARDS = 20  # more than the source fills


class Histories(RuleBasedStateMachine):
    """Everything is done to both folders. A job is a list of ranks, and a rank is a loader on each folder."""

    def __init__(self, source):
        super().__init__()
        self.source = source
        self.work = Path(tempfile.mkdtemp())
        self.budgeted, self.full = self.work / "budgeted", self.work / "full"
        self.jobs = []
        self.saved = []
        self.is_damaged = False

    @initialize(group=st.sampled_from([None, 1, 2]), max_shards=st.integers(2, 6))
    def begin(self, group, max_shards):
        self.mode = {"shuffle_group": group} if group else {"shuffle": False}
        self.least_budget = self.source.smallest_budget + (100_000 if group == 2 else 0)
        self.max_disk, self.max_shards = self.least_budget, max_shards
        self.build()
        self.jobs = [self.open_job(world_size=1)]

    def build(self):
        signal.alarm(SECONDS_FOR_A_STEP)
        self.source.build(self.full, max_shards=self.max_shards)
        self.source.build(self.budgeted, max_shards=self.max_shards, max_disk=self.max_disk)

    def open_job(self, world_size):
        job = []
        for rank in range(world_size):
            open_rank = partial(Loader, batch_size=8, seq_len=700, rank=rank, world_size=world_size, **self.mode)
            job.append((self.allowing_for_damage(partial(open_rank, self.budgeted)), open_rank(self.full)))
        return job

    def allowing_for_damage(self, action):
        """An error must name the damage, and a repair must end it."""
        signal.alarm(SECONDS_FOR_A_STEP)
        try:
            return action()
        except sharder.SharderError as error:
            if not (self.is_damaged and re.search("altered|is missing", str(error))):
                raise
        cli("verify", self.budgeted, "--repair")
        self.is_damaged = False
        return action()

    @rule(job=st.integers(0, 1), steps=st.integers(1, 10))
    def train(self, job, steps):
        for _ in range(steps):
            for budgeted, full in self.jobs[job % len(self.jobs)]:
                assert np.array_equal(self.allowing_for_damage(budgeted.__next__), next(full))

    @rule(steps=st.integers(0, 8))
    def train_and_save(self, steps):
        self.train(0, steps)
        budgeted, full = self.jobs[0][0]
        state = self.allowing_for_damage(budgeted.state_dict)
        assert state == full.state_dict()
        self.saved.append(json.dumps(state))

    @precondition(lambda self: self.saved)
    @rule(age=st.integers(0, 3), world_size=st.integers(1, 3))
    def restore_on_other_ranks(self, age, world_size):
        state = json.loads(self.saved[-1 - age % len(self.saved)])
        self.jobs[0] = self.open_job(world_size)
        for budgeted, full in self.jobs[0]:
            self.allowing_for_damage(partial(budgeted.load_state_dict, state))
            full.load_state_dict(state)
        self.train(0, 3)

    @rule(world_size=st.integers(1, 2))
    def add_a_job(self, world_size):
        self.jobs[1:] = [self.open_job(world_size)]
        self.train(1, 1)

    @rule(more=st.sampled_from([1, 2, 3, MOST_SHARDS]))
    def extend(self, more):
        self.max_shards = min(MOST_SHARDS, self.max_shards + more)
        self.allowing_for_damage(self.build)

    @rule(spare=st.sampled_from([0, 50_000, 300_000]))
    def change_the_budget(self, spare):
        self.max_disk = self.least_budget + spare
        try:
            self.allowing_for_damage(self.build)
        except sharder.SharderError as error:
            assert "The loaders that are reading" in str(error)
            self.max_disk = self.least_budget + 300_000

    @rule(choice=st.integers(0, 5), is_deleted=st.booleans())
    def damage_a_shard(self, choice, is_deleted):
        if paths := sorted(self.budgeted.glob("*_train_*.npy")):
            path = paths[choice % len(paths)]
            with suppress(FileNotFoundError), path.open("r+b") as file:  # unless it has just been evicted
                if is_deleted:
                    path.unlink()
                else:
                    file.seek(200)
                    file.write(b"\xff" * 30_000 if path.stat().st_size > 30_200 else b"\xff\xff")
                self.is_damaged = True

    @rule()
    def kill_the_builder(self):
        with suppress(OSError, TypeError, psutil.Error):
            holder = psutil.Process(int(re.search(r"\d+", (self.budgeted / ".sharder/holder").read_text())[0]))
            if holder.cmdline()[-2:] == ["builder", str(self.budgeted)]:
                holder.kill()

    def teardown(self):
        signal.alarm(0)
        self.jobs.clear()
        gc.collect()
        self.kill_the_builder()
        wait_for(lambda: not has_writer(self.budgeted))
        shutil.rmtree(self.work, ignore_errors=True)


def time_out(number, frame):
    raise AssertionError(f"A step took more than {SECONDS_FOR_A_STEP} s")


@posix_only
@pytest.mark.parametrize("num_histories", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_a_budget_changes_no_batch_and_no_state(tmp_path, num_histories):
    source = Source(tmp_path)
    num_histories = int(os.environ.get("SHARDER_HISTORIES", num_histories))
    before = signal.signal(signal.SIGALRM, time_out)
    try:
        run_state_machine_as_test(
            lambda: Histories(source),
            settings=settings(max_examples=num_histories, stateful_step_count=12, phases=[Phase.generate]),
        )
    finally:
        signal.signal(signal.SIGALRM, before)
