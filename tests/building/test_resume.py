"""--max-tokens, and going on from a manifest alone."""

import shutil

import pytest

import sharder
from sharder import SharderError
from tests.helpers import (
    SAMPLE,
    TINY_TOKENIZER,
    assert_same_folder,
    cli_here,
    make_texts,
    manifest_of,
    num_shards,
    write_parquet,
)


def test_max_tokens_is_in_whole_shards_and_no_part_of_the_recipe(hub, corpus, fineweb, out):
    done = cli_here(*fineweb, "--max-tokens", "50,001")
    assert num_shards(out) == 3 and "150K tokens, 50K of them for validation" in done.stderr
    assert "the start of the source" in done.stdout and "--shuffle" in done.stdout and "sharder resume" in done.stdout
    hub.seen.clear()
    sharder.fineweb(out=out, shard_size=50_000, max_tokens="100K")
    assert sharder.resume(out) == out and not hub.seen
    assert num_shards(sharder.resume(out, max_tokens=100_001)) == 4
    assert "Complete" in cli_here("resume", out, "--max-shards", 1000).stdout
    assert_same_folder(out, corpus.built)


def test_resume_can_skip_the_record_that_stopped_a_build_and_a_shortfall_is_said(tmp_path, out, caplog, monkeypatch):
    monkeypatch.setattr("sharder.building.plan.SAMPLE_FILES", 1)
    shutil.copy(SAMPLE, tmp_path)
    (tmp_path / "z.jsonl").write_text('"a"\n{oops\n')
    with pytest.raises(SharderError, match="--on-error skip"):
        sharder.build(tmp_path / "*.jsonl", out=out, shard_size=500)
    assert manifest_of(sharder.resume(out, on_error="skip", max_tokens="1B"))["skipped"] == {"bad": 1}
    assert "less than --max-tokens" in caplog.text


def test_wrong_limits_say_what_to_do(out):
    with pytest.raises(sharder.UsageError, match="--max-tokens 1B"):
        sharder.fineweb("1B", out=out)
    with pytest.raises(sharder.UsageError, match="not both"):
        sharder.fineweb(out=out, max_shards=1, max_tokens=1)
    with pytest.raises(SharderError, match="no folder"):
        sharder.resume(out)


def test_resume_finishes_what_a_failed_run_was_asked_for(hub, corpus, out):
    hub.refusal = lambda seen: (402, {}) if "001_" in seen.path else None
    with pytest.raises(SharderError, match="402"):
        sharder.fineweb(out=out, shard_size=50_000, max_shards=5)
    assert 0 < num_shards(out) < 5
    hub.refusal = lambda seen: None
    assert num_shards(sharder.resume(out)) == 5


def test_a_manifest_alone_is_rebuilt_and_held_to_its_hashes(corpus, out, caplog):
    out.mkdir()
    shutil.copy(corpus.built / "manifest.json", out)
    sharder.resume(out, max_shards=2)
    assert "are not on disk" in caplog.text
    assert_same_folder(sharder.resume(out), corpus.built)
    shutil.rmtree(out / "tokenizer")
    assert_same_folder(sharder.resume(out), corpus.built)
    shard = manifest_of(out)["shards"][2]
    (out / shard["file"]).unlink()
    (out / "manifest.json").write_text((out / "manifest.json").read_text().replace(shard["sha256"], "0" * 64))
    with pytest.raises(SharderError, match="did not give its recorded hash"):
        sharder.resume(out)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder with a source, a tokenizer and two shards; gives the call that made them."""
    (tmp_path / "here/data").mkdir(parents=True)
    (tmp_path / "here/tok").mkdir()
    shutil.copy(TINY_TOKENIZER, tmp_path / "here/tok")
    (tmp_path / "here/data/corpus").mkdir()
    shutil.copy(SAMPLE, tmp_path / "here/data/corpus")
    monkeypatch.chdir(tmp_path / "here")

    def build(source="data/corpus", **options):
        return sharder.build(
            source, **{"out": "out", "tokenizer": "tok", "delimiter": 299, "shard_size": 500} | options
        )

    build(max_shards=2)
    monkeypatch.chdir(shutil.copytree(tmp_path / "here", tmp_path / "moved"))
    return build


def test_the_folders_own_tokenizer_serves_and_a_lost_one_is_named(project, tmp_path):
    shutil.rmtree("out/tokenizer")
    assert (project(max_shards=3) / "tokenizer/tokenizer.json").exists()  # from tok/
    for folder in ("tok", tmp_path / "here/tok"):
        shutil.rmtree(folder)
    assert num_shards(project(max_shards=4)) == 4
    assert num_shards(sharder.resume("out", max_shards=5)) == 5
    with pytest.raises(SharderError, match="--tokenizer was .*run: sharder resume out"):
        project(tokenizer="other/tok2")
    shutil.rmtree("out/tokenizer")
    with pytest.raises(SharderError, match="Copy tokenizer/tokenizer.json from the original folder"):
        sharder.resume("out", max_shards=6)


def test_a_folder_that_has_all_it_was_asked_for_needs_no_source(project, tmp_path):
    for folder in ("data", tmp_path / "here/data"):
        shutil.rmtree(folder)
    assert num_shards(project(max_shards=2)) == num_shards(sharder.resume("out")) == 2
    with pytest.raises(SharderError, match="sample.jsonl is missing"):
        project()
    with pytest.raises(SharderError, match="No file or folder matches"):
        project("typo", max_shards=2)
    with pytest.raises(SharderError, match="--shard-size was 500"):
        project(max_shards=2, shard_size=400)


def test_resume_keeps_every_transform_of_a_folder_that_has_no_shard_yet(tmp_path, out, monkeypatch):
    texts = make_texts(60)
    source = write_parquet(tmp_path / "a.parquet", [*texts, *texts], n=[0, 1] * 60)
    options = {"where": "n==1", "dedup": "all", "shuffle": True, "shard_size": 2000, "val_tokens": 2000}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("sharder.building.pipeline.Pipeline.run", lambda _: 1 / 0)
        sharder.build(source, out=out, **options)
    with pytest.raises(sharder.SharderError, match="--map was not given and is now"):
        sharder.resume(out, map=lambda row: row["text"])
    assert_same_folder(sharder.resume(out), sharder.build(source, out=tmp_path / "whole", **options))
