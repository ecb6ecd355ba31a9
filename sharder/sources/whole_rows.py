"""One row of a source as it is there, with all its columns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

from sharder.folder.recipe import Cursor, Recipe
from sharder.sources.file_feed import FileFeed
from sharder.sources.origins import origin_of


@contextmanager
def open_whole_rows(recipe: Recipe) -> Iterator[Callable[[int, int, Cursor], tuple[dict[str, object], str]]]:
    """A function from a file, a row and a cursor before them to the row and the file's address."""
    origin = origin_of(recipe.source)
    with origin.open_for_text(recipe.reading.for_recorded_rows()) as feed:
        assert isinstance(feed, FileFeed)

        @lru_cache(maxsize=1)
        def confirmed_feed(file: int) -> FileFeed:
            return replace(feed, source=origin.confirm([file], trust_ends=True).source)

        def fetch(file: int, row: int, near: Cursor) -> tuple[dict[str, object], str]:
            if near.file == file and row > 0 and not recipe.reading.shuffle:
                start = replace(near, row=row)  # a text file is then read from the cursor's byte offset
            else:
                start = Cursor(file, row)
            return confirmed_feed(file).open(file).record(start), feed.file(file).url

        yield fetch
