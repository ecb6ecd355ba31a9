"""A user's tokenizer in OUT/tokenizer/ is theirs, although the folder's copy would have the same bytes."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import sharder
from sharder.building.maintenance import repair
from sharder.tools.adopt import Known, adopt
from tests.helpers import SAMPLE, manifest_of

TOKENIZER = Path(__file__).parents[1] / "fixtures/v1/folder/tokenizer/tokenizer.json"


def identity(path):
    return path.read_bytes(), path.stat().st_ino, path.stat().st_mtime_ns


@pytest.fixture
def theirs(out):
    (out / "tokenizer").mkdir(parents=True)
    return Path(shutil.copy(TOKENIZER, out / "tokenizer"))


@pytest.fixture
def another(tmp_path):
    (tmp_path / "another.json").write_bytes(TOKENIZER.read_bytes() + b"\n")
    return tmp_path / "another.json"


def end_before_the_first_shard(out, tokenizer):
    with pytest.raises(sharder.SharderError, match="no documents"):
        sharder.build(SAMPLE, out=out, tokenizer=tokenizer, delimiter=299, where="title==none")
    assert manifest_of(out)["shards"] == [] and (out / "tokenizer/tokenizer.json").exists()


def test_a_build_with_another_tokenizer_leaves_theirs(out, theirs, another):
    before = identity(theirs)
    end_before_the_first_shard(out, theirs)
    with pytest.raises(sharder.SharderError, match="tokenizer.json is in the way"):
        sharder.build(SAMPLE, out=out, tokenizer=another, delimiter=299)
    sharder.build(SAMPLE, out=out)
    assert identity(theirs) == before and manifest_of(out)["tokenizer"]["name"] == "gpt2"


def test_sharders_own_abandoned_copy_gives_way(out, another):
    end_before_the_first_shard(out, TOKENIZER)
    end_before_the_first_shard(out, another)
    assert (out / "tokenizer/tokenizer.json").read_bytes() == another.read_bytes()
    sharder.build(SAMPLE, out=out)
    assert [path.name for path in (out / "tokenizer").iterdir()] == ["ranks.tiktoken"]


def test_an_equal_file_put_in_place_of_the_copy_is_theirs(out):
    end_before_the_first_shard(out, TOKENIZER)
    (out / "tokenizer/tokenizer.json").unlink()
    shutil.copy2(TOKENIZER, out / "tokenizer")
    sharder.build(SAMPLE, out=out)
    assert (out / "tokenizer/tokenizer.json").exists()


def test_adopting_again_leaves_theirs(out, theirs, another):
    before = identity(theirs)
    np.save(out / "a.npy", np.array([299, 1, 2, 299, 3], np.uint16))
    adopt(out, Known(tokenizer=str(theirs), delimiter="299"))
    with pytest.raises(sharder.SharderError, match="tokenizer.json is in the way"):
        adopt(out, Known(tokenizer=str(another), delimiter="299"))
    assert adopt(out, Known()).tokenizer is None
    assert identity(theirs) == before


@pytest.mark.parametrize("has_receipts", [True, False])
def test_a_repair_does_not_undo_their_change(out, theirs, has_receipts):
    sharder.build(SAMPLE, out=out, tokenizer=TOKENIZER, delimiter=299)
    if not has_receipts:
        shutil.rmtree(out / ".sharder")
    theirs.write_text("trained again")
    with pytest.raises(sharder.SharderError, match="tokenizer.json is in the way"):
        repair(out, [])
    assert theirs.read_text() == "trained again"
    theirs.unlink()
    repair(out, [])
    assert theirs.read_bytes() == TOKENIZER.read_bytes()
