"""Stream a corpus into token shards, and read them back in a trainer."""

from importlib import import_module
from typing import TYPE_CHECKING

from sharder.errors import DamagedError, SharderError, UsageError

if TYPE_CHECKING:
    from sharder.reading.loader import Loader
    from sharder.reading.shards import Shards, Windows
    from sharder.tools.api import build, fineweb, fineweb_edu, pull, push, resume
    from sharder.tools.calibration import calibration
    from sharder.tools.load_tokenizer import load_tokenizer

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
    "Loader": "reading.loader",
    "Shards": "reading.shards",
    "Windows": "reading.shards",
    "build": "tools.api",
    "calibration": "tools.calibration",
    "fineweb": "tools.api",
    "fineweb_edu": "tools.api",
    "load_tokenizer": "tools.load_tokenizer",
    "pull": "tools.api",
    "push": "tools.api",
    "resume": "tools.api",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'sharder' has no attribute {name!r}")
    return getattr(import_module(f"sharder.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
