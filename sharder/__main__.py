"""Run the command line as `python -m sharder`."""

import os
import sys

# `-m` puts the working folder first on the import path, where a user's `random.py` would replace Python's.
if sys.path[0] == os.getcwd():  # noqa: PTH109 (pathlib would be imported from there)
    sys.path.append(sys.path.pop(0))

from sharder.cli import main

main()
