"""Handle paths: parse those that people type, quote them for a shell, and set the import path of a child process.

Python puts the working folder, or the script's folder, first on the import path. A user's own `tokenize.py` or
`random.py` there would replace the standard module. So a child process that runs only sharder's code gets the parent's
import path with those two folders last. They stay on the path because a program may keep its libraries there.
"""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from sharder.errors import UsageError

# A scheme of one letter is a Windows drive. One slash is enough, because pathlib turns s3://bucket into s3:/bucket.
_ADDRESS = re.compile(r"[a-z][a-z0-9+.:-]+:[/\\]", re.IGNORECASE)


def parse_path(value: object, name: str) -> Path:
    """Return a local path with ~ expanded. Raise UsageError for a URL or for a value that is not a path."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise UsageError(f"{name} must be a path; got {value!r:.60}.")
    refuse_address(text, f"Give {name} a local path. To move a folder, use `sharder push` and `sharder pull`.")
    return Path(text).expanduser()


def refuse_repeats(folders: Sequence[Path]) -> None:
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise UsageError("The same folder is given twice. Give each folder only once.")


def is_address(text: str) -> bool:
    return bool(_ADDRESS.match(text))


def refuse_address(text: str, advice: str) -> None:
    """Raise UsageError if the text is a URL. As a path, s3://bucket/x would name a local folder called "s3:"."""
    if is_address(text):
        scheme = text.partition(":")[0]  # The rest of the URL may contain a secret.
        raise UsageError(f"{scheme}://... is a URL, but a local path is needed here. {advice}")


def quoted(path: object) -> str:
    """Quote a path or a name for this system's shell, so that it is read as one word and not as a flag."""
    text = f".{os.sep}{path}" if isinstance(path, Path) and str(path).startswith("-") else str(path)
    if os.name != "nt":
        return shlex.quote(text)
    if re.search(r"""[$`%"]""", text):  # Double quotes do not protect these, but PowerShell's single quotes do.
        return "'" + text.replace("'", "''") + "'"
    return f'"{text}"' if re.search(r"[^\w\\/:.-]", text) else text


def place_in_users_cache(folder: Path) -> Path:
    """Return a path in the user's cache, for data about a shard folder that cannot be stored in that folder."""
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError as error:  # In a container, the user may have no home folder.
        raise FileNotFoundError(error) from error
    return cache / "sharder" / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]


def import_path_variables() -> dict[str, str]:
    """Return the environment variables that give a child process this import path, with the user's folders last."""
    users_folders = {Path().resolve()}
    if script := getattr(sys.modules["__main__"], "__file__", None):
        users_folders.add(Path(script).resolve().parent)
    folders = sorted((Path(entry).resolve() for entry in sys.path), key=users_folders.__contains__)
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(str, folders))}


def local_path(folder: str, relative_path: str) -> str:
    """Join two paths that may have forward slashes, and use this system's separator in the result.

    A source can have a million files, and creating a Path for each would take as long as reading them.
    """
    return os.path.join(folder, relative_path).replace("/", os.sep)  # noqa: PTH118
