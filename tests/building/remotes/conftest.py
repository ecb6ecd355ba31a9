"""Folders to push."""

import shutil

import pytest

import sharder
from tests.helpers import make_texts, write_jsonl


@pytest.fixture
def built(corpus, tmp_path):
    """A copy of the corpus's folder, which has eight shards."""
    return shutil.copytree(corpus.built, tmp_path / "built")


@pytest.fixture(scope="session")
def other(corpus, tmp_path_factory):
    """Other data under the same names."""
    root = tmp_path_factory.mktemp("other")
    source, size = write_jsonl(root / "a.jsonl", make_texts(700, seed=9)), corpus.shard_size
    return sharder.build(source, out=root / "built", prefix="fineweb", shard_size=size, val_tokens=size)
