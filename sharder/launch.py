"""Starting another Python process that runs one of sharder's modules, and none of the user's code.

Python puts the working folder, or the script's, first on the import path. There, a user's `tokenize.py` or
`random.py` stands in for the standard module. So the new process gets the parent's import path with those two folders
last, where they still serve a program that keeps its libraries beside it. It also gets the parent's own sharder.
"""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from typing import IO

# Once the package is imported, its modules are found through it, whatever the path. What it needs is imported before.
_BOOTSTRAP = (
    "import importlib, sys, typing; sys.path.insert(0, sys.argv.pop()); import sharder; del sys.path[0]; "
    "import sharder.launch; sharder.launch.run_module()"
)

File = int | IO[bytes] | None  # as subprocess takes it


def start_module(module: str, *arguments: str, stdin: File, stdout: File, stderr: File) -> subprocess.Popen[bytes]:
    """Like `python -m module`. The terminal's Ctrl-C does not reach the process: that is its parent's to handle."""
    package_home = str(Path(__file__).parent.parent)
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP, module, *arguments, json.dumps(_split_import_path()), package_home],
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        process_group=None if sys.platform == "win32" else 0,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _split_import_path() -> tuple[list[str], list[str]]:
    """The libraries' folders, and then the working folder and the script's, as far as they are on the path."""
    users_folders = {Path().resolve()}
    if script := getattr(sys.modules["__main__"], "__file__", None):
        users_folders.add(Path(script).resolve().parent)
    folders = [Path(entry).resolve() for entry in sys.path]
    libraries = [str(folder) for folder in folders if folder not in users_folders]
    return libraries, [str(folder) for folder in folders if folder in users_folders]


def run_module() -> None:
    """In the new process."""
    _, module, *arguments, parents_path = sys.argv
    libraries, users_folders = json.loads(parents_path)
    sys.path[:] = dict.fromkeys([*libraries, *sys.path, *users_folders])
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")
