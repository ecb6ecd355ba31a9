"""`Loader.as_dataset` in torch's DataLoader, and a state in torch.distributed.checkpoint."""

import logging
import multiprocessing
from itertools import islice

import pytest

from sharder import Loader
from tests.helpers import counting_folder, posix_only, same_batches

torch = pytest.importorskip("torch")


@pytest.fixture
def folder(tmp_path):
    return counting_folder(tmp_path / "counting", [40, 40, 40, 21])


def data_loader(dataset, **options):
    return torch.utils.data.DataLoader(dataset, batch_size=None, **options)


@pytest.mark.parametrize(("num_workers", "method"), [(0, None), (1, "fork"), (2, "fork"), (2, "spawn")])
def test_any_workers_serve_the_loaders_own_batches_in_order(folder, num_workers, method):
    if method and method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"there is no {method} here")
    loader = Loader(folder, 3, 4, rank=1, world_size=2)
    next(loader)
    batches = data_loader(loader.as_dataset(), num_workers=num_workers, multiprocessing_context=method)
    same_batches(iter(batches), loader, 15)


def test_a_second_pass_says_that_it_repeats(folder, caplog):
    batches = data_loader(Loader(folder, 3, 4).as_dataset())
    next(iter(batches))
    assert not caplog.text
    next(iter(batches))
    assert "repeats the batches of the one before" in caplog.text


def test_the_datasets_state_is_that_of_its_pass(folder):
    dataset, expected = Loader(folder, 3, 4).as_dataset(), Loader(folder, 3, 4)
    same_batches(iter(dataset), expected, 4)
    resumed = Loader(folder, 3, 4).as_dataset()
    resumed.load_state_dict(dataset.state_dict())
    same_batches(iter(resumed), expected, 4)


class ObviousWrapper(torch.utils.data.IterableDataset):
    def __init__(self, loader, log_path):
        self.loader = loader
        self.log_path = log_path

    def __iter__(self):
        logging.getLogger("sharder").addHandler(logging.FileHandler(self.log_path))
        return iter(self.loader)


@posix_only
@pytest.mark.parametrize(("num_workers", "num_warnings"), [(1, 0), (2, 2)])
def test_a_loader_in_one_of_several_workers_names_as_dataset(folder, tmp_path, num_workers, num_warnings):
    wrapper = ObviousWrapper(Loader(folder, 1, 4), tmp_path / "log")
    list(islice(data_loader(wrapper, num_workers=num_workers, multiprocessing_context="fork"), 6))
    assert (tmp_path / "log").read_text().count("loader.as_dataset()") == num_warnings


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_keeps_the_growths_and_the_changes_of_weight(tmp_path):
    from torch.distributed import checkpoint

    state = None
    for num_shards in (3, 5):
        folder = counting_folder(tmp_path / "growing", [40] * num_shards)
        mix = {folder: 1, counting_folder(tmp_path / "later", [40], first=500): 0}
        loader = Loader(mix, 5, 4, shuffle_group=2)
        if state:
            loader.load_state_dict(state)
        list(islice(loader, 1 if state else 5))
        state = loader.state_dict()
    assert state["data"][0]["growths"]
    loader.set_weights(dict.fromkeys(mix, 1))
    checkpoint.save({"loader": loader}, checkpoint_id=tmp_path / "checkpoint")
    resumed = Loader(mix, 5, 4, shuffle_group=2)
    checkpoint.load({"loader": resumed}, checkpoint_id=tmp_path / "checkpoint")
    same_batches(resumed, loader, 20)


def test_set_weights_says_that_it_does_not_reach_a_pass(tmp_path, caplog):
    mix = {counting_folder(tmp_path / name, [50]): 1 for name in "ab"}
    loader = Loader(mix, 2, 4)
    loader.as_dataset()
    loader.set_weights(mix | {tmp_path / "a": 2})
    assert "does not reach" in caplog.text
