"""The loader under real Lightning, which reads a batch ahead unless it knows how many there are."""

import pytest

import sharder
from sharder import Loader
from tests.helpers import counting_folder

pytestmark = pytest.mark.slow


@pytest.fixture
def fit(tmp_path):
    """Trains until a step, from the last checkpoint if there is one. Gives the first token of every batch so far."""
    torch, lightning = pytest.importorskip("torch"), pytest.importorskip("lightning")
    folder, checkpoint, starts = counting_folder(tmp_path / "counting", [400]), tmp_path / "last.ckpt", []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(400, 1)

        def training_step(self, batch, index):
            starts.append(int(batch[0][0, 0]))
            return self.embedding(batch[0]).sum()

        def validation_step(self, batch, index):
            starts.append(int(batch[0][0, 0]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(data_loader, last_step, num_workers=0, batch_size=None, validation=None, **options):
        dataset = Loader(folder, 1, 4, shuffle=False).as_dataset()
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=1, save_last=True)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_steps=last_step, callbacks=[saving], **quiet, **options)
        batches = data_loader(dataset, batch_size=batch_size, num_workers=num_workers)
        trainer.fit(Model(), batches, validation, ckpt_path=checkpoint if checkpoint.exists() else None)
        return starts

    return fit


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"limit_train_batches": 2}, {"limit_train_batches": 3}])
def test_every_batch_comes_once_across_epochs_and_a_resume(fit, options):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    fit(stateful, 3, **options)
    assert fit(stateful, 8, **options) == list(range(0, 32, 4))


def test_a_plain_data_loader_trains_and_is_refused_when_it_would_begin_again(fit):
    from torch.utils.data import DataLoader

    assert fit(DataLoader, 5, limit_train_batches=2) == list(range(0, 20, 4))
    for data_loader in (DataLoader, pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader):
        with pytest.raises(sharder.UsageError, match="the data would repeat.*StatefulDataLoader"):
            fit(data_loader, 8)


def test_a_data_loader_that_joins_batches_is_refused(fit):
    from torch.utils.data import DataLoader

    with pytest.raises(sharder.UsageError, match="batch_size=None"):
        fit(DataLoader, 2, batch_size=2)


def test_every_validation_on_a_held_out_folder_is_the_same(fit, tmp_path):
    from torch.utils.data import DataLoader

    held_out = Loader(counting_folder(tmp_path / "held_out", [40], first=1000), 1, 4, shuffle=False)
    options = {"val_check_interval": 2, "limit_val_batches": 2, "num_sanity_val_steps": 0}
    starts = fit(DataLoader, 4, validation=DataLoader(held_out.as_dataset(), None), **options)
    assert starts == [0, 4, 1000, 1004, 8, 12, 1000, 1004]


def test_a_loader_that_lightning_reads_directly_knows_of_the_batch_read_ahead(fit, tmp_path):
    loader = Loader(tmp_path / "counting", 1, 4, shuffle=False, device="cpu")
    next(loader)  # a look at the data, in a plain loop
    assert fit(lambda *_, **__: loader, 3) == [4, 8, 12]
    assert loader.state_dict()["position"] == 4


def test_the_state_is_exact_in_a_data_set_of_ones_own_after_a_first_batch_was_taken_by_hand(tmp_path):
    torch, lightning = pytest.importorskip("torch"), pytest.importorskip("lightning")
    folder, states = counting_folder(tmp_path, [400]), []
    loader = Loader(folder, 1, 4, shuffle=False)

    class Own(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield next(loader)

    class Model(lightning.LightningModule):
        def training_step(self, batch, index):
            states.append((int(batch[0][0, 0]), loader.state_dict()))

        def configure_optimizers(self):
            return None

    next(iter(Own()))
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, max_steps=3, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(Own(), batch_size=None))
    first_token, state = states[-1]
    resumed = Loader(folder, 1, 4, shuffle=False)
    resumed.load_state_dict(state)
    assert next(resumed)[0][0, 0] == first_token + 4
