"""The same files give the same documents, or the same refusal, on disk, on the Hub and in a bucket."""

import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import sharder
from sharder import SharderError
from sharder.format.recipe import SourceFile
from sharder.sources.remote_listing import RemoteListing
from sharder.transforms.decontaminate.examples import locate_examples, pinned
from tests.helpers import cli_here, make_texts, manifest_of, stream_of, tokens_in, write_jsonl, write_parquet
from tests.sources.trees import (
    CARD,
    LFS_POINTER,
    delta_table_in,
    outcome,
    plant,
    random_case,
    record,
    saved_in,
    saved_splits_in,
    tokenizer_in,
)

IN_A_BUCKET = pytest.param("bucket", marks=pytest.mark.slow)


def files_below(folder):
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(params=["disk", "hub", IN_A_BUCKET])
def copy_to_place(request):
    """A function that copies a folder to the place, and returns the source argument for the copy."""
    place = None if request.param == "disk" else request.getfixturevalue(request.param)

    def copy(folder):
        if request.param == "hub":
            place.page_size = 1000
            place.publish(f"example/{folder.name}", folder)
            return f"example/{folder.name}"
        if request.param == "bucket":
            for name, path in files_below(folder).items():
                place.put(f"{folder.name}/{name}", path.read_bytes())
            return f"{place.url}/{folder.name}"
        return folder.resolve().as_posix()

    copy.place = request.param
    return copy


@pytest.mark.parametrize("copy_to_place", ["hub", IN_A_BUCKET], indirect=True)
def test_random_trees_give_the_same_files_as_on_disk(copy_to_place, tmp_path):
    seen = Counter()
    for seed in range(250):
        case = random_case(seed)
        if copy_to_place.place == "hub" and not case.is_data_set:
            continue
        folder = plant(tmp_path / f"tree{seed}", case.files)
        expected = outcome(folder.resolve().as_posix(), case.glob, **case.options)
        found = outcome(copy_to_place(folder), case.glob, **case.options)
        sorts_alike = sorted(case.files) == sorted(case.files, key=lambda path: path.split("/"))
        if isinstance(expected, list) and not case.is_data_set and not sorts_alike:
            found, expected = sorted(found), sorted(expected)
        assert found == expected, (seed, case)
        seen[type(expected)] += 1
    assert seen[list] > 50 and seen[str] > 30


def test_a_card_chooses_the_config_and_the_split(copy_to_place, tmp_path):
    names = ["z.jsonl", "clean/a.jsonl", "held/b.jsonl", "raw/train.jsonl", "raw/test.jsonl"]
    source = copy_to_place(plant(tmp_path / "set", {"README.md": CARD} | {name: record(name) for name in names}))
    cases = [
        ({}, ["z.jsonl", "clean/a.jsonl"]),
        ({"source_split": "test"}, ["held/b.jsonl"]),
        ({"config": "raw"}, ["raw/train.jsonl"]),
        ({"data_files": ["held/*", "z.jsonl"]}, ["held/b.jsonl", "z.jsonl"]),
        ({"exclude": "clean/a.jsonl"}, ["z.jsonl"]),
    ]
    for number, (options, read) in enumerate(cases):
        built = sharder.build(source, out=tmp_path / str(number), val_tokens=0, **options)
        assert np.array_equal(tokens_in(built), stream_of(read)), options
    with pytest.raises(SharderError, match="different settings"):
        sharder.build(source, out=tmp_path / "0", config="raw")


def test_a_split_can_be_chosen_without_a_card(copy_to_place, tmp_path):
    source = copy_to_place(plant(tmp_path / "set", dict.fromkeys(["train.jsonl", "dev.jsonl"], record("a"))))
    assert outcome(source, source_split="validation") == ["dev.jsonl"]
    assert outcome(source) == (["train.jsonl"] if copy_to_place.place == "hub" else "--allow held-out")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_tokenizer_is_not_data(copy_to_place, tmp_path, name):
    assert outcome(copy_to_place(plant(tmp_path / "set", {name: "a"} | tokenizer_in("tokenizer/")))) == [name]


def test_a_saved_data_set_gives_its_own_files_in_its_own_order(copy_to_place, tmp_path):
    names = ["data-00001-of-00002.arrow", "data-00000-of-00002.arrow"]
    assert outcome(copy_to_place(plant(tmp_path / "one", saved_in("")))) == names
    source = copy_to_place(plant(tmp_path / "languages", saved_splits_in("", ["en", "fr"])))
    assert "has no split 'train'. Choose one with --source-split: en, fr" in outcome(source)
    assert outcome(source, source_split="fr") == [f"fr/{name}" for name in names]
    source = copy_to_place(plant(tmp_path / "chats", saved_splits_in("", ["train_sft", "valid"])))
    assert outcome(source) == [f"train_sft/{name}" for name in names]
    assert outcome(source, source_split="validation") == [f"valid/{name}" for name in names]


