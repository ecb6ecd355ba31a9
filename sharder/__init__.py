"""Stream a corpus into token shards, and read them back in a trainer."""

from importlib import import_module
from typing import TYPE_CHECKING

from sharder.errors import DamagedError, SharderError, UsageError

if TYPE_CHECKING:
    from sharder.building.api import build, fineweb, fineweb_edu, pull, push, resume
    from sharder.commands.calibration import calibration
    from sharder.loader.loader import Loader
    from sharder.loader.shards import Shards, Windows
    from sharder.tokenizer.decoding import load_tokenizer

__version__ = "0.2.0"
__all__ = [
    "DamagedError",
    "Loader",
    "SharderError",
    "Shards",
    "UsageError",
    "Windows",
    "build",
    "calibration",
    "fineweb",
    "fineweb_edu",
    "load_tokenizer",
    "pull",
    "push",
    "resume",
]

# Imported on first use, so that a trainer never pays for the building half.
_MODULES = {
    "Loader": "loader.loader",
    "Shards": "loader.shards",
    "Windows": "loader.shards",
    "build": "building.api",
    "calibration": "commands.calibration",
    "fineweb": "building.api",
    "fineweb_edu": "building.api",
    "load_tokenizer": "tokenizer.decoding",
    "pull": "building.api",
    "push": "building.api",
    "resume": "building.api",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'sharder' has no attribute {name!r}")
    return getattr(import_module(f"sharder.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
