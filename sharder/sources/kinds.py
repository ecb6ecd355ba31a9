"""Telling the type of a file from its name, or from --as."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache

from sharder.folder.recipe import FileType, GivenType
from sharder.safe_text import get_logger
from sharder.units import plural, some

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


def _ending(name: str) -> str:
    return name[name.rfind(".") :].lower()


def compression(name: str) -> str | None:
    return _COMPRESSIONS.get(_ending(name))


def unpacked_name(name: str) -> str:
    return name[: name.rfind(".")] if compression(name) else name


def is_code(name: str) -> bool:
    return bool(_CODE.fullmatch(_ending(unpacked_name(name))))


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.fullmatch(name))


def file_type(name: str, given: GivenType | None = None) -> FileType | None:
    """Return the type of a file, or None if sharder does not read it. `given` is what --as says."""
    return _type_by_endings(".".join(["file", *name.rsplit(".", 2)[1:]]), given)


@lru_cache(1024)  # a source may have a million files, but few endings
def _type_by_endings(name: str, given: GivenType | None) -> FileType | None:
    if is_archive(name) and not _ending(name).endswith(tuple(_TYPES)):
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
        count = plural(len(names), "file")
        log.warning("Passed over %s that sharder does not read as data: %s.%s", count, some(names), advice)


def advice_for_unread(names: Sequence[str]) -> str:
    """Return advice on how to get those files read."""
    advice = (
        f"Sharder reads {' '.join(_TYPES)}, and the text formats also as .gz .zst .bz2 .xz. "
        "For any other ending, name the type with --as, such as --as text or --as jsonl."
    )
    if any(_ending(name) in (".npy", ".bin") for name in names):
        return f"Files of tokens need no building: `sharder adopt` takes in their folder. {advice}"
    if any(map(is_archive, names)):
        return f"It does not look inside tar or zip archives: unpack them first. {advice}"
    return advice
