"""What the names of a source's files tell: the type of each file, and whether the list is probably a mistake.

A file's type comes from its ending or from --as. The input checks find flags that apply to no file, held-out data,
duplicate files, and a source whose unread files hold most of its data.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import PurePosixPath

from sharder import units
from sharder.format.recipe import FileType, GivenType, PassedOver, Reading, Source, SourceFile
from sharder.options import InputProblem
from sharder.terminal import get_logger

log = get_logger(__name__)

_TYPES: dict[str, FileType] = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".md": "text",
}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_CODE = re.compile(
    r"\.(pyi?|[ch](pp|xx)?|cc|cuh?|cs|go|rs|java|kt|scala|swift|[jt]sx?|rb|php|pl|lua|r|jl|hs|ml|lean|sh|sql|html?|css|"
    r"tex|rst)"
)
_ARCHIVE = re.compile(r".*\.(zip|7z|rar|tgz|tar(\.\w+)?)", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(
    r"(readme|license|licence)(\.md|\.txt)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE
)
_TYPES_BY_PREFERENCE: tuple[FileType, ...] = ("parquet", "arrow", "jsonl", "csv", "text", "tsv")
_METADATA = re.compile(r"(.*/)?metadata\.(csv|jsonl|parquet)")  # such a file describes the other files

TEXT_FORMATS: tuple[FileType, ...] = ("text", "jsonl", "csv", "tsv")  # which have an encoding, and may be compressed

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
_LEAST_DUPLICATE_BYTES = 10_000  # smaller files are often alike, and do little harm

_MOST_NAMES = 10
_MOST_NAME_LENGTH = 200
_USUAL_PACKING = 3  # the bytes of text for each byte of a compressed file
_OTHER_DATA_ENDINGS = {".avro", ".jsonlines", ".ldjson", ".log", ".orc", ".parq", ".pq", ".text", ".wet", ".xml"}
# These may follow a data ending, as in a.jsonl.idx, in the name of a file that was derived from the data.
_DERIVED_ENDING = re.compile(r"\.(bin|crc|gif|idx|index|jpe?g|mp[34]|np[yz]|pdf|pkl|png|pt|svg|wav|webp)")
_NAME_OF_A_PART = re.compile(r"[^.]*\d[^.]*|.*\.\d+|x[a-z]{2}")  # such as wiki_00, corpus.001, or xaa from `split`


def _ending(name: str) -> str:
    return name[name.rfind(".") :].lower()


def compression(name: str) -> str | None:
    return _COMPRESSIONS.get(_ending(name))


def unpacked_name(name: str) -> str:
    return name[: name.rfind(".")] if compression(name) else name


def is_code(name: str) -> bool:
    return bool(_CODE.fullmatch(_ending(unpacked_name(name))))


def _is_archive(name: str) -> bool:
    return bool(_ARCHIVE.fullmatch(name))


def file_type(name: str, given: GivenType | None = None) -> FileType | None:
    """Return the type of a file, or None if sharder does not read it. `given` is what --as says."""
    return _type_by_endings(".".join(["file", *name.rsplit(".", 2)[1:]]), given)


@lru_cache(1024)  # a source may have a million files, but few endings
def _type_by_endings(name: str, given: GivenType | None) -> FileType | None:
    if _is_archive(name) and not _ending(name).endswith(tuple(_TYPES)):
        return None
    found = _TYPES.get(_ending(unpacked_name(name)))
    if given == "known or code":
        found = "text" if is_code(name) else found
    elif given and not (given == "text" and found in ("parquet", "arrow")):  # which never are text
        found = given
    return found if found in TEXT_FORMATS or not compression(name) else None


def is_about_the_data(name: str) -> bool:
    """Check for a file that comes with a data set but is no part of its text, such as a README."""
    return bool(_ABOUT_THE_DATA.fullmatch(name.rpartition("/")[2]))


def not_of_the_main_type(paths: Collection[str]) -> set[str]:
    """Return the files that `datasets` leaves out: it reads only the commonest type of file, and no Markdown.

    Files of unknown types are not among them, so that they are reported as unread.
    """
    types = {path: file_type(path) for path in paths}
    markdown = {path for path in paths if path.lower().endswith(".md")}
    counts = Counter(types[path] for path in paths if path not in markdown and not _METADATA.fullmatch(path))
    main = max(_TYPES_BY_PREFERENCE, key=counts.__getitem__)
    if not counts[main]:
        return set()
    kept = (None, "csv", "tsv") if main in ("csv", "tsv") else (None, main)
    return markdown | {path for path in paths if types[path] not in kept}


def warn_of_unread(names: list[str]) -> None:
    if names:
        others = [name for name in names if not is_about_the_data(name)]
        advice = f" {advice_for_unread(others)}" if others else ""
        count = units.plural(len(names), "file")
        log.warning("Passed over %s that sharder does not read as data: %s.%s", count, units.some(names), advice)


def advice_for_unread(names: Sequence[str]) -> str:
    """Return advice on how to get those files read."""
    advice = (
        f"Sharder reads {' '.join(_TYPES)}, and the text formats also as .gz .zst .bz2 .xz. "
        "For any other ending, name the type with --as, such as --as text or --as jsonl."
    )
    if any(_ending(name) in (".npy", ".bin") for name in names):
        return f"Files of tokens need no building: `sharder adopt` takes in their folder. {advice}"
    if any(map(_is_archive, names)):
        return f"It does not look inside tar or zip archives: unpack them first. {advice}"
    return advice


def check_unused_excludes(patterns: Iterable[str]) -> Iterator[InputProblem]:
    for pattern in patterns:
        yield InputProblem("unused-exclude", f"--exclude {pattern} leaves out no file. Correct it, or leave it out.")


def check_unused_flags(source: Source, reading: Reading) -> list[InputProblem]:
    """Find the flags that apply to no file. A flag that only asks for what happens anyway gets a warning."""
    types = {file_type(file.path, reading.file_type) for file in source.files}
    if not source.can_be_read_again:
        types = {None}
    has_records_on_lines = bool(types & {"jsonl", "csv", "tsv"})
    problems = []
    for flag, is_given, applies, purpose, is_harmless in (
        ("--lines", reading.lines, types & {"text"}, "plain text files", has_records_on_lines),
        ("--separator", reading.separator, types & {"text"}, "plain text files", False),
        ("--column", reading.column, types - {"text"}, "files that have columns", reading.column == ("text",)),
        ("--no-quotes", not reading.quotes, types & {"csv", "tsv"}, "CSV and TSV files", True),
        ("--encoding", reading.encoding, types & set(TEXT_FORMATS), "text, JSON, CSV and TSV files", True),
        ("--as", reading.file_type, types - {None}, "files", True),
    ):
        if is_given and not applies:
            message = f"{flag} does nothing here: it is for {purpose}, and this source has none."
            if is_harmless:
                log.warning("%s", message)
            else:
                problems.append(
                    InputProblem("unused-flag", f"{message} Leave it out, or name the files' type with --as.")
                )
    return problems


def check_whole_files(paths: Sequence[str]) -> Iterator[InputProblem]:
    """Refuse text files that would each be one document, although `datasets` reads them line by line."""
    if paths:
        yield InputProblem(
            "whole-files",
            f"Each text file would be one document, where `datasets` reads one a line: {units.some(paths, 3)}. "
            "Add --lines, or --separator.",
        )


def named_as_held_out(paths: Sequence[str]) -> list[str]:
    """Return the paths that have a word such as "test" or "val". A word that all the paths have does not count."""
    words = [set(_HELD_OUT.findall(path.lower())) for path in paths]
    shared = set.intersection(*words) if words else set()
    return [path for path, own in zip(paths, words, strict=True) if own - shared]


def check_held_out(paths: Sequence[str], reading: Reading) -> Iterator[InputProblem]:
    """Find test or validation data beside other data. The paths count from the folder that they share.

    A matching name with "train" is a sure sign. Without that sign, a word such as "test" counts only for a file of many
    documents, because a single document often has such a word in its title.
    """
    named = set(named_as_held_out(paths))
    if len(named) == len(paths):  # test data alone is taken to be meant
        return
    training = {name for path in paths if "train" in path.lower() for name in _plain_names(path)}

    def is_held_out(path: str) -> bool:
        lowered = PurePosixPath(unpacked_name(path.lower()))
        is_text = file_type(path, reading.file_type) == "text"
        is_one_document = is_text and not reading.lines and not reading.separator
        if "tests" in lowered.parts or (is_one_document and lowered.suffix in _CODE_ENDINGS):
            return False
        return (path in named and not is_one_document) or (bool(training) and _has_a_training_twin(path, training))

    if found := [path for path in paths if (training or path in named) and is_held_out(path)]:
        yield InputProblem(
            "held-out",
            f"These are named as test or validation data, and would go into training: {units.some(found)}. "
            "Leave them out with --exclude.",
        )


def _plain_names(path: str) -> list[str]:
    """Return the path and its folders in lower case, without numbers or a file type, in which twins may differ."""
    return list(accumulate(_NUMBER_IN_A_NAME.sub("", _without_type(path.lower())).split("/"), "{}/{}".format))


def _has_a_training_twin(path: str, training: set[str]) -> bool:
    """Check for a pair such as testset.jsonl and trainset.jsonl, test/a.md and train/, or val.txt and train_all.txt."""
    folder, slash, stem = _plain_names(path)[-1].rpartition("/")
    starts = tuple(f"{folder}{slash}train{mark}" for mark in "_-.")
    if stem in _HELD_OUT_WORDS and any(name.startswith(starts) and not is_code(name) for name in training):
        return True
    return any(
        training_word.join(parts) in training
        for name in _plain_names(path)
        for word in _HELD_OUT_WORDS
        if word in name
        for parts in (name.split(word), name.rsplit(word, 1))
        for training_word in ("train", "training")
    )


def check_duplicates(files: Sequence[SourceFile], reading: Reading) -> Iterator[InputProblem]:
    """Find files that look like the same data twice."""
    tables = [file for file in files if file_type(file.path, reading.file_type) != "text"]
    paths = [file.path for file in files]
    groups = [
        *_alike(files, lambda file: unpacked_name(file.path)),
        *_alike(tables, lambda file: _without_type(file.path)),
        *_alike(tables, _content_and_plain_name),
        *_rival_exports(paths),
    ]
    if len(files) > 1 and (caches := [path for path in paths if _CACHE_FILE.fullmatch(path)]):
        groups.append([*caches[:2], "the data set that `datasets` has made it from"])
    if groups:
        shown = units.some(dict.fromkeys(" and ".join(group[:3]) for group in groups), 3)
        yield InputProblem("copies", f"These look like the same data twice: {shown}. Leave one out with --exclude.")


def _alike(files: Iterable[SourceFile], key: Callable[[SourceFile], Hashable]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for file in files:
        groups[key(file)].append(file.path)
    return [paths for paths in groups.values() if len(paths) > 1]


def _without_type(path: str) -> str:
    """Remove the endings that tell a file's type. Another ending, as in part.001, is part of the name."""
    name = unpacked_name(path)
    return name.rpartition(".")[0] if file_type(name) else name


