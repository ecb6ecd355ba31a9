"""Asking for the next batch's pages changes no batch."""

import itertools
import mmap
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharder import Loader
from sharder.loader import folder_reader
from sharder.loader.folder_reader import FolderReader
from tests.helpers import counting_folder, posix_only

pytestmark = posix_only


@pytest.fixture
def always_cold(monkeypatch):
    monkeypatch.setattr(folder_reader, "_num_major_faults", itertools.count().__next__)


STEPS = st.lists(st.sampled_from(["next"] * 5 + ["resize", "reset", "restore", "peek"]), min_size=8, max_size=30)


@given(steps=STEPS, options=st.sampled_from([{}, {"shuffle_group": 2}, {"pack": True}]), is_mixed=st.booleans())
def test_batches_are_the_same_from_a_cold_disk(corpus, tmp_path_factory, steps, options, is_mixed):
    def batches(num_major_faults):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(folder_reader, "_num_major_faults", num_major_faults)
            path = {corpus.built: 3, f"{corpus.built}/.": 1} if is_mixed else corpus.built
            loader = Loader(path, 7, 2000, rank=1, world_size=2, **options)
            state, found = loader.state_dict(), []
            for step in steps:
                if step == "resize":
                    loader.batch_size = loader.batch_size % 9 + 1
                elif step == "reset":
                    loader.reset()
                elif step == "restore":
                    state, _ = loader.state_dict(), loader.load_state_dict(state)
                else:
                    found.append(np.stack(next(loader) if step == "next" else loader.batch(3)).tobytes())
            return found

    assert batches(itertools.count().__next__) == batches(lambda: 0)


def test_just_the_next_batchs_pages_are_asked_for(tmp_path, monkeypatch, always_cold):
    asked = []

    class Map(mmap.mmap):
        def madvise(self, advice, *span):
            if advice == mmap.MADV_WILLNEED:
                asked.append(np.frombuffer(self[span[0] : sum(span)], np.uint32))
            super().madvise(advice, *span)

    monkeypatch.setattr(mmap, "mmap", Map)
    loader = Loader(counting_folder(tmp_path, [60_000]), 3, 3000)
    next(loader)
    pages = list(asked)
    x, y = next(loader)
    assert len(pages) == 3
    for page, inputs, targets in zip(pages, x, y, strict=True):
        assert page[-3001:].tolist() == [*inputs, targets[-1]] and len(page) < 3001 + os.sysconf("SC_PAGE_SIZE") // 4


def test_nothing_is_asked_for_long_after_the_last_read_from_disk(tmp_path, monkeypatch):
    faults, asked = itertools.chain([0], itertools.repeat(1)), []
    monkeypatch.setattr(folder_reader, "_num_major_faults", faults.__next__)
    monkeypatch.setattr(FolderReader, "_prefetch", lambda self, positions: asked.append(positions))
    loader = Loader(counting_folder(tmp_path, [60_000]), 1, 10)
    for _ in range(300):
        next(loader)
    assert len(asked) == folder_reader._PREFETCH_BATCHES
