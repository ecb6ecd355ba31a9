"""One row of a source as it is there, with all its columns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from sharder.folder.recipe import Cursor, Recipe
from sharder.sources import local
from sharder.sources.feed import FileFeed, connected
from sharder.sources.readers.text import between_words


@contextmanager
def originals(recipe: Recipe) -> Iterator[Callable[[int, int, Cursor], tuple[dict[str, Any], str]]]:
    """A function from a file, a row and a cursor before them to the row and the file's address."""
    source = recipe.source
    with connected(source) as client:

        @lru_cache(maxsize=1)
        def feed(file: int) -> FileFeed:
            now = source if client else local.confirm(source, range(file, file + 1), trust_ends=True)
            return FileFeed(now, replace(recipe.reading, on_error="skip"), between_words, client)

        def fetch(file: int, row: int, near: Cursor) -> tuple[dict[str, Any], str]:
            opened = feed(file).open(file)
            start = replace(near if near.file == file and row else Cursor(file), row=row)
            stored = feed(file).file(file)
            return opened.record(start), getattr(stored, "url", None) or Path(stored.name).as_uri()

        yield fetch
