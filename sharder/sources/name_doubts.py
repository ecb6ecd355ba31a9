"""Input checks on the names of a source's files: unused flags, held-out data, and duplicate files."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import PurePosixPath

from sharder.doubts import Doubt
from sharder.folder.recipe import Reading, Source, SourceFile
from sharder.safe_text import get_logger
from sharder.sources import kinds
from sharder.units import some

log = get_logger(__name__)

_HELD_OUT_WORDS = ("test", "testing", "val", "valid", "validation", "dev", "eval", "evaluation", "heldout", "holdout")
_LATIN_LETTER = "[a-z\u00df-\u024f\u0300-\u036f]"  # also with an accent, so that "Valéry" is one word
_HELD_OUT = re.compile(f"(?<!{_LATIN_LETTER})({'|'.join(_HELD_OUT_WORDS)})(?:sets?)?(?!{_LATIN_LETTER})")
_NUMBER_IN_A_NAME = re.compile(r"[-_. ]*\d+([kmb](?![a-z])|-of-\d+(-[0-9a-f]{16})?)?")
_CODE_ENDINGS = {
    *(".c", ".cc", ".cpp", ".cs", ".cu", ".go", ".h", ".ipynb", ".java", ".jl", ".js", ".json", ".kt", ".lua", ".m"),
    *(".php", ".py", ".pyc", ".r", ".rb", ".rs", ".scala", ".sh", ".swift", ".toml", ".ts", ".yaml", ".yml"),
}
_NUMBERED = re.compile(r"(?P<export>.*?)(?P<number>\d+)-of-(?P<total>\d+)(?P<hash>-[0-9a-f]{16})?(?P<rest>.*)")
_COPY_MARK = re.compile(r"( ?\(\d+\)|[ _-]+copy( \d+)?)(?=\.)", re.IGNORECASE)
_CACHE_FILE = re.compile(r"(.*/)?cache-[^/]*\.arrow")
_LEAST_COPY_BYTES = 10_000  # smaller files are often alike, and do little harm


def unused_excludes(patterns: Iterable[str]) -> Iterator[Doubt]:
    for pattern in patterns:
        yield Doubt("unused-exclude", f"--exclude {pattern} leaves out no file. Correct it, or leave it out.")


def unused_flags(source: Source, reading: Reading) -> list[Doubt]:
    """Find the flags that apply to no file. A flag that only asks for what happens anyway gets a warning."""
    types = {kinds.file_type(file.path, reading.file_type) for file in source.files}
    if not source.can_be_read_again:
        types = {None}
    has_records_on_lines = bool(types & {"jsonl", "csv", "tsv"})
    doubts = []
    for flag, is_given, applies, purpose, is_harmless in (
        ("--lines", reading.lines, types & {"text"}, "plain text files", has_records_on_lines),
        ("--separator", reading.separator, types & {"text"}, "plain text files", False),
        ("--column", reading.column, types - {"text"}, "files that have columns", reading.column == ("text",)),
        ("--no-quotes", not reading.quotes, types & {"csv", "tsv"}, "CSV and TSV files", True),
        ("--encoding", reading.encoding, types & set(kinds.TEXT_FORMATS), "text, JSON, CSV and TSV files", True),
        ("--as", reading.file_type, types - {None}, "files", True),
    ):
        if is_given and not applies:
            message = f"{flag} does nothing here: it is for {purpose}, and this source has none."
            if is_harmless:
                log.warning("%s", message)
            else:
                doubts.append(Doubt("unused-flag", f"{message} Leave it out, or name the files' type with --as."))
    return doubts


def whole_files(paths: Sequence[str]) -> Iterator[Doubt]:
    """Refuse text files that would each be one document, although `datasets` reads them line by line."""
    if paths:
        yield Doubt(
            "whole-files",
            f"Each text file would be one document, where `datasets` reads one a line: {some(paths, 3)}. "
            "Add --lines, or --separator.",
        )


def named_as_held_out(paths: Sequence[str]) -> list[str]:
    """Return the paths that have a word such as "test" or "val". A word that all the paths have does not count."""
    words = [set(_HELD_OUT.findall(path.lower())) for path in paths]
    shared = set.intersection(*words) if words else set()
    return [path for path, own in zip(paths, words, strict=True) if own - shared]


def held_out(paths: Sequence[str], reading: Reading) -> Iterator[Doubt]:
    """Find test or validation data beside other data. The paths count from the folder that they share.

    A matching name with "train" is a sure sign. Without that sign, a word such as "test" counts only for a file of many
    documents, because a single document often has such a word in its title.
    """
    named = set(named_as_held_out(paths))
    if len(named) == len(paths):  # test data alone is taken to be meant
        return
    training = {name for path in paths if "train" in path.lower() for name in _plain_names(path)}

    def is_held_out(path: str) -> bool:
        lowered = PurePosixPath(kinds.unpacked_name(path.lower()))
        is_text = kinds.file_type(path, reading.file_type) == "text"
        is_one_document = is_text and not reading.lines and not reading.separator
        if "tests" in lowered.parts or (is_one_document and lowered.suffix in _CODE_ENDINGS):
            return False
        return (path in named and not is_one_document) or (bool(training) and _has_a_training_twin(path, training))

    if found := [path for path in paths if (training or path in named) and is_held_out(path)]:
        yield Doubt(
            "held-out",
            f"These are named as test or validation data, and would go into training: {some(found)}. "
            "Leave them out with --exclude.",
        )


def _plain_names(path: str) -> list[str]:
    """Return the path and its folders in lower case, without numbers or a file type, in which twins may differ."""
    return list(accumulate(_NUMBER_IN_A_NAME.sub("", _without_type(path.lower())).split("/"), "{}/{}".format))


def _has_a_training_twin(path: str, training: set[str]) -> bool:
    """Check for a pair such as testset.jsonl and trainset.jsonl, test/a.md and train/, or val.txt and train_all.txt."""
    folder, slash, stem = _plain_names(path)[-1].rpartition("/")
    starts = tuple(f"{folder}{slash}train{mark}" for mark in "_-.")
    if stem in _HELD_OUT_WORDS and any(name.startswith(starts) and not kinds.is_code(name) for name in training):
        return True
    return any(
        training_word.join(parts) in training
        for name in _plain_names(path)
        for word in _HELD_OUT_WORDS
        if word in name
        for parts in (name.split(word), name.rsplit(word, 1))
        for training_word in ("train", "training")
    )


def copies(files: Sequence[SourceFile], reading: Reading) -> Iterator[Doubt]:
    """Find files that look like the same data twice."""
    tables = [file for file in files if kinds.file_type(file.path, reading.file_type) != "text"]
    paths = [file.path for file in files]
    groups = [
        *_alike(files, lambda file: kinds.unpacked_name(file.path)),
        *_alike(tables, lambda file: _without_type(file.path)),
        *_alike(tables, _content_and_plain_name),
        *_rival_exports(paths),
    ]
    if len(files) > 1 and (caches := [path for path in paths if _CACHE_FILE.fullmatch(path)]):
        groups.append([*caches[:2], "the data set that `datasets` has made it from"])
    if groups:
        shown = some(dict.fromkeys(" and ".join(group[:3]) for group in groups), 3)
        yield Doubt("copies", f"These look like the same data twice: {shown}. Leave one out with --exclude.")


def _alike(files: Iterable[SourceFile], key: Callable[[SourceFile], Hashable]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for file in files:
        groups[key(file)].append(file.path)
    return [paths for paths in groups.values() if len(paths) > 1]


def _without_type(path: str) -> str:
    """Remove the endings that tell a file's type. Another ending, as in part.001, is part of the name."""
    name = kinds.unpacked_name(path)
    return name.rpartition(".")[0] if kinds.file_type(name) else name


def _content_and_plain_name(file: SourceFile) -> Hashable:
    """Return a key that is the same for `a.jsonl`, `a (1).jsonl` and `backup/a.jsonl`, if their hashes are."""
    if not file.digest or file.size < _LEAST_COPY_BYTES:
        return file.path
    return file.digest, file.size, _COPY_MARK.sub("", PurePosixPath(file.path).name)


def _rival_exports(paths: Iterable[str]) -> Iterator[list[str]]:
    """Yield groups of files whose -of-N differ, or that differ only in the hash that `datasets` once added."""
    by_total: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    by_number: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for path in paths:
        if match := _NUMBERED.fullmatch(path):
            by_total[match["export"], _without_type(match["rest"])].setdefault(int(match["total"]), path)
            by_number[match.group("export", "number", "total", "rest")].append(path)
    yield from (list(totals.values()) for totals in by_total.values() if len(totals) > 1)
    yield from (alike for alike in by_number.values() if len(alike) > 1)
