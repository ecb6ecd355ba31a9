"""Starting another Python process that runs one of sharder's modules, and none of the user's code.

Python puts the working folder, or the script's, first on the import path. There, a user's `tokenize.py` or
`random.py` stands in for the standard module. So the new process runs this file, which gives it the parent's import
path without those two folders, and the parent's own copy of sharder.
"""

import importlib
import json
import runpy
import subprocess
import sys
from pathlib import Path
from typing import IO

File = int | IO[bytes] | None  # as subprocess takes it


def start_module(module: str, *arguments: str, stdin: File, stdout: File, stderr: File) -> subprocess.Popen[bytes]:
    """Like `python -m module`. The terminal's Ctrl-C does not reach the process: that is its parent's to handle."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__, module, *arguments, json.dumps(import_path())],
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        process_group=None if sys.platform == "win32" else 0,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def import_path() -> list[str]:
    """This process's import path, without the working folder and the script's."""
    users_folders = {Path().resolve()}
    if script := getattr(sys.modules["__main__"], "__file__", None):
        users_folders.add(Path(script).resolve().parent)
    return [str(entry) for entry in sys.path if Path(entry).resolve() not in users_folders]


def _run_module() -> None:
    _, module, *arguments, parents_path = sys.argv
    own_path = list(sys.path)
    sys.path.insert(0, str(Path(__file__).parent.parent))
    importlib.import_module("sharder")  # its modules are then found through the package, whatever the path
    sys.path[:] = dict.fromkeys([*json.loads(parents_path), *own_path])
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    _run_module()
