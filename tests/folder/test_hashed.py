"""No shard or index is served before it has matched its hash, and none is hashed twice."""

import json
import os
import pickle
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

import sharder
from sharder import Loader, Shards, Windows
from sharder.folder import files, hashed
from sharder.folder.state import FolderState
from tests.helpers import (
    cli_here,
    count_calls,
    counting_folder,
    finish,
    manifest_of,
    posix_only,
    same_batches,
    save_manifest,
    start,
    wait_for,
)

SHARD, OTHER = "fineweb_train_000002.npy", "fineweb_train_000003.npy"
OPENERS = [Shards, lambda path, **options: Windows(path, 8, **options), lambda path, **how: Loader(path, 4, 8, **how)]
EVERY_ROW = ["--step", 0, "--tokens-per-step", 400_000, "--seq-len", 1000]


@pytest.fixture
def copy(corpus, out):
    return shutil.copytree(corpus.built, out)


@pytest.fixture
def hashings(monkeypatch):
    return count_calls(monkeypatch, hashed, "check")


def as_in_a_new_process():
    """Leave only the record on disk."""
    hashed._remembered.clear()


def zero_the_tail(folder):
    np.load(folder / SHARD, mmap_mode="r+")[25_000:] = 0


def zero_the_tail_and_set_the_time_back(folder):
    before = (folder / SHARD).stat()
    zero_the_tail(folder)
    os.utime(folder / SHARD, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_names(folder):
    for old, new in ((SHARD, "aside"), (OTHER, SHARD), ("aside", OTHER)):
        (folder / old).rename(folder / new)


@pytest.mark.parametrize(
    "damage", [zero_the_tail, swap_names, pytest.param(zero_the_tail_and_set_the_time_back, marks=posix_only)]
)
def test_a_shard_of_the_right_size_is_not_served_even_if_it_once_matched(copy, damage):
    cli_here("verify", copy)
    damage(copy)
    for opener in OPENERS:
        with pytest.raises(sharder.DamagedError, match=f"{SHARD} is altered.*sharder verify .* --repair"):
            opener(copy)
    for command, *flags in (["stats"], ["grep", "a"], ["show", "--token", 60_000], ["show", *EVERY_ROW]):
        assert "is altered: its SHA-256" in cli_here(command, copy, *flags, status=1).stderr


def test_another_index_is_not_used(copy):
    np.load(copy / "index/000002.npy", mmap_mode="r+")["offset"][5] += 1
    next(Loader(copy, 4, 8))  # which reads no index
    for read in (lambda: Loader(copy, 4, 8, pack=True), lambda: list(map(Shards(copy).document, range(300)))):
        with pytest.raises(sharder.DamagedError, match="index.000002.npy is altered"):
            read()
    for command, *flags in (["stats"], ["grep", "a"], ["show", "--token", 60_000]):
        assert "000002.npy is altered" in cli_here(command, copy, *flags, status=1).stderr


@posix_only
@pytest.mark.parametrize("number", range(4))
def test_a_shard_that_is_written_during_training_is_not_served_again(tmp_path, number):
    loader = Loader(counting_folder(tmp_path, [40] * 4), 39, 4)
    next(loader)
    np.load(tmp_path / f"counting_train_00000{number}.npy", mmap_mode="r+")[:] = 0
    with pytest.raises(sharder.DamagedError, match=f"00000{number}.npy is altered"):
        next(loader)


def test_a_copy_is_hashed_once(copy, corpus, hashings):
    same_batches(Loader(copy, 4, 8, pack=True), Loader(corpus.built, 4, 8, pack=True), 2)
    num_files = 2 * len(manifest_of(copy)["shards"])
    assert len(hashings) == num_files - 2  # validation was not opened
    for opener in OPENERS:
        pickle.loads(pickle.dumps(opener(copy)))
    cli_here("stats", copy)
    as_in_a_new_process()
    cli_here("stats", copy)
    assert len(hashings) == num_files


def test_what_was_built_verified_repaired_or_adopted_here_is_not_read_again(copy, corpus, tmp_path, hashings):
    zero_the_tail(copy)
    cli_here("verify", copy, "--repair")
    adopted = shutil.copytree(copy, tmp_path / "adopted", ignore=shutil.ignore_patterns("manifest.json", "index"))
    cli_here("adopt", adopted)
    hashings.clear()
    as_in_a_new_process()
    for folder in (corpus.built, copy, adopted):
        cli_here("stats", folder)
    assert not hashings


def test_verify_false_takes_the_files_as_they_are(copy, hashings):
    zero_the_tail(copy)
    for opener in OPENERS:
        pickle.loads(pickle.dumps(opener(copy, verify=False)))
    assert not Shards(copy, verify=False)[75_000:100_000].any() and not hashings
    with pytest.raises(sharder.DamagedError):
        Shards(copy)


def test_damage_that_only_verify_can_see_is_remembered(copy, monkeypatch):
    stamp = files.stamp
    monkeypatch.setattr(files, "stamp", lambda file: (found := stamp(file)) and found._replace(mtime_ns=0, ctime_ns=0))
    Shards(copy)
    zero_the_tail(copy)  # as a failing disk would, with no new time
    cli_here("verify", copy, status=1)
    as_in_a_new_process()
    with pytest.raises(sharder.DamagedError):
        Shards(copy)


def test_a_failure_that_another_process_has_recorded_overrules_an_earlier_match(tmp_path, hashings):
    Shards(counting_folder(tmp_path, [40]))
    remembered, listed = dict(hashed._remembered), hashed.listed_shard(FolderState.load(tmp_path).manifest.shards[0], 0)
    hashed.note(tmp_path, listed, files.stamp(tmp_path / listed.name), matches=False)
    hashed._remembered.update(remembered)
    Shards(tmp_path)
    assert len(hashings) == 2


@pytest.mark.parametrize("is_cache_writable", [True, False])
def test_a_folder_that_cannot_be_written_is_hashed_once_too(tmp_path, monkeypatch, hashings, is_cache_writable):
    folder = counting_folder(tmp_path / "folder", [40] * 3)
    (folder / ".sharder").touch()  # which stops root too
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache" if is_cache_writable else folder / ".sharder"))
    assert Shards(folder)[:].tolist() == Shards(folder)[:].tolist() == list(range(120))
    assert len(hashings) == 3
    assert len(list(tmp_path.glob("cache/sharder/*/hashed"))) == is_cache_writable


@posix_only
def test_a_link_in_place_of_the_record_is_not_written_through(tmp_path, monkeypatch):
    folder = counting_folder(tmp_path / "folder", [40])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "notes").write_text("mine")
    (folder / ".sharder").mkdir()
    (folder / ".sharder/hashed").symlink_to(tmp_path / "notes")
    Shards(folder)
    assert (tmp_path / "notes").read_text() == "mine"