def _content_and_plain_name(file: SourceFile) -> Hashable:
    """Return a key that is the same for `a.jsonl`, `a (1).jsonl` and `backup/a.jsonl`, if their hashes are."""
    if not file.digest or file.size < _LEAST_DUPLICATE_BYTES:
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


def summarize_passed_over(
    read: Sequence[SourceFile], unread: Sequence[SourceFile], on_purpose: Sequence[SourceFile] = ()
) -> PassedOver | None:
    """Sum up the files that are passed over. Those `on_purpose` are known not to be data, such as a table's log."""
    like_data = [file for file in unread if _is_named_like_data(file.path)]
    first = set(like_data)
    files = sorted([*unread, *on_purpose], key=lambda file: (file not in first, -file.size, file.path))
    if not files:
        return None
    return PassedOver(
        files=len(files),
        bytes=sum(file.size for file in files),
        names=tuple(file.path[-_MOST_NAME_LENGTH:] for file in files[:_MOST_NAMES]),
        look_like_most_data=sum(map(_unpacked_bytes, like_data)) > sum(map(_unpacked_bytes, read)),
    )


def check_passed_over(source: Source) -> Iterator[InputProblem]:
    if (passed_over := source.passed_over) and passed_over.look_like_most_data:
        yield InputProblem(
            "passed-over",
            f"Most of the data seems to be in files that would not be read: {passed_over}. Only "
            f"{units.size(source.size)} would be read. {advice_for_unread(passed_over.names)} "
            "If those files are not data, leave them out with --exclude.",
        )


def _is_named_like_data(path: str) -> bool:
    """Tell archives, numbered parts and names such as a.jsonl.1 from images, programs and other files."""
    name = PurePosixPath(path.lower())
    if is_about_the_data(path) or _DERIVED_ENDING.fullmatch(name.suffix):
        return False
    has_data_ending = any(file_type(ending) or ending in _OTHER_DATA_ENDINGS for ending in name.suffixes)
    is_packed = _is_archive(path) or compression(path) is not None
    return has_data_ending or is_packed or bool(_NAME_OF_A_PART.fullmatch(name.name))


def _unpacked_bytes(file: SourceFile) -> int:
    return file.size * (_USUAL_PACKING if compression(file.path) else 1)
