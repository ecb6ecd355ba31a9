"""Joining a Ray cluster, or starting one on this machine, and checking its nodes."""

import logging
import os
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from sharder import __version__
from sharder.errors import SharderError
from sharder.folder import files

_LIBRARIES = ("gigatoken", "tiktoken", "tokenizers")
_ANSWER_SECONDS = 120


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray nodes that are started within this listen on loopback alone and contact no other host."""
    with mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"):
        from ray._private import node, ray_constants

        # Even with the dashboard and reporting off, that server asks the clouds' metadata addresses where it runs.
        with (
            mock.patch.object(node.Node, "start_api_server"),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            yield


@contextmanager
def joined(address: str, num_cpus: int) -> Iterator[None]:
    """A connection that the caller has made already is used, and left open."""
    with ExitStack() as stack:
        with ExitStack() as starting:
            options: dict[str, Any] = {}
            if address == "local":
                starting.enter_context(on_loopback())
                options = {"num_cpus": num_cpus, "include_dashboard": False}
            import ray

            if not ray.is_initialized():
                if threading.current_thread() is threading.main_thread():  # Ray takes SIGTERM for itself
                    starting.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
                stack.callback(ray.shutdown)
                try:
                    ray.init(address, logging_level=logging.ERROR, **options)
                except (OSError, ValueError, RuntimeError) as error:
                    raise SharderError(
                        f"Cannot join Ray at {address}: {error} Check `ray status`, or use --ray local."
                    ) from error
        yield


def check_nodes(folder: Path, source_file: str | None) -> None:
    """Every node that can run tasks must share the folder, see a local source, and have the same versions."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    probe, secret = files.draft_path(folder), uuid.uuid4().hex
    probe.write_text(secret)
    probe_name, libraries = str(probe), _LIBRARIES

    def look() -> tuple[dict[str, str], bool, bool]:
        """Being nested, this is sent whole, so it also runs where sharder is not installed."""
        import contextlib
        import importlib.metadata
        import pathlib

        versions, shares = dict.fromkeys(("sharder", *libraries), "missing"), False
        with contextlib.suppress(ImportError):
            versions["sharder"] = importlib.import_module("sharder").__version__
        for name in libraries:
            with contextlib.suppress(ImportError):
                versions[name] = importlib.metadata.version(name)
        with contextlib.suppress(OSError), pathlib.Path(probe_name).open("r+") as file:
            shares = file.read() == secret
        return versions, shares, source_file is None or pathlib.Path(source_file).exists()

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise SharderError("The Ray cluster has no node with CPUs. Start one, then run this again.")
    task, expected = ray.remote(num_cpus=0, max_retries=0)(look), look()[0] | {"sharder": __version__}
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    answers, problems = [task.options(scheduling_strategy=place).remote() for place in places], []
    for node, answer in zip(nodes, answers, strict=True):
        name = f"The Ray node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        try:
            versions, shares, sees_source = ray.get(answer, timeout=_ANSWER_SECONDS)
        except ray.exceptions.RayError as error:
            problems.append(f"{name} did not answer ({type(error).__name__}). Restart or remove it.")
            continue
        for library, version in versions.items():
            if version != expected[library]:
                problems.append(
                    f"{name} has {library} {version}, and this machine {expected[library]}. Install the same."
                )
        problems += [f"{name} cannot write in {folder}. Mount it there under the same path."] * (not shares)
        problems += [f"{name} cannot see {source_file}. Mount it there under the same path."] * (not sees_source)
    probe.unlink()
    if problems:
        raise SharderError("\n".join(problems))
