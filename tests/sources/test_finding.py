"""Which files a source stands for."""

import json
import shutil

import numpy as np
import pytest

import sharder
from sharder import SharderError
from sharder.format.recipe import Reading, Selection
from sharder.sources import locate
from tests.helpers import C4_FILES, cli_here, make_texts, manifest_of, posix_only, stream_of, tokens_in, write_jsonl


def plant(root, *names, text="x"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def found(name, file_type=None, out=None, **selection):
    source = locate.find_local_files([str(name)], Selection(**selection), Reading(file_type=file_type), out).source
    return [file.path for file in source.files]


@pytest.mark.parametrize(
    ("exclude", "kept"),
    [
        ("attributes/**", ["a.txt", "docs/b.csv", "docs/old/c.txt"]),
        ("./attributes/", ["a.txt", "docs/b.csv", "docs/old/c.txt"]),
        ("*.txt", ["docs/b.csv"]),
        ("old", ["a.txt", "attributes/q/a.txt", "docs/b.csv"]),
        ("old/docs/*", ["a.txt", "attributes/q/a.txt"]),  # as typed
    ],
)
def test_exclude(tmp_path, monkeypatch, exclude, kept):
    monkeypatch.chdir(tmp_path)
    plant(tmp_path / "old", "a.txt", "attributes/q/a.txt", "docs/b.csv", "docs/old/c.txt")
    assert found(tmp_path / "old" if exclude == "old" else "old", exclude=(exclude,)) == kept


def test_an_exclude_that_matches_all_says_so(tmp_path):
    plant(tmp_path, "a.txt")
    with pytest.raises(SharderError, match="--exclude matches every data file .1 in total"):
        found(tmp_path, exclude=("*",))


def test_a_folder_of_code_needs_as(tmp_path):
    plant(tmp_path, "src/a.py", "src/b.c", ".git/config", "old.tar.gz")
    with pytest.raises(SharderError, match="Nothing to read.*unpack.*--as text"):
        found(tmp_path)
    assert found(tmp_path, "text") == ["a.py", "b.c"]
    plant(tmp_path, "src/README.md")
    assert found(tmp_path / "**/*", "text") == ["a.py", "b.c"]
    assert found(tmp_path / "**/*.py", "text") == ["a.py"]


@posix_only
def test_links_are_followed_but_not_in_circles(tmp_path):
    plant(tmp_path, "in/a.txt", "elsewhere/b.txt")
    for name, target in (("up", "in"), ("again", "in"), ("more", "elsewhere")):
        (tmp_path / "in" / name).symlink_to(tmp_path / target)
    for name in ("in", "in/**", "in/**/*.txt"):
        assert found(tmp_path / name) == ["in/a.txt", "elsewhere/b.txt"]


def test_files_beside_shards_are_named(tmp_path, caplog):
    plant(tmp_path, "train.txt", "latest.txt", "dev/a.txt", "wiki.test.txt")
    plant(tmp_path / "built", ".sharder/lock", "manifest.json", "tokenizer/tokenizer.json", "notes.txt")
    assert len(found(tmp_path)) == 4
    assert f"1 file in one of sharder's output folders: {tmp_path / 'built/notes.txt'}." in caplog.text
    caplog.clear()
    assert found(tmp_path / "built") == ["notes.txt"] and found(tmp_path / "*.test.txt") and not caplog.text


def test_a_git_lfs_pointer_is_no_data(tmp_path):
    plant(tmp_path, "a.parquet", text="version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    with pytest.raises(SharderError, match="a.parquet. Run `git lfs pull`"):
        found(tmp_path)


def test_a_hub_id_must_stand_alone(tmp_path, out):
    from sharder.sources.locate import Names

    with pytest.raises(sharder.UsageError, match="allenai/c4 .* cannot be combined with other sources"):
        sharder.build(Names([str(tmp_path), "allenai/c4"]), out=out)


def test_a_saved_data_set_is_read_as_datasets_reads_it(tmp_path):
    import datasets

    rows = datasets.Dataset.from_dict({"text": ["a", "b"]})
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"n": 1})
    assert len(list(tmp_path.rglob("cache-*.arrow"))) == 2
    train = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"]
    for name in ("saved", "saved/train", ".", "**"):
        assert found(tmp_path / name) == train
    assert found(tmp_path / "saved", split="test") == ["data-00000-of-00001.arrow"]
    with pytest.raises(SharderError, match="no split 'dev'.*train, test"):
        found(tmp_path / "saved", split="dev")
    with pytest.raises(SharderError, match="no split 'test'.*: train"):
        found(plant(tmp_path / "plain", "a.txt"), split="test")
    with pytest.raises(sharder.UsageError, match="--source-split .* apply only to .* the folder of a data set"):
        found(tmp_path / "plain/*.txt", split="test")


CARD = """---
configs:
- config_name: one
  data_files:
  - {split: train, path: [z.jsonl, "one/train*"]}
  - {split: test, path: one/test.jsonl}
- config_name: wrapped
  data_files: z.jsonl
  field: rows
---
"""


def test_a_folder_with_a_card_is_read_as_on_the_hub(tmp_path):
    root = plant(tmp_path / "set", "z.jsonl", "one/train.jsonl", "one/test.jsonl", "copy/train.jsonl")
    plant(root, "README.md", text=CARD)
    assert found(root, config="one") == ["z.jsonl", "one/train.jsonl"]
    assert found(root, config="one", split="test") == ["test.jsonl"]
    with pytest.raises(SharderError, match="several configs.*one, wrapped"):
        found(root)
    with pytest.raises(SharderError, match="sets field='rows'.*does not support"):
        found(root, config="wrapped")


