"""Handle paths: parse those that people type, quote them for a shell, and set the import path of a child process.

Python puts the working folder, or the script's folder, first on the import path. A user's own `tokenize.py` or
`random.py` there would replace the standard module. So a child process that runs only sharder's code gets the parent's
import path with those two folders last. There they still serve a program that keeps its libraries next to it.
"""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from sharder.errors import UsageError

# A scheme of one letter is a Windows drive. One slash will do, because that is all that pathlib leaves of two.
_ADDRESS = re.compile(r"[a-z][a-z0-9+.:-]+:[/\\]", re.IGNORECASE)


def parse_path(value: object, name: str) -> Path:
    """A path on this machine, with ~ expanded."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise UsageError(f"{name} must be a path; got {value!r:.60}.")
    refuse_address(text, f"Give {name} a local path. `sharder push` and `sharder pull` move a folder.")
    return Path(text).expanduser()


def refuse_repeats(folders: Sequence[Path]) -> None:
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise UsageError("A folder is given twice. Give each once.")


def is_address(text: str) -> bool:
    return bool(_ADDRESS.match(text))


def refuse_address(text: str, advice: str) -> None:
    """Taken as a path, s3://bucket/x would be a local folder called "s3:"."""
    if is_address(text):
        raise UsageError(f"{text} is an address, and sharder needs a path on this machine there. {advice}")


def quoted(path: object) -> str:
    """A path or a name as it must be typed in this system's shell, so that it is one word and no flag."""
    text = f".{os.sep}{path}" if isinstance(path, Path) and str(path).startswith("-") else str(path)
    if os.name != "nt":
        return shlex.quote(text)
    if re.search(r"""[$`%"]""", text):  # which double quotes do not keep as text. These are PowerShell's
        return "'" + text.replace("'", "''") + "'"
    return f'"{text}"' if re.search(r"[^\w\\/:.-]", text) else text


def place_in_users_cache(folder: Path) -> Path:
    """For what is known of a folder, and cannot or must not lie in it."""
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError as error:  # a container's user may have no home
        raise FileNotFoundError(error) from error
    return cache / "sharder" / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]


def import_path_variables() -> dict[str, str]:
    users_folders = {Path().resolve()}
    if script := getattr(sys.modules["__main__"], "__file__", None):
        users_folders.add(Path(script).resolve().parent)
    folders = sorted((Path(entry).resolve() for entry in sys.path), key=users_folders.__contains__)
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(str, folders))}
