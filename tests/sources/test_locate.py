"""Finding sources: local paths, Hub data sets and Python objects, through whole builds."""

import gzip
import json
import sqlite3

import numpy as np
import pytest

import sharder
from sharder.format.recipe import Reading, Selection
from sharder.sources import chunks, locate
from sharder.sources.readers import stream
from tests.helpers import (
    C4_FILES,
    SAMPLE_TEXTS,
    assert_same_folder,
    cli_here,
    make_texts,
    manifest_of,
    stream_of,
    tokens_in,
    write_jsonl,
    write_parquet,
)


def test_files_are_found_in_one_order_and_the_rest_reported(tmp_path, caplog):
    root = tmp_path / "data [2024] डेटा"
    names = ["B.TXT", "a/z.md", "a-b.csv.gz", "a.jsonl", "b[1].txt"]
    for name in [
        *names,
        "photo.jpg",
        "README.md",
        ".hidden.txt",
        "out/manifest.json",
        "old/.sharder/lock",
        "old/a.json",
    ]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x")

    def found(*patterns):
        names = [str(root / each) for each in patterns]
        return [file.path for file in locate.find_local_files(names, Selection(), Reading(), root / "out").source.files]

    assert found(".") == names
    assert "README.md, photo.jpg" in caplog.text
    assert found("**/*.md", "*.txt", "b[1].txt", "a.jsonl") == ["README.md", "a/z.md", "b[1].txt", "a.jsonl"]
    assert found("*") == [names[0], "README.md", *names[1:]]
    with pytest.raises(sharder.SharderError, match="Nothing to read .* photo.jpg"):
        found("photo.jpg")


def test_mixed_formats_resume_and_repair_with_the_output_inside(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "CHUNK_BYTES", 3000)
    texts = make_texts(90, seed=2)
    write_parquet(tmp_path / "in/a.parquet", texts[:30], 7)
    write_jsonl(tmp_path / "in/b.jsonl", texts[30:60])
    (tmp_path / "in/c.json.gz").write_bytes(gzip.compress(json.dumps([{"body": text} for text in texts[60:]]).encode()))
    whole = " ".join(texts)
    (tmp_path / "in/d.txt").write_bytes(whole.replace("\n", "\r\n").encode())
    out, options = tmp_path / "in/out", {"shard_size": 7000, "val_tokens": 0, "workers": 2}
    sharder.build(tmp_path / "in", out=tmp_path / "whole", **options)
    assert np.array_equal(tokens_in(tmp_path / "whole"), stream_of([*texts, whole]))
    for max_shards in (2, 4, 7, None):
        sharder.build(tmp_path / "in", out=out, max_shards=max_shards, **options)
    assert_same_folder(out, tmp_path / "whole")
    assert {shard["cursor"]["file"] for shard in manifest_of(out)["shards"]} == {0, 1, 2, 3}
    for path in sorted(out.glob("*.npy"))[1::2]:
        path.unlink()
    cli_here("verify", out, "--repair")  # with chunks of the usual size
    assert_same_folder(out, tmp_path / "whole")


def test_no_documents_is_an_error(tmp_path, out):
    (tmp_path / "a.txt").touch()
    with pytest.raises(sharder.SharderError, match="no documents"):
        sharder.build([tmp_path / "a.txt", write_jsonl(tmp_path / "b.jsonl", [None])], out=out)


def test_a_preset_takes_where_and_the_summary_counts_the_dropped(hub, corpus, fineweb, out):
    assert "960 rows not matching --where" in cli_here(*fineweb, "--where", "int_score>=4").stdout
    assert np.array_equal(tokens_in(out), stream_of(corpus.texts[4::5]))


@pytest.mark.parametrize(
    ("flags", "files"),
    [
        (["--data-files", C4_FILES[0]], [0]),
        (["--config", "allenai--c4", "--data-files", C4_FILES[2], "--data-files", "en/*-val*"], [2]),
        (["--config", "en"], [0, 1]),
        (["--config", "en", "--source-split", "validation"], [2]),
    ],
)
def test_c4_fetches_just_the_files_asked_for(hub, c4, out, flags, files):
    done = cli_here("build", "allenai/c4", *flags, "--out", out)
    assert np.array_equal(tokens_in(out), stream_of(text for number in files for text in c4[number]))
    assert {seen.path.split("/", 3)[3] for seen in hub.requests("cdn") if ".gz" in seen.path} == {
        C4_FILES[n] for n in files
    }
    assert ("is obsolete" in done.stderr) == ("allenai--c4" in flags)
    hub.seen.clear()
    assert "Nothing to do" in cli_here("build", "allenai/c4", *flags, "--out", out).stdout and not hub.seen


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"config": "english"}, "no config 'english'. Choose one with --config: en, realnewslike"),
        ({"config": "en", "source_split": "test"}, "--source-split: train, validation"),
        ({"data_files": C4_FILES[0], "column": "body"}, "Its columns are: text"),
        ({"data_files": "en/nothing*"}, "No file of allenai/c4 matches"),
    ],
)
def test_a_wrong_name_lists_the_real_ones(c4, out, options, named):
    with pytest.raises(sharder.SharderError, match=named):
        sharder.build("allenai/c4", out=out, **options)


def test_any_iterable_builds_and_says_that_it_cannot_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 300)
    database = sqlite3.connect(":memory:")  # its cursors refuse other threads
    database.execute("create table notes (text)")
    database.executemany("insert into notes values (?)", [[text] for text in SAMPLE_TEXTS])
    rows = (text for (text,) in database.execute("select text from notes"))
    for name, source in (("rows", rows), ("list", SAMPLE_TEXTS)):
        assert np.array_equal(tokens_in(sharder.build(source, out=tmp_path / name)), stream_of(SAMPLE_TEXTS))
    database.close()
    with pytest.raises(sharder.SharderError, match="cannot recognise or resume"):
        sharder.build(SAMPLE_TEXTS, out=tmp_path / "list")
    (tmp_path / "list/data_train_000001.npy").unlink()
    assert "cannot be repaired" in cli_here("verify", tmp_path / "list", "--repair", status=1).stderr


def test_a_dataset_resumes_and_an_iterable_dataset_builds(tmp_path):
    import datasets

    dataset = datasets.Dataset.from_dict({"content": SAMPLE_TEXTS, "n": range(16)})
    for max_shards in (2, None):
        sharder.build(dataset, out=tmp_path / "a", shard_size=200, max_shards=max_shards, where="n>2")
    sharder.build(dataset.to_iterable_dataset(), out=tmp_path / "b", shard_size=200, where="n>2")
    assert np.array_equal(tokens_in(tmp_path / "a"), stream_of(SAMPLE_TEXTS[3:]))
    assert_same_folder(tmp_path / "a", tmp_path / "b")
    with pytest.raises(sharder.UsageError, match="Pass one of its splits: train"):
        sharder.build(datasets.DatasetDict(train=dataset))


def test_a_mistyped_path_in_a_list_is_not_taken_for_a_document(tmp_path, out):
    with pytest.raises(sharder.UsageError, match="is a path but 'nots' is not"):
        sharder.build([str(tmp_path), "nots"], out=out)