def test_a_repository_that_was_converted_after_it_was_saved_gives_its_new_files(hub, tmp_path):
    files = {"dataset_dict.json": json.dumps({"splits": ["train"]}), "train/a.parquet": "a"}
    hub.publish("example/set", plant(tmp_path, files))
    assert outcome("example/set") == ["train/a.parquet"]


def test_a_table_gives_its_current_files(copy_to_place, tmp_path):
    source = copy_to_place(plant(tmp_path / "table", delta_table_in("") | {"_temporary/0/a.parquet": "a"}))
    assert outcome(source) == ["day=1/new.parquet"]
    if copy_to_place.place != "hub":
        assert outcome(source, "day=1") == ["day=1/new.parquet"]
    assert outcome(copy_to_place(plant(tmp_path / "cleaned", delta_table_in("", 7)))) == "--allow dead-files"
    streamed = plant(tmp_path / "streamed", {"a.json": record("a"), "_spark_metadata/0": "v1"})
    assert outcome(copy_to_place(streamed)) == "--allow dead-files"


@pytest.mark.parametrize("copy_to_place", ["disk", IN_A_BUCKET], indirect=True)
def test_a_git_lfs_pointer_is_refused(copy_to_place, tmp_path):
    assert "Run `git lfs pull`" in outcome(copy_to_place(plant(tmp_path / "set", {"a.txt": LFS_POINTER})))


@pytest.mark.parametrize("copy_to_place", ["disk", IN_A_BUCKET], indirect=True)
def test_only_a_bucket_sorts_by_whole_paths(copy_to_place, tmp_path):
    names = ["en/a.txt", "en-gb/a.txt"]
    found = outcome(copy_to_place(plant(tmp_path / "set", dict.fromkeys(names, "a"))))
    assert found == (names if copy_to_place.place == "disk" else names[::-1])


def test_a_file_can_be_excluded_after_the_build_has_begun(copy_to_place, tmp_path, out):
    texts = make_texts(20)
    write_jsonl(tmp_path / "set/web/a.jsonl", texts)
    write_jsonl(tmp_path / "set/web/b.jsonl", ["b"])
    source, options = copy_to_place(tmp_path / "set"), {"out": out, "shard_size": 1000, "val_tokens": 0}
    sharder.build(source, max_shards=2, **options)
    assert np.array_equal(tokens_in(sharder.build(source, exclude="web/b.jsonl", **options)), stream_of(texts))


@pytest.mark.parametrize("copy_to_place", ["hub", IN_A_BUCKET], indirect=True)
def test_a_begun_folder_keeps_files_that_would_not_be_chosen_now(copy_to_place, tmp_path, out):
    texts, options = make_texts(30), {"out": out, "shard_size": 1000, "val_tokens": 0}
    for number, name in enumerate(["clean/a.jsonl", "raw/b.jsonl", "z.jsonl"]):
        write_jsonl(tmp_path / "set" / name, texts[10 * number : 10 * (number + 1)])
    sharder.build(copy_to_place(tmp_path / "set"), max_shards=2, **options)
    source = copy_to_place(plant(tmp_path / "set", {"README.md": CARD}))
    assert outcome(source) == ["z.jsonl", "clean/a.jsonl"]
    assert "now also has" not in cli_here("resume", out, "--max-shards", 3).stderr
    assert np.array_equal(tokens_in(sharder.build(source, **options)), stream_of(texts))


def test_a_tokenizer_that_decides_the_type_of_a_data_set_stops_only_a_new_build(copy_to_place, tmp_path, out):
    texts, options = make_texts(20), {"out": out, "shard_size": 1000, "val_tokens": 0, "config": "all"}
    folder = plant(tmp_path / "set", {"README.md": CARD})
    write_jsonl(folder / "a.jsonl", texts)
    sharder.build(copy_to_place(folder), max_shards=2, **options)
    source = copy_to_place(plant(folder, {"b.parquet": "b", "c.parquet": "c"} | tokenizer_in("tokenizer/")))
    assert outcome(source, config="all") == "--allow passed-over"
    assert outcome(source, config="all", allow="passed-over") == ["a.jsonl"]
    assert outcome(source, data_files="*.parquet") == ["b.parquet", "c.parquet"]
    assert np.array_equal(tokens_in(sharder.build(source, **options)), stream_of(texts))


