"""Shards and Windows."""

import pickle
import shutil
import sys

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sharder
from tests.helpers import EOT, cli, counting_folder, posix_only, stream_of


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    return sharder.Shards(counting_folder(tmp_path_factory.mktemp("counting"), [7, 7, 7, 7, 3]))


@given(st.slices(40))
def test_slices_cross_shards_as_an_arrays_would(counting, part):
    assert counting[part].tolist() == list(range(31))[part]


def test_an_index_out_of_range_states_the_range(counting):
    assert (counting[30], counting[-1], counting[np.int64(7)]) == (30, 30, 7)
    with pytest.raises(IndexError, match="no token 31: .* has tokens 0 to 30") as caught:
        counting[31]
    assert isinstance(caught.value, sharder.SharderError)


def test_documents_come_by_number(corpus):
    val, train = sharder.Shards(corpus.built, "val"), sharder.Shards(corpus.built)
    assert val.num_documents + train.num_documents == 1200
    assert val.num_tokens + train.num_tokens == len(corpus.stream)
    for number, text in enumerate(corpus.texts[val.num_documents :]):
        assert np.array_equal(train.document(number), stream_of([text]))
    assert val.document(0)[0] == EOT
    with pytest.raises(IndexError, match=f"documents 0 to {val.num_documents - 1}"):
        val.document(1200)


def test_windows_overlap_by_one_token(tmp_path):
    windows = sharder.Windows(counting_folder(tmp_path, [7, 7, 3]), seq_len=4)
    assert [(x.tolist(), y.tolist()) for x, y in windows][-1] == ([12, 13, 14, 15], [13, 14, 15, 16])
    assert len(windows) == 4 and windows[0][0].dtype == np.int64
    with pytest.raises(sharder.SharderError, match="has 17 tokens, but one row needs 18"):
        sharder.Windows(tmp_path, seq_len=17)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "is too short: expected 100,128 bytes, found 5,000"),
        (lambda path: path.write_bytes(b""), "is too short: expected 100,128 bytes, found 0"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"<u2", b">u2", 1)), "is altered"),
        (lambda path: path.unlink(), "is missing"),
    ],
)
def test_a_damaged_shard_fails_at_opening(corpus, out, damage, named):
    shutil.copytree(corpus.built, out)
    damage(out / "fineweb_train_000003.npy")
    for opener in (sharder.Shards, lambda path: sharder.Windows(path, 8), lambda path: sharder.Loader(path, 1, 8)):
        with pytest.raises(sharder.DamagedError, match=f"fineweb_train_000003.npy {named}.*sharder verify .* --repair"):
            opener(out)


@posix_only
@pytest.mark.slow
def test_open_files_stay_bounded(tmp_path):
    shards = sharder.Shards(counting_folder(tmp_path, [5] * 2500))
    before = psutil.Process().num_fds()
    assert shards[:].tolist() == list(range(12_500))
    assert psutil.Process().num_fds() - before <= 1024


def test_a_pickle_is_small_and_keeps_its_length(tmp_path):
    windows = sharder.Windows(counting_folder(tmp_path, [50] * 40), 10)
    windows[3]
    data = pickle.dumps(windows)
    counting_folder(tmp_path, [50] * 60)
    assert len(data) < 500 and len(pickle.loads(data)) == len(windows) == 199


@pytest.mark.slow
def test_windows_work_in_a_dataloader_with_spawned_workers(corpus):
    torch = pytest.importorskip("torch")
    windows = sharder.Windows(corpus.built, 1000, "val")
    batches = torch.utils.data.DataLoader(windows, batch_size=7, num_workers=2, multiprocessing_context="spawn")
    assert torch.cat([y for _, y in batches]).flatten().tolist() == corpus.stream[1:49_001].tolist()


def test_windows_for_transformers_leave_the_shift_to_the_model(corpus):
    windows = pickle.loads(pickle.dumps(sharder.Windows(corpus.built, 100, "val", format="hf")))
    row = corpus.stream[300:400].tolist()
    assert {name: ids.tolist() for name, ids in windows[3].items()} == {"input_ids": row, "labels": row}


def test_reading_imports_numpy_alone(corpus):
    code = (
        "import sys, traceback, numpy; before = set(sys.modules); import sharder\n"
        "next(sharder.Loader(sys.argv[1], 2, 8, shuffle_group=2, pack=True)); sharder.Shards(sys.argv[1]).document(0)\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {'numpy'})"
    )
    assert cli(corpus.built, command=[sys.executable, "-c", code]).stdout.split() == ["sharder"]
