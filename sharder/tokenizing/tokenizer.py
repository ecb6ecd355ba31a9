"""A tokenizer as plain data, which workers load and a folder keeps."""

import binascii
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from sharder.errors import DamagedError, SharderError, UsageError
from sharder.folder.ledger import Ledger
from sharder.folder.manifest import Dtype, Manifest
from sharder.folder.recipe import TokenizerRecord
from sharder.paths import quoted
from sharder.tokenizing.settings import TokenizerJson, parse
from sharder.units import some

# tiktoken's split patterns, and gigatoken's name for each.
GPT2_PATTERN = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""
CL100K_PATTERN = (
    r"""'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|"""
    r"""\s++$|\s*[\r\n]|\s+(?!\S)|\s"""
)
O200K_PATTERN = (
    r"""[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"""
    r"""[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"""
    r"""\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"""
)
SCHEMES = {GPT2_PATTERN: "gpt2", CL100K_PATTERN: "gpt4", O200K_PATTERN: "o200k"}
END_OF_TEXT = "<|endoftext|>"
IN_BRACKETS = re.compile(r"<.+>|\[.+\]")  # as special tokens are


@dataclass(frozen=True)
class Tokenizer:
    """All that is needed to make the token stream of any text."""

    name: str
    data: bytes = field(repr=False)  # a tokenizer.json, or with a pattern tiktoken's list of ranks
    pattern: str | None
    vocab_size: int  # the highest id plus one
    delimiter: int
    # These change no id.
    eos: int | None = field(default=None, compare=False)
    delimiter_text: str | None = field(default=None, compare=False)
    markers: tuple[str, ...] = field(default=(), compare=False)  # the texts of BOS and EOS

    @property
    def dtype(self) -> Dtype:
        return "uint16" if self.vocab_size <= 1 << 16 else "uint32"

    def record(self) -> TokenizerRecord:
        return TokenizerRecord(self.name, hashlib.sha256(self.data).hexdigest(), self.pattern)

    def ranks(self) -> dict[bytes, int]:
        words = self.data.split()
        return dict(zip(map(binascii.a2b_base64, words[::2]), map(int, words[1::2]), strict=True))

    def settings(self) -> TokenizerJson:
        """A fresh copy of the tokenizer.json, which the caller may change."""
        return parse(self.data)


def find_token_id(token: str, ids: Mapping[str, int], vocab_size: int) -> int | None:
    """The id of a token that is given by its text or id, or None if the vocabulary has no such token."""
    found = int(token) if token.isdecimal() else ids.get(token)
    if found is None or found >= vocab_size:
        return None
    return found


def token_id(name: str, token: str, ids: Mapping[str, int], vocab_size: int, flag: str) -> int:
    """The id of a token that a flag gives by its text or id. `name` is the tokenizer's, for the error."""
    found = find_token_id(token, ids, vocab_size)
    if found is None:
        raise UsageError(f"{token!r} is no token of {name}. Give {flag} one token, or an id below {vocab_size:,}.")
    return found


def how_to_choose_delimiter(special: Iterable[str]) -> str:
    return (
        "Choose the token to put before each document with --delimiter, by text or id. Its special tokens are: "
        f"{some(special, 6) or 'none'}."
    )


def dump_ranks(ranks: dict[bytes, int]) -> bytes:
    in_order = sorted(ranks, key=ranks.__getitem__)
    return b"".join([b"%s %d\n" % (binascii.b2a_base64(token, newline=False), ranks[token]) for token in in_order])


def byte_alphabet() -> dict[int, str]:
    """The printable character that stands for each byte in a byte-level vocabulary."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: chr(byte) for byte in printable} | {byte: chr(256 + at) for at, byte in enumerate(others)}


def load_folder_tokenizer(ledger: Ledger) -> Tokenizer:
    """The copy that a folder keeps of its tokenizer."""
    folder, manifest = ledger.folder, ledger.manifest
    record = manifest.tokenizer
    if record is None:
        raise SharderError(
            f"The tokenizer of {folder} is unknown. Run: sharder adopt {quoted(folder)} --tokenizer NAME"
        )
    path = folder / record.file
    tokenizer = as_in_folder(manifest, path.read_bytes() if path.is_file() else b"")
    if tokenizer.record() != record:
        raise DamagedError(f"{path} is missing or altered. {ledger.remedy}")
    return tokenizer


def as_in_folder(manifest: Manifest, data: bytes) -> Tokenizer:
    record, text = manifest.tokenizer, _delimiter_text(manifest)
    assert record
    vocab_size, delimiter = manifest.vocab_size or 0, manifest.delimiter or 0
    markers = (text,) if text and IN_BRACKETS.fullmatch(text) else ()
    return Tokenizer(record.name, data, record.pattern, vocab_size, delimiter, manifest.eos, text, markers)


def _delimiter_text(manifest: Manifest) -> str | None:
    """It matters for a list of ranks, which holds no special tokens."""
    if manifest.chosen and manifest.chosen.delimiter:
        return manifest.chosen.delimiter
    given = manifest.recipe.delimiter if manifest.recipe else None
    if given is None:
        return END_OF_TEXT
    return None if given.isdecimal() else given
