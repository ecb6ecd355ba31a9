"""The guide works as it is written, and the pages' links lead somewhere."""

import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stdout

import pytest

from sharder import terminal
from tests.helpers import ROOT, cli_here, posix_only

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def output_of(command, monkeypatch):
    program, *arguments = shlex.split(command)
    if program == "sharder":
        done = cli_here(*arguments)
        return done.stderr + done.stdout
    if program == "python":
        monkeypatch.setattr(sys, "argv", arguments)
        with redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(arguments[0])
        return printed.getvalue()
    return subprocess.run([program, *arguments], check=True, capture_output=True, text=True).stdout


def as_pattern(shown):
    """`...` stands for any lines, and the model's figures may differ in their decimals."""
    lines = ["(?:.*\n)*" if line == "..." else re.escape(line) + "\n" for line in shown.splitlines()]
    return re.sub(r"(?<=loss\\ )(\d+)\\\.\d\d|(?<=validation:\\ )(\d+)\\\.\d\d", r"\1\2\\.\\d\\d", "".join(lines))


@posix_only
def test_the_guide_gives_the_output_that_it_shows(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    guide = (ROOT / "docs/guide.md").read_text("utf-8")
    shutil.copytree(ROOT / "data", tmp_path / "data")
    (tmp_path / "train.py").write_text(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(terminal, "width_of", lambda stream: 80)
    sessions = "".join(re.findall(r"```console\n(.*?)```", guide, re.DOTALL))
    steps = [step.partition("\n") for step in re.split(r"^\$ ", sessions, flags=re.MULTILINE)[1:]]
    assert len(steps) > 10
    for command, _, shown in steps:
        printed = output_of(command, monkeypatch)
        assert re.fullmatch(as_pattern(shown), printed), f"{command}\n{printed}"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{name}#{anchor}"
    assert page == PAGES[0] or page.relative_to(ROOT).as_posix() in PAGES[0].read_text("utf-8")