def test_a_stray_file_that_stopped_a_build_can_be_excluded(tmp_path, out, monkeypatch):
    monkeypatch.setattr("sharder.building.plan.SAMPLE_FILES", 1)
    texts, options = make_texts(20), {"out": out, "shard_size": 1000, "val_tokens": 0}
    write_jsonl(tmp_path / "in/a/a.jsonl", texts)
    plant(tmp_path / "in", "b/meta.jsonl", text='{"id": "x"}')
    with pytest.raises(SharderError, match="meta.jsonl.*--exclude"):
        sharder.build(tmp_path / "in", **options)
    assert len(manifest_of(out)["shards"]) > 2
    with pytest.raises(SharderError, match="no longer has"):
        sharder.build(tmp_path / "in", exclude="a.jsonl", **options)
    for _ in range(2):
        assert np.array_equal(tokens_in(sharder.build(tmp_path / "in", exclude="b", **options)), stream_of(texts))


def test_exclude_on_the_hub(c4, out):
    sharder.build("allenai/c4", config="en", exclude="*.00000-*", out=out)
    assert [file["path"] for file in manifest_of(out)["recipe"]["source"]["files"]] == [C4_FILES[1]]
    with pytest.raises(SharderError, match="--exclude was"):
        sharder.build("allenai/c4", config="en", out=out)


@pytest.mark.parametrize("name", ["c", "c/**/*.*"])
def test_what_sharder_wrote_inside_a_source_is_no_part_of_it(tmp_path, monkeypatch, name):
    pytest.importorskip("rustbpe")
    monkeypatch.chdir(tmp_path)
    texts = make_texts(20)
    write_jsonl(tmp_path / "c/a.jsonl", texts)
    cli_here("train-tokenizer", "c", "--vocab-size", 300, "--out", "c/tok")
    sharder.build(name, out="c/first")
    cli_here("export", "c/first", "--format", "olmo", "--out", "c/olmo")
    shutil.copytree("c/first", "c/copy", ignore=shutil.ignore_patterns(".sharder"))
    assert found(name) == ["a.jsonl"]
    assert manifest_of(sharder.build(name, out="second", tokenizer="c/tok"))["total_documents"] == len(texts)


def test_files_that_are_not_read_are_recorded_and_shown(tmp_path, out):
    texts = make_texts(5)
    write_jsonl(tmp_path / "in/web/a.jsonl", texts)
    plant(tmp_path / "in", "web/old/a.jsonl.1")
    plant(tmp_path / "in", ".git/objects/pack/1", *(f"photos/{n:02}.png" for n in range(12)), text="x" * 50_000)
    names = ["old/a.jsonl.1", *(f"{n:02}.png" for n in range(9))]
    expected = {"files": 13, "bytes": 600_001, "names": names, "look_like_most_data": False}
    building = ["build", tmp_path / "in", "--out", out]
    for command in ([*building, "--dry-run"], building, ["info", out]):
        assert json.loads(cli_here(*command, "--json").stdout)["passed_over"] == expected
        assert "Ignored: 13 files, 600 kB (old/a.jsonl.1, 00.png, 01.png and 10 more)." in cli_here(*command).stdout
    assert np.array_equal(tokens_in(out), stream_of(texts))


@pytest.mark.parametrize("name", ["part.jsonl.{}", "part.jsonl.{}.gz", "wiki_0{}", "{}.zip"])
def test_a_source_whose_data_is_mostly_unread_is_refused(tmp_path, out, name):
    texts = make_texts(20)
    for each in ("part.jsonl", name.format(1), name.format(2)):
        write_jsonl(tmp_path / "in" / each, texts)
    advice = "unpack them first" if name.endswith(".zip") else "--as"
    with pytest.raises(SharderError, match=f"Most of the data.* 2 files.*{advice}.*--allow passed-over"):
        sharder.build(tmp_path / "in", out=out)
    assert np.array_equal(tokens_in(sharder.build(tmp_path / "in", out=out, allow="passed-over")), stream_of(texts))
    sharder.build(tmp_path / "in", out=tmp_path / "other", exclude=name.format("*"))


@pytest.mark.parametrize(("name", "advice"), [("README.md", "only if you give that file"), ("a.zip", "unpack")])
def test_as_is_not_suggested_where_it_cannot_help(tmp_path, out, name, advice):
    write_jsonl(tmp_path / "in" / name, ["a"])
    with pytest.raises(SharderError, match=f"Nothing to read.*{advice}") as caught:
        sharder.build(tmp_path / "in", out=out)
    assert "--as" not in str(caught.value)


def test_unread_files_do_not_stop_a_begun_folder(tmp_path, out):
    texts = make_texts(20)
    write_jsonl(tmp_path / "in/part.jsonl", texts)
    sharder.build(tmp_path / "in", out=out, shard_size=1000, max_shards=2)
    write_jsonl(tmp_path / "in/part.jsonl.1", texts * 2)
    assert np.array_equal(tokens_in(sharder.build(tmp_path / "in", out=out, shard_size=1000)), stream_of(texts))
    assert manifest_of(out)["recipe"]["source"]["passed_over"]["names"] == ["part.jsonl.1"]


def test_unread_files_on_the_hub_are_refused_too(hub, tmp_path, out):
    write_jsonl(tmp_path / "in/a.jsonl", ["a"])
    write_jsonl(tmp_path / "in/more/a.jsonl.1", ["b", "c"])
    hub.publish("example/set", tmp_path / "in")
    with pytest.raises(SharderError, match="more/a.jsonl.1.*--allow passed-over"):
        sharder.build("example/set", data_files="**", out=out)
