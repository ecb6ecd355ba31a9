"""Random trees of source files with the flags to read them by, and the outcome of choosing among the files."""

import json
import random
import re
from dataclasses import dataclass

from sharder import SharderError
from sharder.options import SourceOptions, check_options
from sharder.sources.arguments import parse_reading, parse_selection
from sharder.sources.locate import Names, locate

CARD = """---
configs:
- config_name: clean
  default: true
  data_files:
  - {split: train, path: [z.jsonl, "clean/**"]}
  - {split: test, path: "held/*"}
- config_name: raw
  data_dir: raw
- config_name: all
  data_files: "**"
---
"""
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
_FOLDERS = ["", "", "clean/", "clean/", "raw/", "raw/2024/", "held/", "train/", "é b/", ".cache/", "_temporary/0/"]
_USUAL_NAMES = ["a.jsonl", "b.jsonl", "B.json", "c[1].jsonl", "train.jsonl", "part-0.parquet", "part-1.parquet"]
_ODD_NAMES = [
    "test.jsonl",
    "a.jsonl.gz",
    "book.txt",
    "README.md",
    "LICENSE",
    ".a.jsonl",
    "photo.png",
    "a.csv",
    "raw.md",
]
_GLOBS = ["*", "**", "**/*", "*/*.jsonl", "**/*.parquet", "clean", "[cr]*/**/*.json*", "*/.a.jsonl", "table/day=1"]
_FLAGS = {
    "config": ["clean", "raw", "all", "default", "none"],
    "source_split": ["train", "test", "validation"],
    "data_files": ["**", "**/*.jsonl", "clean/**", "z.jsonl"],
    "exclude": ["a.jsonl", "*.parquet", "raw", "clean/b.jsonl", "**/test.*", "*"],
    "file_type": ["jsonl", "text"],
    "allow": [["held-out", "copies", "unused-exclude", "whole-files"]] * 3,
}


def record(text):
    return json.dumps({"text": text}) + "\n"


def tokenizer_in(folder):
    names = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "merges.txt")
    return {folder + name: "{}" for name in names}


def saved_in(folder):
    """The files of `save_to_disk`, in an order that sorting would not give, and a file that `map` has left."""
    names = ["data-00001-of-00002.arrow", "data-00000-of-00002.arrow"]
    state = json.dumps({"_data_files": [{"filename": name} for name in names]})
    others = {f"{folder}state.json": state, f"{folder}dataset_info.json": "{}"}
    return others | {folder + name: folder + name for name in (*names, "cache-0f.arrow")}


def saved_splits_in(folder, splits):
    files = {f"{folder}dataset_dict.json": json.dumps({"splits": splits})}
    return files | {name: text for split in splits for name, text in saved_in(f"{folder}{split}/").items()}


def delta_table_in(folder, first_commit=0):
    old, new = ({"path": f"day=1/{name}.parquet"} for name in ("old", "new"))
    commits = [[{"add": old}], [{"remove": old}, {"add": new}], [{"commitInfo": {}}]]
    files = {folder + each["path"]: each["path"] for each in (old, new)}
    for number, actions in enumerate(commits, first_commit):
        files[f"{folder}_delta_log/{number:020}.json"] = "".join(json.dumps(action) + "\n" for action in actions)
    return files


@dataclass
class Case:
    files: dict  # the text of each file, by its path
    options: dict
    glob: str
    is_data_set: bool  # whether the whole tree is read as one data set on disk, as it always is on the Hub


def random_case(seed):
    rng = random.Random(seed)
    names = [rng.choice(_USUAL_NAMES if rng.random() < 0.75 else _ODD_NAMES) for _ in range(rng.randint(2, 9))]
    files = {path: record(path) for path in ("z.jsonl", *(rng.choice(_FOLDERS) + name for name in names))}
    kind = rng.choice(["plain", "plain", "card", "card", "card", "saved", "splits", "nested"])
    is_only_saved = kind in ("saved", "splits") and rng.random() < 0.7
    shards = {"shards/manifest.json": "{}", "shards/index/0.npy": "0", "shards/a_000000.npy": "0"}
    for chance, more in [
        (0.3, tokenizer_in(rng.choice(["", "tokenizer/", "clean/tok/"]))),
        (0.15, shards | {"shards/.sharder/local.json": "{}", "shards/notes.txt": "Notes"}),
        (0.2, delta_table_in("table/", first_commit=rng.choice([0, 0, 7]))),
        (0.05, {"ice/data/a.parquet": "a", "ice/metadata/v1.metadata.json": "{}"}),
        (0.05, {"stream/a.json": "a", "stream/_spark_metadata/0": "v1"}),
        (0.05, {"clean/twice.jsonl": record("a" * 20_000), "clean/twice (1).jsonl": record("a" * 20_000)}),
    ]:
        files |= more if rng.random() < chance else {}
    if is_only_saved:
        files = {"README.md": "# Notes"} | (tokenizer_in("tokenizer/") if rng.random() < 0.5 else {})
    files |= {
        "plain": {},
        "card": {"README.md": CARD},
        "saved": saved_in(""),
        "splits": saved_splits_in("", rng.choice([["train", "test"], ["valid", "train_sft"], ["en", "fr"]])),
        "nested": saved_splits_in("saved/", ["train", "test"]) | {"set/README.md": CARD, "set/z.jsonl": record("z")},
    }[kind]
    options = {flag: rng.choice(values) for flag, values in _FLAGS.items() if rng.random() < 0.06 * len(values)}
    if "data_files" in options and rng.random() < 0.5:
        del options["data_files"]
    glob = rng.choice(_GLOBS) if rng.random() < 0.3 else ""
    if glob and rng.random() < 0.9:
        options = {flag: value for flag, value in options.items() if flag in ("exclude", "file_type", "allow")}
    has_flags = "data_files" in options or (kind == "plain" and bool({"config", "source_split"} & options.keys()))
    return Case(files, options, glob, not glob and (has_flags or is_only_saved or kind == "card"))


def plant(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def outcome(top, glob="", **options):
    """Return the paths below `top` of the files that a new build would read, or the reason for its refusal."""
    options = check_options(SourceOptions, options)
    reading = parse_reading(options)
    try:
        origin = locate(Names([f"{top}/{glob}" if glob else top]), parse_selection(options), reading, None)
        origin = origin.pin(None, reading)
        origin.run_input_checks(reading)
    except SharderError as error:
        said = str(error).replace("\\", "/").replace(top, "TOP")
        if re.match("No file or folder matches|There are no files at", said):
            return "no match"
        if said.startswith("Nothing to read"):  # the files that it names come in the order of the place's listing
            return " ".join(said.partition(". ")[2].split()[:2])
        return " ".join(re.findall(r"--allow [\w-]+", said)) or said
    return [f"{origin.source.root}/{file.path}".removeprefix(f"{top}/") for file in origin.source.files]
