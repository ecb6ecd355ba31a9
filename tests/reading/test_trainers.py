"""The loader under real accelerate and transformers, on documents whose tokens count upwards."""

import json
from itertools import islice, pairwise

import numpy as np
import pytest

import sharder
from sharder import Loader
from tests.helpers import ROOT, counting_folder, documents_folder, on_two_ranks, same_batches, tokens_in

torch = pytest.importorskip("torch")

JOBS = ROOT / "tests/reading/jobs"
LENGTHS = [3, 29, 5, 7, 22, 4, 6, 41, 2, 9, 1, 12, 35, 8, 9]  # 193 tokens: 24 rows of 8, with some pieces cut


@pytest.fixture
def folder(tmp_path):
    documents_folder(tmp_path / "documents", LENGTHS, shard_size=70)
    return tmp_path / "documents"


def targets_of(row):
    """What a model of transformers learns from it: each input, with the label after it."""
    pairs = zip(row["input_ids"][:-1].tolist(), row["labels"][1:].tolist(), strict=True)
    return [(token, target) for token, target in pairs if target != -100]


@pytest.mark.parametrize("pack", [False, True])
def test_hf_rows_are_the_loaders_and_have_only_true_targets(folder, pack):
    loader, true_pairs = Loader(folder, 24, 8, pack=pack), set(pairwise(tokens_in(folder).tolist()))
    x, y = loader.batch(0)
    rows = list(islice(loader.as_dataset(format="hf"), 24))
    assert np.array_equal([row["input_ids"] for row in rows], x)
    assert np.array_equal([row["position_ids"] for row in rows], loader.positions(x))
    learnt = [pair for row in rows for pair in targets_of(row)]
    assert set(learnt) <= true_pairs
    num_cuts = np.sum(x[:, 1:] != y[:, :-1])
    assert len(learnt) == 24 * 7 - num_cuts and bool(num_cuts) == pack


def test_hf_validation_is_one_pass(corpus):
    rows = list(Loader(corpus.built, 7, 1000, "val").as_dataset(format="hf"))
    assert len(rows) == 50
    inputs = np.concatenate([row["input_ids"] for row in rows])
    assert np.array_equal(inputs[:49_999], corpus.stream[:49_999])


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_attention_stays_within_documents(folder, attention):
    from tests.reading.jobs.trainer import tiny_model

    model = tiny_model(attn_implementation=attention)
    batch = torch.utils.data.default_collate(list(islice(Loader(folder, 8, 8, pack=True).as_dataset(format="hf"), 24)))
    logits, ids = model(**batch).logits.flatten(0, 1), batch["input_ids"].flatten()
    edges = [*(batch["position_ids"].flatten() == 0).nonzero().flatten().tolist(), len(ids)]
    assert len(edges) > 30
    for start, stop in pairwise(edges):
        assert torch.allclose(logits[start:stop], model(ids[None, start:stop]).logits[0], atol=1e-5)
    assert not torch.allclose(logits, model(batch["input_ids"]).logits.flatten(0, 1), atol=1e-3)


def test_the_state_of_a_prepared_loader_is_refused_with_the_lines_that_work(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    loader = Loader(counting_folder(tmp_path, [400]), 2, 4, device="cpu")
    batches = accelerate.Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(loader.as_dataset(), None))
    same_batches(iter(batches), Loader(tmp_path, 2, 4), 3)
    with pytest.raises(sharder.UsageError, match=r"register_for_checkpointing\(loader\)"):
        loader.state_dict()


def rows_by_rank(job, folder, work, *legs):
    """The rows that each rank has trained on, over runs that each resume the one before."""
    pytest.importorskip("accelerate")
    for arguments in legs:
        on_two_ranks(JOBS / job, folder, work, *arguments)
    return [list(map(json.loads, (work / f"rows{rank}").read_text().splitlines())) for rank in (0, 1)]


def assert_one_epoch(found, folder, **options):
    """Each rank has had its own batches, and the two together every row once."""
    for rank, batches in enumerate(found):
        expected = Loader(folder, 2, 8, rank=rank, world_size=2, **options)
        assert batches == [next(expected)[0].tolist() for _ in range(6)]
    assert sorted(np.ravel(found)) == sorted(tokens_in(folder)[:-1])


@pytest.mark.slow
@pytest.mark.parametrize("way", ["registered", "prepared", "rows-read-by-each-rank"])
def test_accelerate_trains_on_every_row_once_across_a_resume(folder, tmp_path, way):
    assert_one_epoch(rows_by_rank("accelerated.py", folder, tmp_path, [way, 0, 2], [way, 2, 6]), folder)


@pytest.mark.slow
def test_the_trainer_trains_on_every_row_once_across_a_resume(folder, tmp_path):
    assert_one_epoch(rows_by_rank("trainer.py", folder, tmp_path, [2], [6]), folder, pack=True)
