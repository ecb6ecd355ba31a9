"""The loader on a GPU. These tests are skipped on a machine without one."""

import numpy as np
import pytest

from sharder import Loader, SharderError
from tests.helpers import documents_folder

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU with CUDA")


@pytest.fixture
def folder(tmp_path):
    documents_folder(tmp_path / "shards", np.random.default_rng(0).integers(2, 300, 3000).tolist(), 100_000)
    return tmp_path / "shards"


@pytest.mark.parametrize("pack", [False, True])
def test_batches_that_are_copied_while_the_gpu_is_busy_are_those_of_numpy(folder, pack):
    on_gpu, expected = Loader(folder, 8, 256, pack=pack, device="cuda"), Loader(folder, 8, 256, pack=pack)
    busy = torch.ones(8192, 8192, device="cuda")
    for _ in range(20):  # the copies queue up behind this work, so their buffers must not be used again too early
        busy = busy @ busy
    batches = [next(on_gpu) for _ in range(100)]
    for batch in batches:
        for tensor, array in zip(batch, next(expected), strict=True):
            assert tensor.is_cuda and tensor.is_contiguous() and np.array_equal(tensor.cpu(), array)
    assert on_gpu.state_dict() == expected.state_dict()


def test_a_step_never_makes_the_cpu_wait_for_the_gpu(folder):
    on_gpu, expected = Loader(folder, 8, 256, pack=True, device="cuda"), Loader(folder, 8, 256, pack=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        x, _ = next(on_gpu)
        positions, bounds = on_gpu.positions(x), on_gpu.cu_seqlens(x, size=100)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    ids, _ = next(expected)
    assert np.array_equal(positions.cpu(), expected.positions(ids))
    assert np.array_equal(bounds.cpu(), expected.cu_seqlens(ids, size=100)) and bounds.dtype == torch.int32
    assert np.array_equal(on_gpu.cu_seqlens(x).cpu(), expected.cu_seqlens(ids))


def test_one_pass_gives_the_batches_of_numpy(folder):
    on_gpu, expected = Loader(folder, 64, 256, device="cuda"), Loader(folder, 64, 256)
    for (x, y), (inputs, targets) in zip(on_gpu.once(), expected.once(), strict=True):
        assert x.is_cuda and np.array_equal(x.cpu(), inputs) and np.array_equal(y.cpu(), targets)


def test_a_data_loader_gives_the_batches_of_numpy_and_its_workers_refuse_the_gpu(folder):
    data_set, expected = Loader(folder, 8, 256, device="cuda").as_dataset(), Loader(folder, 8, 256)
    batches = iter(torch.utils.data.DataLoader(data_set, batch_size=None))
    for _ in range(10):
        assert np.array_equal(next(batches)[0].cpu(), next(expected)[0])
    with pytest.raises(SharderError, match="device"):
        next(iter(torch.utils.data.DataLoader(data_set, batch_size=None, num_workers=1)))
