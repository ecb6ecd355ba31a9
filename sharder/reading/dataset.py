"""A Loader inside torch's DataLoader. This module imports torch, so only `Loader.as_dataset` imports it."""

import copy
from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch.utils.data import IterableDataset, get_worker_info

from sharder.errors import UsageError
from sharder.reading.tensors import Batch
from sharder.safe_text import get_logger

log = get_logger(__name__)

_NO_PASS_YET = -1


class _Loader(Protocol):
    """What a pass needs of the Loader, whose module imports this one."""

    _position: int

    def _take_batch(self) -> Batch: ...
    def state_dict(self) -> dict[str, object]: ...
    def load_state_dict(self, state: Mapping[str, object]) -> None: ...


class LoaderDataset(IterableDataset):  # type: ignore[misc]
    """A loader's batches from where it stands, in order. Each pass reads from a copy, so the loader never moves.

    The first worker serves them all, and any others end at once. One process assembles batches hundreds of times
    faster than a GPU uses them, and this way there is one state, and one lease under --max-disk.
    """

    def __init__(self, loader: _Loader, warn_of_second_pass: bool, is_on_cpu: bool) -> None:
        self._loader = loader
        self._warn_of_second_pass = warn_of_second_pass
        self._is_on_cpu = is_on_cpu
        self._reader: _Loader | None = None  # the copy of the current pass
        self._last_start = torch.tensor(_NO_PASS_YET).share_memory_()  # workers are new for each pass

    def __iter__(self) -> Iterator[Batch]:
        if not _is_serving_process():
            return iter(())
        if get_worker_info() and not self._is_on_cpu:
            raise UsageError(
                "A DataLoader's workers cannot put batches on a GPU. Leave device out of the Loader, and move each "
                "batch in the training loop; or pass num_workers=0."
            )
        self._reader = copy.deepcopy(self._loader)
        return self._serve(self._reader)

    def _serve(self, reader: _Loader) -> Iterator[Batch]:
        if self._warn_of_second_pass and self._last_start.item() == reader._position:
            log.warning(
                "This pass over as_dataset() repeats the batches of the one before: each begins where the Loader "
                "stands. It has no end, so train in one pass, for a number of steps."
            )
        self._last_start.fill_(reader._position)
        while True:
            yield reader._take_batch()

    def state_dict(self) -> dict[str, object]:
        """For torchdata's StatefulDataLoader, which asks each worker."""
        if not _is_serving_process():
            return {}
        return (self._reader or self._loader).state_dict()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        if _is_serving_process():
            self._loader.load_state_dict(state)
            self._reader = None
            self._last_start.fill_(_NO_PASS_YET)


def _is_serving_process() -> bool:
    worker = get_worker_info()
    return worker is None or worker.id == 0
