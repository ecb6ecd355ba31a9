"""A pool whose tasks run on a Ray cluster, and how to join or start that cluster.

A task gets its input and returns its result through Ray's object store, so the nodes need no shared disk.
"""

import logging
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from sharder import __version__
from sharder.concurrency import threads
from sharder.concurrency.pool import ATTEMPTS, Item, Pool, Task, TaskFailure, Value, result_or_failure
from sharder.errors import SharderError, missing_extra

_NEWEST_RAY = "ray~=2.61.0"  # the cap in pyproject.toml; see on_loopback
_LIBRARIES = ("gigatoken", "tiktoken", "tokenizers")
_ANSWER_SECONDS = 120
_STORE_BYTES_PER_TASK = 42_000_000  # for its input and its result

# What a node sees: the version of sharder and of each library, and whether it finds the source. These are plain types,
# because the node may not have sharder.
_NodeView = tuple[dict[str, str], bool]


class RayPool(Pool):
    """Runs tasks on a Ray cluster. Ray itself runs a task again if its process or its node is lost."""

    is_on_other_machines = True

    def __init__(self, address: str, num_workers: int | None, default_workers: int, local_file: str | None) -> None:
        """Join or start the cluster. A connection that the caller has made already is used, and left open.

        `num_workers` is the number of CPUs of a local cluster, and otherwise the most tasks in flight. `local_file` is
        a source file that every node must see, or None if the tasks download the source.
        """
        if address == "local":
            with on_loopback():
                self._is_ours = _connect(address, num_cpus=num_workers or default_workers, include_dashboard=False)
        else:
            self._is_ours = _connect(address)
        import ray

        try:
            _check_nodes(local_file)
        except BaseException:
            self.close()
            raise
        resources = ray.cluster_resources()
        self.num_workers = max(1, int(resources.get("CPU", 1)))
        asked = num_workers if num_workers and address != "local" else 3 * self.num_workers + 2
        # With at most half of the object store in use, Ray never spills to disk.
        fitting = int(resources.get("object_store_memory", 0)) // 2 // _STORE_BYTES_PER_TASK
        self._depth = max(1, min(asked, fitting))
        num_cpus = 1 if local_file else 0.5  # half of the time goes to downloading
        self._run = ray.remote(num_cpus=num_cpus, max_retries=ATTEMPTS)(_run_on_node)
        self._stored: dict[int, tuple[object, Any]] = {}  # each function and its reference, by the function's id

    @property
    def _most_in_flight(self) -> int:
        return self._depth

    def _submit(
        self, function: Callable[[Item], Value], task: Task[Item, Value], abandoned: threading.Event
    ) -> Future[Value]:
        import ray

        if id(function) not in self._stored:  # a Hub token in it travels through the object store, and into no log
            self._stored[id(function)] = function, ray.put(function)
        reference = self._run.remote([self._stored[id(function)][1]], task.item)
        future: Future[Value] = Future()
        reference.future().add_done_callback(lambda done: threads.settle(future, partial(_result_of, task, done)))
        return future

    def close(self) -> None:
        """Leave the tasks in flight to end by themselves. Cancelling one as it finishes can crash this process."""
        import ray

        if self._is_ours:
            ray.shutdown()


def _result_of(task: Task[Item, Value], done: Future[bytes]) -> Value:
    import ray

    try:
        result = pickle.loads(done.result())
    except ray.exceptions.RayError as error:
        raise SharderError(
            f"Ray failed on {task.name} ({type(error).__name__}). Check `ray status`, then run the same command again."
        ) from error
    if isinstance(result, TaskFailure):
        result.raise_for(task)
    return cast(Value, result)


def _run_on_node(function_reference: list[Any], item: object) -> bytes:
    """Run one task. Its result is pickled here, so that the caller's copy keeps no room in the object store."""
    result = result_or_failure(_get_once(function_reference[0]), item)
    if isinstance(result, TaskFailure) and result.is_crash:
        print(result.traceback, file=sys.stderr, flush=True)
        os._exit(1)  # so that Ray runs the task again in a fresh process
    return pickle.dumps(result, protocol=5)


