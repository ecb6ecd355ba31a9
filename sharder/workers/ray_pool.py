"""Joining a Ray cluster, or starting one on this machine, and checking its nodes."""

import logging
import os
import signal
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path

from sharder import __version__
from sharder.errors import SharderError, missing_extra
from sharder.folder import files

_NEWEST_RAY = "ray~=2.61.0"  # the cap in pyproject.toml; see on_loopback
_LIBRARIES = ("gigatoken", "tiktoken", "tokenizers")
_ANSWER_SECONDS = 120

# What a node sees: the version of sharder and of each library, whether it can write in the folder, and whether it
# finds the source. Plain types, because the node may not have sharder.
_NodeView = tuple[dict[str, str], bool, bool]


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


@contextmanager
def connected(address: str, num_cpus: int) -> Iterator[None]:
    """A connection that the caller has made already is used, and left open. `num_cpus` is for a local cluster."""
    if address == "local":
        with on_loopback():
            is_ours = _connect(address, num_cpus=num_cpus, include_dashboard=False)
    else:
        is_ours = _connect(address)
    import ray

    try:
        yield
    finally:
        if is_ours:
            ray.shutdown()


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


def check_nodes(folder: Path, source_file: str | None) -> None:
    """Every node that can run tasks must share the folder, see a local source, and have the same versions."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise SharderError("The Ray cluster has no node with CPUs. Start one, then run this again.")
    secret, problems = uuid.uuid4().hex, []
    with files.synced_draft(folder, secret.encode()) as probe:
        look = _make_node_check(str(probe), secret, source_file)
        our_versions = look()[0] | {"sharder": __version__}
        task = ray.remote(num_cpus=0, max_retries=0)(look)
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        answers = [task.options(scheduling_strategy=place).remote() for place in places]
        for node, answer in zip(nodes, answers, strict=True):
            try:
                found = list(_problems(ray.get(answer, timeout=_ANSWER_SECONDS), our_versions, folder, source_file))
            except ray.exceptions.RayError as error:
                found = [f"did not answer ({type(error).__name__}). Restart or remove it."]
            name = f"The Ray node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
            problems += [f"{name} {problem}" for problem in found]
    if problems:
        raise SharderError("\n".join(problems))


def _problems(view: _NodeView, our_versions: dict[str, str], folder: Path, source_file: str | None) -> Iterator[str]:
    versions, shares_folder, sees_source = view
    for library, version in versions.items():
        if version != our_versions[library]:
            yield f"has {library} {version}, and this machine {our_versions[library]}. Install the same."
    if not shares_folder:
        yield f"cannot write in {folder}. Mount it there under the same path."
    if not sees_source:
        yield f"cannot see {source_file}. Mount it there under the same path."


def _make_node_check(probe: str, secret: str, source_file: str | None) -> Callable[[], _NodeView]:
    """The function is nested so that Ray sends it whole, and it also runs where sharder is not installed."""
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
        shares_folder = False
        with contextlib.suppress(OSError), pathlib.Path(probe).open("r+") as file:
            shares_folder = file.read() == secret
        return versions, shares_folder, source_file is None or pathlib.Path(source_file).exists()

    return look
