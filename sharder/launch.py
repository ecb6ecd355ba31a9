"""The environment for a Python process that runs sharder's code, and none of the user's.

Python puts the working folder, or the script's, first on the import path. There, a user's `tokenize.py` or
`random.py` stands in for the standard module. So the new process gets the parent's import path with those two folders
last, where they still serve a program that keeps its libraries beside it.
"""

import os
import sys
from pathlib import Path


def import_variables() -> dict[str, str]:
    users_folders = {Path().resolve()}
    if script := getattr(sys.modules["__main__"], "__file__", None):
        users_folders.add(Path(script).resolve().parent)
    folders = sorted((Path(entry).resolve() for entry in sys.path), key=users_folders.__contains__)
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(str, folders))}
