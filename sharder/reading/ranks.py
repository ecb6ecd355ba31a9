"""Which of a job's processes this is, and how they agree. torch is used only if the caller has imported it."""

import os
import sys
from dataclasses import dataclass, replace
from types import ModuleType

from sharder.errors import UsageError
from sharder.options import whole_number
from sharder.safe_text import get_logger

log = get_logger(__name__)

_shares_parents_store = False


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    is_provisional: bool = False  # torch.distributed has the last word, should it be initialised later


def find_ranks(rank: int | None, world_size: int | None) -> Ranks:
    """From the arguments, else from torch.distributed if it is initialised, else from RANK and WORLD_SIZE."""
    if world_size is not None:
        world_size = whole_number(world_size, "world_size", 1)
    if rank is None and world_size == 1:  # one rank of a larger job may ask for all the data, as for validation
        rank = 0
    if rank is None:
        return _ranks_of_job(world_size)
    return _checked(rank, world_size or _job_size() or 1)


def _ranks_of_job(world_size: int | None) -> Ranks:
    distributed = _distributed()
    rank = distributed.get_rank() if distributed else _variable("RANK", least=0)
    job_size = _job_size()
    if world_size and job_size and world_size != job_size:
        raise UsageError(
            f"world_size is {world_size} in a job of {job_size}, so the job's rank cannot be the loader's. "
            "Pass rank too: with tensor or pipeline parallelism, the data-parallel one."
        )
    is_provisional = distributed is None and world_size is None
    world_size = world_size or job_size or 1
    if rank is not None:
        return replace(_checked(rank, world_size), is_provisional=is_provisional)
    if world_size > 1:
        raise UsageError(
            f"The world size is {world_size} and the rank is not known, so every rank would get the same batches. "
            "Pass rank, or make the Loader once torch.distributed is initialised: in Lightning, in train_dataloader()."
        )
    if os.environ.get("SLURM_NTASKS", "1") != "1":
        log.warning(
            "Slurm runs %s tasks and no rank is known, so each gets the same batches. If they train one model, pass "
            "rank and world_size (SLURM_PROCID and SLURM_NTASKS), or initialise torch.distributed.",
            os.environ["SLURM_NTASKS"],
        )
    return Ranks(0, 1, is_provisional=True)


def _job_size() -> int | None:
    distributed = _distributed()
    return distributed.get_world_size() if distributed else _variable("WORLD_SIZE", least=1)


def _variable(name: str, least: int) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    return whole_number(int(text) if text.isdecimal() else text, name, least)


def _checked(rank: int, world_size: int) -> Ranks:
    rank = whole_number(rank, "rank", 0)
    if rank >= world_size:
        raise UsageError(f"rank must be from 0 to {world_size - 1} with this world_size; got {rank}.")
    return Ranks(rank, world_size)


def _distributed() -> ModuleType | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed
    return None


def is_distributed() -> bool:
    return _distributed() is not None


def num_dataloader_workers() -> int:
    """Of the DataLoader that this process is a worker of, or 0 if it is none."""
    data = sys.modules.get("torch.utils.data")
    if data and (info := data.get_worker_info()):
        return int(info.num_workers)
    return 0


def can_agree() -> bool:
    distributed = _distributed()
    if distributed is None or _shares_parents_store or num_dataloader_workers():
        return False
    return bool(distributed.get_world_size() > 1)


def agree(subject: str, proposal: str) -> str:
    """The first proposal that any rank of this job has made about that subject.

    This goes through the job's store, so unlike a broadcast it waits for no other rank, and cannot hang.
    """
    distributed = _distributed()
    assert distributed
    store = distributed.distributed_c10d._get_default_store()  # torch has no public name for it
    return str(store.compare_set(f"sharder {subject}", "", proposal).decode())


def _note_fork() -> None:
    global _shares_parents_store  # two processes on one connection would get each other's answers
    _shares_parents_store = is_distributed()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