def test_a_begun_folder_goes_on_in_a_table_of_json_files(tmp_path, out):
    texts, options = make_texts(20), {"out": out, "shard_size": 1000, "val_tokens": 0}
    sharder.build(write_jsonl(tmp_path / "in/a.json", texts).parent, max_shards=2, **options)
    plant(tmp_path / "in", {"_spark_metadata/0": "v1"})
    assert manifest_of(sharder.build(tmp_path / "in", **options))["total_documents"] == len(texts)


@pytest.mark.parametrize("copy_to_place", ["disk", "hub", IN_A_BUCKET], indirect=True)
def test_a_benchmark_gives_all_its_splits(copy_to_place, tmp_path):
    source = copy_to_place(plant(tmp_path / "set", {"README.md": CARD, "z.jsonl": "z", "held/b.jsonl": "b"}))
    assert {file.path for file in pinned(locate_examples(source)).origin.source.files} >= {"held/b.jsonl", "z.jsonl"}


@pytest.mark.parametrize("copy_to_place", ["disk", "hub", IN_A_BUCKET], indirect=True)
def test_a_benchmark_within_a_folder_gives_all_its_splits(copy_to_place, tmp_path):
    files = {"gsm/README.md": CARD, "gsm/z.jsonl": "z", "gsm/held/b.jsonl": "b"}
    source = pinned(locate_examples(copy_to_place(plant(tmp_path / "all", files)))).origin.source
    assert {file.path.removeprefix("gsm/") for file in source.files} >= {"held/b.jsonl", "z.jsonl"}


def test_an_empty_text_file_is_fine_and_an_empty_parquet_file_is_damage(copy_to_place, tmp_path, out):
    folder = plant(tmp_path / "text", {"a.jsonl": record("a"), "b.jsonl": ""})
    built = sharder.build(copy_to_place(folder), out=out, data_files=["a.jsonl", "b.jsonl"])
    assert np.array_equal(tokens_in(built), stream_of(["a"]))
    write_parquet(plant(tmp_path / "parquet", {"b.parquet": ""}) / "a.parquet", ["a"])
    with pytest.raises(SharderError, match="b.parquet"):
        sharder.build(copy_to_place(tmp_path / "parquet"), out=tmp_path / "other")


def test_a_name_with_brackets_can_be_excluded(copy_to_place, tmp_path):
    folder = plant(
        tmp_path / "set", {"a.jsonl": record("a"), "sub/[x].jsonl": record("x"), "sub/d[1]/y.jsonl": record("y")}
    )
    assert len(outcome(copy_to_place(folder), exclude=["[x].jsonl", "d[1]"])) == 1


@pytest.mark.parametrize("copy_to_place", [IN_A_BUCKET], indirect=True)
def test_an_empty_text_file_in_a_bucket_is_not_taken_for_a_new_file(copy_to_place, tmp_path, out):
    write_jsonl(plant(tmp_path / "set", {"b.jsonl": ""}) / "a.jsonl", make_texts(30))
    sharder.build(copy_to_place(tmp_path / "set"), out=out, shard_size=1000, max_shards=2)
    assert "now also has" not in cli_here("resume", out, "--max-shards", 3).stderr


def test_a_name_that_is_both_a_file_and_a_folder_is_refused():
    """S3 allows such names, but the server of these tests does not."""
    listing = RemoteListing("s3://bucket", open_file=None)
    with pytest.raises(SharderError, match="s3://bucket/a.jsonl is both a file and a folder"):
        listing.add([SourceFile("a.jsonl", 1), SourceFile("a.jsonl/b.jsonl", 1)])


def test_the_hub_is_asked_only_for_the_card_and_the_folders_that_it_names(hub, c4):
    hub.page_size = 1000
    assert len(outcome("allenai/c4", config="en")) == 2
    assert [seen.kind for seen in hub.seen] == ["api", "api", "resolve", "resolve", "api"]


def test_datasets_is_not_imported_for_a_preset_or_for_plain_or_saved_files(hub, tmp_path):
    plant(tmp_path / "in", {"README.md": "# Notes", "a.jsonl": record("a")} | saved_in("saved/"))
    program = f"""
import sys, sharder
from tests.sources.trees import outcome
sharder.fineweb(dry_run=True, workers=1)
assert len(outcome({(tmp_path / "in").as_posix()!r})) == 3
assert "datasets" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}\n{program}"], check=True)