@lru_cache(maxsize=1)
def _get_once(reference: Any) -> Callable[[object], object]:
    """Fetch the function once in each process, so that its tokenizer stays loaded and its connections stay open."""
    import ray

    return cast(Callable[[object], object], ray.get(reference))


def check_installed() -> None:
    if not find_spec("ray"):
        raise missing_extra("--ray", _NEWEST_RAY, "ray")


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray nodes that are started within this listen on loopback alone and contact no other host.

    Ray has no setting for that. Even with the dashboard and usage reporting off, its API server asks the clouds'
    metadata addresses where it runs. So this patches two private names, and pyproject.toml caps Ray at the last
    version in which they were seen to work.
    """
    from unittest import mock

    with mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"):
        from ray._private import node, ray_constants

        if not hasattr(node.Node, "start_api_server") or not hasattr(ray_constants, "ENABLE_RAY_CLUSTER"):
            raise SharderError(
                f"Sharder cannot keep this version of Ray to this machine. Run: pip install {_NEWEST_RAY}"
            )
        with (
            mock.patch.object(node.Node, "start_api_server"),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            yield


def _connect(address: str, **options: object) -> bool:
    """Returns whether a new connection was made."""
    import ray

    if ray.is_initialized():
        return False
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        with _outside_the_working_folder():
            ray.init(address, logging_level=logging.ERROR, **options)
    except BaseException as error:
        ray.shutdown()
        if isinstance(error, OSError | ValueError | RuntimeError):
            advice = "Check `ray status`, or use --ray local."
            raise SharderError(f"Cannot join Ray at {address}: {error} {advice}") from error
        raise
    finally:
        if threading.current_thread() is threading.main_thread():  # Ray takes SIGTERM for itself
            signal.signal(signal.SIGTERM, sigterm_handler)
    return True


def _outside_the_working_folder() -> AbstractContextManager[None]:
    """Ray has its workers import from the folder in which it was joined, where a user may have a `tiktoken.py`."""
    is_sharders_own = Path(__file__).resolve().parents[2] == Path.cwd()  # a clone, which they may need
    return nullcontext() if is_sharders_own else chdir(sys.prefix)


def _check_nodes(local_file: str | None) -> None:
    """Raise unless every node that can run tasks has the same versions as this machine, and sees a local source."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise SharderError("The Ray cluster has no node with CPUs. Start one, then run this again.")
    look, problems = _make_node_check(local_file), []
    our_versions = look()[0] | {"sharder": __version__}
    task = ray.remote(num_cpus=0, max_retries=0)(look)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    answers = [task.options(scheduling_strategy=place).remote() for place in places]
    for node, answer in zip(nodes, answers, strict=True):
        try:
            found = list(_problems(ray.get(answer, timeout=_ANSWER_SECONDS), our_versions, local_file))
        except ray.exceptions.RayError as error:
            found = [f"did not answer ({type(error).__name__}). Restart or remove it."]
        name = f"The Ray node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        problems += [f"{name} {problem}" for problem in found]
    if problems:
        raise SharderError("\n".join(problems))


def _problems(view: _NodeView, our_versions: dict[str, str], local_file: str | None) -> Iterator[str]:
    versions, sees_source = view
    for library, version in versions.items():
        if version != our_versions[library]:
            yield f"has {library} {version}, and this machine {our_versions[library]}. Install the same."
    if not sees_source:
        yield f"cannot see {local_file}. Mount it there under the same path."


def _make_node_check(local_file: str | None) -> Callable[[], _NodeView]:
    """Return a nested function, which Ray sends whole, so that it also runs where sharder is not installed."""
    libraries = _LIBRARIES

    def look() -> _NodeView:
        import contextlib
        import importlib.metadata
        import pathlib

        versions = dict.fromkeys(("sharder", *libraries), "missing")
        with contextlib.suppress(ImportError):
            versions["sharder"] = importlib.import_module("sharder").__version__
        for name in libraries:
            with contextlib.suppress(ImportError):
                versions[name] = importlib.metadata.version(name)
        return versions, local_file is None or pathlib.Path(local_file).exists()

    return look
