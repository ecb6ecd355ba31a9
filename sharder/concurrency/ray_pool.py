"""Join or start a Ray cluster, and run the tasks of a pool on it.

A task receives its input and returns its result through Ray's object store, so the nodes need no shared disk.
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

_NEWEST_RAY = "ray~=2.61.0"  # This must match the upper bound in pyproject.toml. `on_loopback` says why.
_LIBRARIES = ("gigatoken", "tiktoken", "tokenizers")
_ANSWER_SECONDS = 120
_STORE_BYTES_PER_TASK = 42_000_000  # This covers a task's input and its result.

# A node reports its versions of sharder and of each library, and whether it finds the source. These are built-in types,
# because the node may not have sharder installed.
_NodeView = tuple[dict[str, str], bool]


class RayPool(Pool):
    """Run tasks on a Ray cluster. Ray itself retries a task if its process or its node is lost."""

    is_on_other_machines = True

    def __init__(self, address: str, num_workers: int | None, default_workers: int, local_file: str | None) -> None:
        """Join or start the cluster. If the caller is already connected to Ray, use that connection and leave it open.

        For a local cluster, `num_workers` is the number of CPUs. For any other cluster, it is the maximum number of
        tasks in flight. `local_file` is a source file that every node must be able to see. It is None if the tasks
        download the source.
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
        # Use at most half of the object store, so that Ray never spills objects to disk.
        fitting = int(resources.get("object_store_memory", 0)) // 2 // _STORE_BYTES_PER_TASK
        self._depth = max(1, min(asked, fitting))
        num_cpus = 1 if local_file else 0.5  # A task that downloads its input uses the CPU only half of the time.
        self._run = ray.remote(num_cpus=num_cpus, max_retries=ATTEMPTS)(_run_on_node)
        # This maps the id of each function to the function and its reference in the object store.
        self._stored: dict[int, tuple[object, Any]] = {}

    @property
    def _most_in_flight(self) -> int:
        return self._depth

    def _submit(
        self, function: Callable[[Item], Value], task: Task[Item, Value], abandoned: threading.Event
    ) -> Future[Value]:
        import ray

        # The function may contain a Hub token. In the object store, the token does not appear in any log.
        if id(function) not in self._stored:
            self._stored[id(function)] = function, ray.put(function)
        reference = self._run.remote([self._stored[id(function)][1]], task.item)
        future: Future[Value] = Future()
        reference.future().add_done_callback(lambda done: threads.settle(future, partial(_result_of, task, done)))
        return future

    def close(self) -> None:
        """Disconnect from Ray if this pool made the connection.

        The tasks in flight are not cancelled, because cancelling a task just as it finishes can crash this process.
        """
        import ray

        if self._is_ours:
            ray.shutdown()


def _result_of(task: Task[Item, Value], done: Future[bytes]) -> Value:
    import ray

    try:
        result = pickle.loads(done.result())
    except ray.exceptions.RayError as error:
        if task.after_a_crash and isinstance(error, ray.exceptions.WorkerCrashedError):
            return task.after_a_crash()
        raise SharderError(
            f"Ray failed on {task.name} ({type(error).__name__}). Check `ray status`, then run the same command again."
        ) from error
    if isinstance(result, TaskFailure):
        result.raise_for(task)
    return cast(Value, result)


def _run_on_node(function_reference: list[Any], item: object) -> bytes:
    """Run one task on a node, and return its pickled result.

    The result is pickled here so that the caller gets its own copy, which takes no space in the object store.
    """
    result = result_or_failure(_get_once(function_reference[0]), item)
    if isinstance(result, TaskFailure) and result.is_crash:
        print(result.traceback, file=sys.stderr, flush=True)
        os._exit(1)  # Ray then retries the task in a new process.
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
    """Make the Ray nodes that are started in the `with` block listen only on loopback, and contact no other host.

    Ray has no setting for this. Even with the dashboard and usage reporting turned off, Ray's API server queries the
    cloud metadata addresses to find out where it runs. This function therefore patches two private names in Ray.
    pyproject.toml limits Ray to the last version with which the patches were tested.
    """
    from unittest import mock

    with mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"):
        from ray._private import node, ray_constants

        if not hasattr(node.Node, "start_api_server") or not hasattr(ray_constants, "ENABLE_RAY_CLUSTER"):
            raise SharderError(
                f"sharder cannot restrict this version of Ray to this machine. Run: pip install {_NEWEST_RAY}"
            )
        with (
            mock.patch.object(node.Node, "start_api_server"),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            yield


def _connect(address: str, **options: object) -> bool:
    """Connect to Ray unless this process is already connected. Return whether a new connection was made."""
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
        if threading.current_thread() is threading.main_thread():  # Ray installs its own SIGTERM handler.
            signal.signal(signal.SIGTERM, sigterm_handler)
    return True


def _outside_the_working_folder() -> AbstractContextManager[None]:
    """Return a context manager that leaves the current directory while sharder connects to Ray.

    Ray's workers import modules from the directory in which the connection was made. A user's own `tiktoken.py` in that
    directory would replace the real library.
    """
    # In a clone of sharder, the workers may need the current directory to import sharder.
    is_sharders_own = Path(__file__).resolve().parents[2] == Path.cwd()
    return nullcontext() if is_sharders_own else chdir(sys.prefix)


def _check_nodes(local_file: str | None) -> None:
    """Raise an error unless every node with CPUs has the same versions as this machine, and can see a local source."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise SharderError("The Ray cluster has no node with CPUs. Start such a node, then run the command again.")
    look, problems = _make_node_check(local_file), []
    our_versions = look()[0] | {"sharder": __version__}
    task = ray.remote(num_cpus=0, max_retries=0)(look)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    answers = [task.options(scheduling_strategy=place).remote() for place in places]
    for node, answer in zip(nodes, answers, strict=True):
        try:
            found = list(_problems(ray.get(answer, timeout=_ANSWER_SECONDS), our_versions, local_file))
        except ray.exceptions.RayError as error:
            found = [f"did not answer ({type(error).__name__}). Restart or remove the node."]
        name = f"The Ray node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        problems += [f"{name} {problem}" for problem in found]
    if problems:
        raise SharderError("\n".join(problems))


def _problems(view: _NodeView, our_versions: dict[str, str], local_file: str | None) -> Iterator[str]:
    """Yield a description of each problem of a node. Each completes a sentence that starts with the node's name."""
    versions, sees_source = view
    for library, version in versions.items():
        if version != our_versions[library]:
            yield f"has {library} {version}, but this machine has {our_versions[library]}. Install the same version."
    if not sees_source:
        yield f"cannot see {local_file}. Mount the source on that node under the same path."


def _make_node_check(local_file: str | None) -> Callable[[], _NodeView]:
    """Return a function that reports a node's versions, and whether the node can see `local_file`.

    The function is nested so that Ray sends its code. It therefore also runs on a node that does not have sharder.
    """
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
