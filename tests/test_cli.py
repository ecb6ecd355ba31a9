"""The command line as people meet it."""

import json
import re
import subprocess
import sys

import pytest

from sharder import UsageError
from sharder.units import parse_count, parse_size
from tests.helpers import SAMPLE, cli, manifest_of, on_a_terminal, posix_only

HEAVY = {"numpy", "pyarrow", "datasets", "huggingface_hub", "gigatoken", "tiktoken", "tokenizers", "torch", "requests"}


@pytest.mark.parametrize("arguments", [["-c", "import sharder"], ["-m", "sharder", "build", "--help"]])
def test_help_and_import_load_nothing_heavy(arguments):
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "sharder" in loaded and not loaded & HEAVY


@pytest.mark.parametrize("text", ["100M", "100m", "1e8", "100_000_000", "100,000,000", "0.1B", 1e8, 10**8])
def test_counts_as_people_type_them(text):
    assert parse_count(text, "--n") == 10**8


@pytest.mark.parametrize("text", ["", "ten", "1.5", "-1", "1,5M", "e8", "1e99", "2GB", True])
def test_what_is_no_count_is_refused(text):
    with pytest.raises(UsageError, match="--n must be"):
        parse_count(text, "--n")


def test_sizes_as_people_type_them():
    assert [parse_size(text, "") for text in ("2GB", "2gib", "1.5 G", 512)] == [2 * 10**9, 2**31, 15 * 10**8, 512]


@pytest.mark.parametrize(
    ("arguments", "status", "named"),
    [
        (["fineweb", "--size", "5B"], 2, "10B, 100B, 350B, full"),
        (["fineweb", "--max-shards", "0"], 2, "--max-shards"),
        (["build", SAMPLE, "--prefix", "medieval"], 2, "'val'"),
        (["build", "nowhere.jsonl"], 1, "nowhere.jsonl"),
        (["build", SAMPLE, "--column", "body"], 1, "title, text"),
        (["build", SAMPLE, "--out", SAMPLE], 1, "output folder"),
        (["info", "."], 1, "sharder adopt"),
    ],
)
def test_a_failure_is_one_message_and_leaves_nothing(tmp_path, arguments, status, named):
    done = cli(*arguments, status=status, cwd=tmp_path)
    assert named in done.stderr and len(done.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_debug_shows_the_traceback():
    assert "Traceback" in cli("info", "nowhere", "--debug", status=1).stderr


def test_info_for_people_and_programs(corpus):
    text = cli("info", corpus.built).stdout
    assert f"{len(corpus.stream):,} tokens from 1,200 documents" in text and "fineweb_val_000000.npy" in text
    shards = json.loads(cli("info", corpus.built, "--json").stdout)["shards"]
    assert shards == [shard | {"state": "present"} for shard in manifest_of(corpus.built)["shards"]]


@posix_only
def test_every_bar_ends_at_100_percent_on_a_terminal(corpus, out):
    shown = on_a_terminal("build", corpus.repo, "--out", out, "--shard-size", "150k")
    last = dict(re.findall(r"(\w+\.npy|overall) *: +(\d+)%", shown))
    assert last == dict.fromkeys(["overall", *(shard["file"] for shard in manifest_of(out)["shards"])], "100")
