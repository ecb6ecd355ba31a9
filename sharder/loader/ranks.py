"""Find this process's rank in a distributed job, and let the ranks agree on a value.

This module uses torch and JAX only if the program has already imported them.
"""

import json
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

from sharder.errors import UsageError
from sharder.options import whole_number

# These are each launcher's environment variables for the number of a task, and for the total number of tasks.
# SLURM_NTASKS is not used, because it is also set in a batch script, which may run only one process.
_LAUNCHERS = {
    "mpirun": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "mpiexec": ("PMI_RANK", "PMI_SIZE"),
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
}

_shares_parents_store = False
# Each list has the folders in the order in which this process opened them.
_folders_by_first_shard: dict[str, list[Path]] = {}


@dataclass(frozen=True)
class Ranks:
    """Hold this process's rank and the number of ranks in the job."""

    rank: int
    world_size: int
    # If this is true, torch.distributed or JAX overrides these values when it is initialised later.
    is_provisional: bool = False
    # This names a launcher that has started several tasks, if nothing shows whether those tasks train together.
    launcher: str | None = None

    def confirmed(self) -> "Ranks":
        """Return the framework's ranks if these ranks are provisional and it has started. Otherwise return `self`."""
        return (_of_framework() or self) if self.is_provisional else self

    def refuse_if_unknown(self) -> None:
        if self.launcher is None:
            return
        rank, size = (f'int(os.environ["{name}"])' for name in _LAUNCHERS[self.launcher])
        raise UsageError(
            f"{self.launcher} has started several tasks, but the Loader has no rank, so all tasks would get the same "
            "batches. If they train one model, initialise torch.distributed or jax.distributed before the first "
            f"batch, or pass rank={rank}, world_size={size}. If they are separate runs, pass world_size=1. See "
            "docs/how-to/slurm.md."
        )


ONLY_RANK = Ranks(0, 1)


def find_ranks(rank: int | None, world_size: int | None) -> Ranks:
    """Return the rank and the world size.

    The arguments have the highest priority, then torch.distributed or JAX, and then the environment variables RANK and
    WORLD_SIZE.
    """
    if world_size is not None:
        world_size = whole_number(world_size, "world_size", 1)
    if rank is None and world_size == 1:  # One rank of a larger job may ask for all the data, for example to validate.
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
            f"world_size is {world_size}, but the job has a world size of {job_size}, so the loader cannot use the "
            "job's rank. Pass rank too. With tensor or pipeline parallelism, pass the data-parallel rank."
        )
    is_provisional = framework is None and world_size is None
    world_size = world_size or job_size or 1
    if rank is not None:
        return replace(_checked(rank, world_size), is_provisional=is_provisional)
    if world_size > 1:
        raise UsageError(
            f"The world size is {world_size}, but the rank is not known, so every rank would get the same batches. "
            "Pass rank, or create the Loader after torch.distributed is initialised. In Lightning, create it in "
            "train_dataloader()."
        )
    return Ranks(0, 1, is_provisional=True, launcher=_launcher_of_several())


def _launcher_of_several() -> str | None:
    """Return the name of the launcher that has started this process as one of several tasks, or None."""
    for launcher, (rank, size) in _LAUNCHERS.items():
        if _variable(rank, least=0) or (_variable(size, least=1) or 1) > 1:
            return launcher
    return None


def _of_framework() -> Ranks | None:
    """Return the ranks that torch.distributed or JAX reports, or None if neither runs a distributed job."""
    if distributed := _distributed():
        return Ranks(distributed.get_rank(), distributed.get_world_size())
    if (jax := _started_jax()) and jax.process_count() > 1:
        return Ranks(jax.process_index(), jax.process_count())
    return None


def _started_jax() -> ModuleType | None:
    """Return the jax module if JAX has already started, and otherwise None.

    sharder must not start JAX. That would reserve the GPU, and would make a later jax.distributed.initialize fail.
    """
    jax, bridge = sys.modules.get("jax"), sys.modules.get("jax._src.xla_bridge")
    if jax and bridge and not (bridge.backends_are_initialized() or bridge.distributed.global_state.client):
        return None
    return jax


def _job_size() -> int | None:
    framework = _of_framework()
    return framework.world_size if framework else _variable("WORLD_SIZE", least=1)


def _variable(name: str, least: int) -> int | None:
    """Return an environment variable as an integer of at least `least`, or None if it is empty or not set."""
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
    """Return the torch.distributed module if it is initialised, and otherwise None."""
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
    """Return whether this process can use `agree` to exchange values with other ranks."""
    distributed = _distributed()
    if distributed is None or _shares_parents_store or num_dataloader_workers():
        return False
    # The MPI backend has no key-value store.
    return bool(distributed.get_world_size() > 1 and distributed.get_backend() != "mpi")


def agree(subject: str, proposal: str) -> str:
    """Return the first proposal that any rank of this job has made about this subject.

    This uses the job's key-value store. Unlike a broadcast, it does not wait for other ranks, so it cannot hang.
    """
    distributed = _distributed()
    assert distributed
    try:
        store = distributed.distributed_c10d._get_default_store()  # torch has no public function for this.
        return str(store.compare_set(f"sharder {subject}", "", proposal).decode()) or proposal
    except RuntimeError:  # Some stores do not support compare_set.
        return proposal


def agree_on_folder_name(folder: Path, first_shard_digest: str) -> str:
    """Return a name for the folder that is the same on all ranks of this job.

    The name is normally the folder's path. But each machine may keep the folder at a different path. So this function
    uses another rank's path as the name if all of these are true:

    - The two folders have the same first shard.
    - Each rank opened its folder at the same point, for example as its second folder with that first shard.
    - The other rank's path does not exist on this machine.
    """
    opened = _folders_by_first_shard.setdefault(first_shard_digest, [])
    if folder not in opened:
        opened.append(folder)
    own_name = json.dumps(str(folder))  # JSON can encode any file name without loss.
    first_name = agree(f"folder {opened.index(folder)} with {first_shard_digest}", own_name)
    # Path.exists can raise an exception, but os.path.exists cannot.
    return own_name if os.path.exists(json.loads(first_name)) else first_name  # noqa: PTH110


def _note_fork() -> None:
    """Stop a forked child from using its parent's connection to the key-value store.

    Two processes on one connection would receive each other's answers.
    """
    global _shares_parents_store
    _shares_parents_store = _distributed() is not None


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
