"""Which of a job's processes this is, and how they agree. torch and JAX are used only if the caller has them."""

import json
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

from sharder.errors import UsageError
from sharder.options import whole_number

# Each launcher's variables for a task's number and for how many there are. SLURM_NTASKS will not do: a batch script
# has it too, in which only one process may run.
_LAUNCHERS = {
    "mpirun": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "mpiexec": ("PMI_RANK", "PMI_SIZE"),
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
}

_shares_parents_store = False
_folders_by_first_shard: dict[str, list[Path]] = {}  # in the order in which this process has opened them


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    is_provisional: bool = False  # torch.distributed or JAX has the last word, should it be initialised later
    launcher: str | None = None  # that has started several tasks, with nothing to say whether they train together

    def confirmed(self) -> "Ranks":
        return (_of_framework() or self) if self.is_provisional else self

    def refuse_if_unknown(self) -> None:
        if self.launcher is None:
            return
        rank, size = (f'int(os.environ["{name}"])' for name in _LAUNCHERS[self.launcher])
        raise UsageError(
            f"{self.launcher} has started several tasks and the Loader has no rank, so all would get equal batches. "
            "If they train one model, initialise torch.distributed or jax.distributed before the first batch, or pass "
            f"rank={rank}, world_size={size}. If they are separate runs, pass world_size=1."
        )


ONLY_RANK = Ranks(0, 1)


def find_ranks(rank: int | None, world_size: int | None) -> Ranks:
    """Take the ranks from the arguments, else from torch.distributed or JAX, else from RANK and WORLD_SIZE."""
    if world_size is not None:
        world_size = whole_number(world_size, "world_size", 1)
    if rank is None and world_size == 1:  # one rank of a larger job may ask for all the data, as for validation
        rank = 0
    if rank is None:
        return _ranks_of_job(world_size)
    return _checked(rank, world_size or _job_size() or 1)


def _ranks_of_job(world_size: int | None) -> Ranks:
    framework = _of_framework()
    rank = framework.rank if framework else _variable("RANK", least=0)
    job_size = _job_size()
    if world_size and job_size and world_size != job_size:
        raise UsageError(
            f"world_size is {world_size} in a job of {job_size}, so the job's rank cannot be the loader's. "
            "Pass rank too: with tensor or pipeline parallelism, the data-parallel one."
        )
    is_provisional = framework is None and world_size is None
    world_size = world_size or job_size or 1
    if rank is not None:
        return replace(_checked(rank, world_size), is_provisional=is_provisional)
    if world_size > 1:
        raise UsageError(
            f"The world size is {world_size} and the rank is not known, so every rank would get the same batches. "
            "Pass rank, or make the Loader once torch.distributed is initialised: in Lightning, in train_dataloader()."
        )
    return Ranks(0, 1, is_provisional=True, launcher=_launcher_of_several())


def _launcher_of_several() -> str | None:
    for launcher, (rank, size) in _LAUNCHERS.items():
        if _variable(rank, least=0) or (_variable(size, least=1) or 1) > 1:
            return launcher
    return None


def _of_framework() -> Ranks | None:
    if distributed := _distributed():
        return Ranks(distributed.get_rank(), distributed.get_world_size())
    if (jax := _started_jax()) and jax.process_count() > 1:
        return Ranks(jax.process_index(), jax.process_count())
    return None


def _started_jax() -> ModuleType | None:
    """Return JAX only if it has started. Starting it would take the GPU, and rule out jax.distributed.initialize."""
    jax, bridge = sys.modules.get("jax"), sys.modules.get("jax._src.xla_bridge")
    if jax and bridge and not (bridge.backends_are_initialized() or bridge.distributed.global_state.client):
        return None
    return jax


def _job_size() -> int | None:
    framework = _of_framework()
    return framework.world_size if framework else _variable("WORLD_SIZE", least=1)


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


def num_dataloader_workers() -> int:
    """Return how many workers this process's DataLoader has, or 0 if this process is not a worker."""
    data = sys.modules.get("torch.utils.data")
    if data and (info := data.get_worker_info()):
        return int(info.num_workers)
    return 0


def can_agree() -> bool:
    distributed = _distributed()
    if distributed is None or _shares_parents_store or num_dataloader_workers():
        return False
    return bool(distributed.get_world_size() > 1 and distributed.get_backend() != "mpi")  # which has no store


def agree(subject: str, proposal: str) -> str:
    """Return the first proposal that any rank of this job has made about this subject.

    This goes through the job's store, so unlike a broadcast it waits for no other rank, and cannot hang.
    """
    distributed = _distributed()
    assert distributed
    try:
        store = distributed.distributed_c10d._get_default_store()  # torch has no public name for it
        return str(store.compare_set(f"sharder {subject}", "", proposal).decode()) or proposal
    except RuntimeError:  # a store need not have this operation
        return proposal


def agree_on_folder_name(folder: Path, first_shard_digest: str) -> str:
    """Return the name by which all ranks of this job know a folder.

    That name is normally the folder's path. But each machine may keep the folder at another path. So if another rank
    has opened a path that does not exist here, at the same turn and with the same first shard, it is the same folder.
    """
    opened = _folders_by_first_shard.setdefault(first_shard_digest, [])
    if folder not in opened:
        opened.append(folder)
    own_name = json.dumps(str(folder))  # which any file name survives
    first_name = agree(f"folder {opened.index(folder)} with {first_shard_digest}", own_name)
    return own_name if os.path.exists(json.loads(first_name)) else first_name  # noqa: PTH110 (Path's can raise)


def _note_fork() -> None:
    global _shares_parents_store  # two processes on one connection would get each other's answers
    _shares_parents_store = _distributed() is not None


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
