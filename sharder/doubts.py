"""Input that is probably not what its user means. It is refused, unless --allow names that kind of doubt."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from sharder.errors import SharderError

# docs/sources.md says what each stands for.
Word = Literal[
    "addresses",
    "binary",
    "changed-files",
    "copies",
    "dead-files",
    "held-out",
    "large-pages",
    "lost-text",
    "not-tokens",
    "open-quote",
    "passed-over",
    "quoted-rows",
    "several-columns",
    "several-folders",
    "short-column",
    "special-text",
    "stray-column",
    "touched-source",
    "unused-exclude",
    "unused-flag",
    "whole-files",
    "zeros",
]
WORDS: tuple[Word, ...] = get_args(Word)


@dataclass(frozen=True)
class Doubt:
    word: Word
    message: str  # the cause, and what to do if it is not meant

    def __str__(self) -> str:
        return f"{self.message} If it is meant, add --allow {self.word}."


def refuse(doubts: Iterable[Doubt], allowed: Collection[str]) -> None:
    """All that are not allowed go into one error, so that one more run can settle them."""
    if left := [doubt for doubt in doubts if doubt.word not in allowed]:
        raise SharderError("\n".join(map(str, left)))
