"""Keywords, their types, and paths: what is refused before anything is written."""

import re
from pathlib import Path
from typing import get_args, get_type_hints

import numpy as np
import pytest

import sharder
from tests.helpers import SAMPLE, SAMPLE_TEXTS, cli_here, manifest_of, stream_of, tokens_in

ADDRESS = "s3://bucket/x"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", ["build", "fineweb", "fineweb-edu"])
def test_an_editor_sees_a_keyword_for_every_flag(command):
    (declared,) = get_args(get_type_hints(getattr(sharder, command.replace("-", "_")))["options"])
    flags = set(re.findall(r"^  --([\w-]+)", cli_here(command, "--help").stdout, re.MULTILINE)) - {
        "size",
        "json",
        "debug",
    }
    spelled = {"file_type": "as", "quotes": "no-quotes"}
    assert len(flags) > 10 and {spelled.get(name, name.replace("_", "-")) for name in get_type_hints(declared)} == flags


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"max_shard": 2}, "no keyword 'max_shard'. Did you mean 'max_shards'"),
        ({"zzz": 2}, "The keywords are: .*shard_size"),
        ({"max_shards": [2]}, "max_shards must be a string, a path or a number"),
        ({"workers": True}, "workers must be"),
        ({"val_tokens": False}, "val_tokens must be"),
        ({"out": ["a"]}, "out must be"),
        ({"tokenizer": None}, "tokenizer must be"),
        ({"lines": "no"}, "lines must be True or False"),
        ({"dry_run": "false"}, "dry_run must be True or False"),
        ({"column": ["text", None]}, "column must be"),
        ({"where": {"score": 4}}, "where must be"),
        ({"separator": b"\n"}, "separator must be"),
        ({"data_files": {"train": [None]}}, "data_files must be"),
        ({"format": 7}, "format must be"),
        ({"source": 5}, "The source must be a path"),
        ({"source": b"a.jsonl"}, "The source must be a path"),
        ({"source": [SAMPLE, 5]}, "also contains 5"),
    ],
)
def test_a_wrong_keyword_or_type_is_a_usage_error(tmp_path, keywords, named):
    with pytest.raises(sharder.UsageError, match=named):
        sharder.build(**{"source": SAMPLE} | keywords)
    assert not list(tmp_path.iterdir())


def test_the_other_functions_check_their_keywords_too():
    with pytest.raises(sharder.UsageError, match="no keyword 'column'"):
        sharder.fineweb(column="text")
    with pytest.raises(sharder.UsageError, match="no keyword 'out'"):
        sharder.calibration(SAMPLE, out="x")


def test_values_as_programs_pass_them(out):
    numbers = {"shard_size": np.int64(500), "val_tokens": 1e2, "max_shards": "1k", "delimiter": np.uint16(50256)}
    others = {"column": iter(["text"]), "where": False, "quiet": 1, "ray": False, "tokenizer": Path("gpt2")}
    sharder.build(SAMPLE, out=out, format="NPY", **numbers, **others)
    assert np.array_equal(tokens_in(out), stream_of(SAMPLE_TEXTS))
    assert manifest_of(out)["recipe"]["reading"]["column"] == ["text"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: sharder.build(SAMPLE, out=ADDRESS),
        lambda: sharder.build(SAMPLE, out=Path(ADDRESS)),
        lambda: sharder.fineweb(out="gs://bucket/x"),
        lambda: sharder.build("ftp://127.0.0.1:1/a.parquet"),
        lambda: sharder.build([ADDRESS, SAMPLE]),
        lambda: sharder.build(SAMPLE, tokenizer=ADDRESS),
        lambda: sharder.Loader(ADDRESS, 1, 8),
        lambda: sharder.Loader({"hf://datasets/a/b": 1}, 1, 8),
        lambda: sharder.Shards(ADDRESS),
        lambda: sharder.Windows("file:///tmp/x", 8),
    ],
)
def test_an_address_is_no_path_in_python(tmp_path, call):
    with pytest.raises(sharder.UsageError, match="is a URL"):
        call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        "build SAMPLE --out ADDRESS",
        "info ADDRESS",
        "export BUILT --format llmc --out ADDRESS",
        "adopt . --files ADDRESS",
        "show BUILT --step 0 --tokens-per-step 8 --seq-len 8 --order ADDRESS",
        "train-tokenizer SAMPLE --vocab-size 300 --out ADDRESS",
    ],
)
def test_an_address_is_no_path_in_a_command(corpus, tmp_path, arguments):
    words = {"SAMPLE": SAMPLE, "ADDRESS": ADDRESS, "BUILT": corpus.built}
    done = cli_here(*(words.get(word, word) for word in arguments.split()), status=2)
    assert "s3://... is a URL" in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    ["build HTTP", "pull HTTP", "push BUILT HTTP", "build SAMPLE --push HTTP", "build SAMPLE --decontaminate HTTP"],
)
def test_an_http_url_is_told_that_only_https_works(corpus, arguments):
    words = {"SAMPLE": SAMPLE, "HTTP": "http://127.0.0.1:1/a.jsonl", "BUILT": corpus.built}
    done = cli_here(*(words.get(word, word) for word in arguments.split()), status=2)
    assert "only https:// works" in done.stderr


def test_a_url_in_the_wrong_place_is_not_repeated_with_its_secret():
    for arguments in (["--out", "https://me:s3cr3t@127.0.0.1:1/a"], ["http://127.0.0.1:1/a.jsonl?sig=s3cr3t"]):
        said = cli_here("build", SAMPLE, *arguments, status=2).stderr
        assert "is a URL" in said and "s3cr3t" not in said
