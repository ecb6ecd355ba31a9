"""Set up .venv and run something in it, on any system, with nothing but Python 3.11 or later.

python scripts/run.py sample          build shards from data/sample.jsonl into shards/
python scripts/run.py test [ARG...]   run the tests; the arguments go to pytest
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def python(*arguments: str) -> None:
    if status := subprocess.run([PYTHON, *arguments], cwd=ROOT).returncode:
        sys.exit(status)


def install(extras: str) -> None:
    done = VENV / f"installed{extras}-{hashlib.sha256((ROOT / 'pyproject.toml').read_bytes()).hexdigest()[:12]}"
    if not done.exists():
        print(f"Installing into {VENV} ...", flush=True)
        if not PYTHON.exists():
            venv.create(VENV, with_pip=True)
        python("-m", "pip", "install", "--quiet", "--editable", f".{extras}")
        done.touch()


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("sharder needs Python 3.11 or later.")
    if sys.argv[1:] == ["sample"]:
        install("")
        python("-m", "sharder", "build", "data/sample.jsonl", "--shard-size", "500", "--val-tokens", "200")
    elif sys.argv[1:2] == ["test"]:
        install("[dev]")
        python("-m", "pytest", "--numprocesses=4", *sys.argv[2:])
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main()