SLOW_RANK = """
import json, sys, time
from pathlib import Path
from sharder import Loader
from sharder.folder import hashed
folder, rank, seconds = Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
names, check = [], hashed.check
def check_slowly(folder, listed):
    names.append(listed.name)
    (folder / f"begun{rank}").touch()
    while not (folder / f"begun{1 - rank}").exists():
        time.sleep(0.01)
    time.sleep(seconds)
    return check(folder, listed)
hashed.check, hashed.NUM_THREADS = check_slowly, 1
Loader(folder, 1, 4, rank=rank, world_size=2)
print(json.dumps(names))
"""


def start_slow_rank(folder, rank, seconds):
    return start(folder, rank, seconds, command=[sys.executable, "-c", SLOW_RANK])


def test_ranks_share_the_work_and_say_how_far_it_is(tmp_path):
    folder = counting_folder(tmp_path, [40] * 12)
    ranks = [finish(each) for each in [start_slow_rank(folder, rank, 0.5) for rank in (0, 1)]]
    first, second = (json.loads(rank.stdout) for rank in ranks)
    assert first and second and sorted(first + second) == [shard["file"] for shard in manifest_of(folder)["shards"]]
    assert all("Checking the hashes in" in rank.stderr for rank in ranks)


def test_a_rank_that_hangs_holds_no_other_up(tmp_path, monkeypatch):
    folder = counting_folder(tmp_path, [40] * 3)
    monkeypatch.setattr(hashed, "_CLAIMS_LAPSE_SECONDS", 0.1)
    hanging = start_slow_rank(folder, 0, 0)
    try:
        wait_for((folder / "begun0").exists)
        assert Shards(folder)[:].tolist() == list(range(120))
    finally:
        hanging.kill()
        hanging.communicate()


def test_a_folder_that_has_failed_a_spot_check_is_neither_served_nor_exported(copy, tmp_path):
    save_manifest(copy, replace(FolderState.load(copy).manifest, distrust="a check failed."))
    for opener in OPENERS:
        with pytest.raises(sharder.DamagedError, match="may contain wrong token ids.*a check failed"):
            opener(copy, verify=False)
    for command, *flags in (
        ["stats"],
        ["show", "--random", 1],
        ["export", "--format", "llmc", "--out", tmp_path / "e"],
    ):
        assert "wrong token ids" in cli_here(command, copy, *flags, status=1).stderr
