"""Describe a tokenizer as plain data, which workers can load and a shard folder can store.

The `Tokenizer` class is that description. This module also writes and loads the saved tokenizer of a shard folder,
together with a tokenizer_config.json that tells transformers the role of each special token. The functions at the end
of the module read the parts of a tokenizer.json.
"""

import binascii
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from sharder.errors import DamagedError, SharderError, UsageError
from sharder.folder import files
from sharder.folder.state import FolderState
from sharder.format.manifest import Dtype, Manifest
from sharder.format.recipe import TokenizerRecord
from sharder.paths import quoted
from sharder.units import some

Stage = Mapping[str, object]  # A Stage is one step of a normalizer, a pre-tokenizer or a decoder.

SPACE_MARK = "\u2581"  # SentencePiece writes a space as this character.

# These are tiktoken's split patterns. SCHEMES gives gigatoken's name for each pattern.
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
IN_BRACKETS = re.compile(r"<.+>|\[.+\]")  # Special tokens usually look like <s> or [CLS].

CONFIG_NAME = "tokenizer_config.json"


class AddedToken(TypedDict):
    id: int
    content: str
    special: NotRequired[bool]
    normalized: NotRequired[bool]
    single_word: NotRequired[bool]
    lstrip: NotRequired[bool]
    rstrip: NotRequired[bool]


class Model(TypedDict):
    vocab: dict[str, int] | list[list[str | float]]  # A Unigram model has a list of [piece, score] pairs.
    merges: NotRequired[list[object]]
    unk_token: NotRequired[str | None]
    dropout: NotRequired[float | None]
    byte_fallback: NotRequired[bool]
    ignore_merges: NotRequired[bool]
    continuing_subword_prefix: NotRequired[str | None]
    end_of_word_suffix: NotRequired[str | None]


class TokenizerJson(TypedDict):
    model: Model
    added_tokens: list[AddedToken]
    normalizer: NotRequired[Stage | None]
    pre_tokenizer: NotRequired[Stage | None]
    decoder: NotRequired[Stage | None]
    piece_normalizer: NotRequired[Stage | None]


@dataclass(frozen=True)
class Tokenizer:
    """Hold everything that is needed to convert any text into the token stream."""

    name: str
    data: bytes = field(repr=False)  # The data is a tokenizer.json, or tiktoken's list of ranks if `pattern` is set.
    pattern: str | None
    vocab_size: int  # This is the highest id plus one.
    delimiter: int
    # The remaining fields do not affect any token id.
    eos: int | None = field(default=None, compare=False)
    delimiter_text: str | None = field(default=None, compare=False)
    markers: tuple[str, ...] = field(default=(), compare=False)  # These are the texts of the BOS and EOS tokens.

    @property
    def dtype(self) -> Dtype:
        return "uint16" if self.vocab_size <= 1 << 16 else "uint32"

    def record(self) -> TokenizerRecord:
        """Return the record that identifies this tokenizer in a manifest."""
        return TokenizerRecord(self.name, hashlib.sha256(self.data).hexdigest(), self.pattern)

    def ranks(self) -> dict[bytes, int]:
        """Parse tiktoken's list of ranks into a mapping from each token's bytes to its id."""
        words = self.data.split()
        return dict(zip(map(binascii.a2b_base64, words[::2]), map(int, words[1::2]), strict=True))

    def settings(self) -> TokenizerJson:
        """Parse the tokenizer.json. Each call returns a new object, which the caller may modify."""
        return _parse_settings(self.data)


def find_token_id(token: str, ids: Mapping[str, int], vocab_size: int) -> int | None:
    """Return the id of a token that is given as text or as an id, or None if it is not in the vocabulary."""
    found = int(token) if token.isdecimal() else ids.get(token)
    if found is None or found >= vocab_size:
        return None
    return found


def token_id(name: str, token: str, ids: Mapping[str, int], vocab_size: int, flag: str) -> int:
    """Return the id of the token that a flag gives as text or as an id. Raise UsageError for an unknown token.

    The error message uses `name` for the tokenizer and `flag` for the flag.
    """
    found = find_token_id(token, ids, vocab_size)
    if found is None:
        raise UsageError(
            f"{token!r} is not a token of {name}. Set {flag} to the text of one token, or to an id below "
            f"{vocab_size:,}."
        )
    return found


def how_to_choose_delimiter(special: Iterable[str]) -> str:
    """Return the advice for an error about a tokenizer that has no default delimiter."""
    return (
        "Use --delimiter to choose the token that goes before each document, as text or as an id. The tokenizer's "
        f"special tokens are: {some(special, 6) or 'none'}."
    )


def dump_ranks(ranks: dict[bytes, int]) -> bytes:
    """Serialize ranks in tiktoken's file format, which has one Base64 token and its id on each line."""
    in_order = sorted(ranks, key=ranks.__getitem__)
    return b"".join([b"%s %d\n" % (binascii.b2a_base64(token, newline=False), ranks[token]) for token in in_order])


def byte_alphabet() -> dict[int, str]:
    """Return the printable character that represents each byte in a byte-level vocabulary."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: chr(byte) for byte in printable} | {byte: chr(256 + at) for at, byte in enumerate(others)}


def load_folder_tokenizer(folder_state: FolderState) -> Tokenizer:
    """Load the saved tokenizer of a shard folder, and check it against the hash in the manifest."""
    folder, manifest = folder_state.folder, folder_state.manifest
    record = manifest.tokenizer
    if record is None:
        raise SharderError(
            f"The tokenizer of {folder} is unknown. Run: sharder adopt {quoted(folder)} --tokenizer NAME"
        )
    path = folder / record.file
    tokenizer = as_in_folder(manifest, path.read_bytes() if path.is_file() else b"")
    if tokenizer.record() != record:
        raise DamagedError(f"{path} is missing or has been modified. {folder_state.remedy}")
    return tokenizer


def as_in_folder(manifest: Manifest, data: bytes) -> Tokenizer:
    """Create a Tokenizer from the bytes of a tokenizer file and the settings in a folder's manifest."""
    record, text = manifest.tokenizer, _delimiter_text(manifest)
    assert record
    vocab_size, delimiter = manifest.vocab_size or 0, manifest.delimiter or 0
    markers = (text,) if text and IN_BRACKETS.fullmatch(text) else ()
    return Tokenizer(record.name, data, record.pattern, vocab_size, delimiter, manifest.eos, text, markers)


def _delimiter_text(manifest: Manifest) -> str | None:
    """Return the text of the folder's delimiter, or None if only its id is known.

    The text must come from the manifest for a list of ranks, because that list contains no special tokens.
    """
    if manifest.chosen and manifest.chosen.delimiter:
        return manifest.chosen.delimiter
    given = manifest.recipe.delimiter if manifest.recipe else None
    if given is None:
        return END_OF_TEXT
    return None if given.isdecimal() else given


def config_text(special: Sequence[str], bos: str | None, eos: str | None) -> bytes:
    """Return the content of a tokenizer_config.json that tells transformers the roles of the special tokens."""
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": bos,
        "eos_token": eos,
        "clean_up_tokenization_spaces": False,  # The clean-up is off so that any text decodes back to itself.
    }
    for text in special:
        if (role := text.strip("<>[]|").lower()) in ("pad", "unk", "mask", "cls", "sep"):
            config[f"{role}_token"] = text
    return json.dumps(config, ensure_ascii=False).encode() + b"\n"


def keep_tokenizer_copy(folder: Path, tokenizer: Tokenizer, over_damage: bool = False) -> None:
    """Save the tokenizer in a shard folder. With `over_damage`, replace a damaged file that sharder wrote.

    For a tokenizer.json, also write a tokenizer_config.json that names the delimiter as the BOS token, unless the
    folder already has either file.
    """
    record = tokenizer.record()
    config_name = str(Path(record.file).with_name(CONFIG_NAME))
    if tokenizer.pattern is None and not any((folder / name).exists() for name in (record.file, config_name)):
        special = {token["id"]: token["content"] for token in special_tokens(tokenizer.settings())}
        eos = None if tokenizer.eos is None else special.get(tokenizer.eos)
        files.write_whole(folder, config_name, config_text([*special.values()], special.get(tokenizer.delimiter), eos))
    files.keep_tokenizer_file(folder, record, tokenizer.data, over_damage)


def _parse_settings(data: bytes) -> TokenizerJson:
    """Parse a tokenizer.json, and turn off truncation, padding and dropout, which would change a document's ids."""
    settings = json.loads(data) | {"truncation": None, "padding": None}
    settings["added_tokens"] = settings.get("added_tokens") or []
    if settings["model"].get("dropout"):
        settings["model"]["dropout"] = None
    return cast(TokenizerJson, settings)


def piece_ids(settings: TokenizerJson) -> dict[str, int]:
    """Return the id of each piece in the model's own vocabulary, which excludes the added tokens."""
    vocab = settings["model"]["vocab"]
    if isinstance(vocab, dict):
        return dict(vocab)
    return {str(entry[0]): number for number, entry in enumerate(vocab)}


def all_ids(settings: TokenizerJson) -> dict[str, int]:
    """Return the id of each token, including the added tokens."""
    return piece_ids(settings) | {token["content"]: token["id"] for token in settings.get("added_tokens") or []}


def normalizers(settings: TokenizerJson) -> list[Stage]:
    return _flattened(settings.get("normalizer"), "normalizers")


def pre_tokenizers(settings: TokenizerJson) -> list[Stage]:
    return _flattened(settings.get("pre_tokenizer"), "pretokenizers")


def decoders(settings: TokenizerJson) -> list[Stage]:
    return _flattened(settings.get("decoder"), "decoders")


def _flattened(step: Stage | None, key: str) -> list[Stage]:
    """Return the steps of a stage as a flat list, with each nested Sequence expanded."""
    if not step:
        return []
    if step["type"] == "Sequence":
        return [each for inner in cast(list[Stage], step[key]) for each in _flattened(inner, key)]
    return [step]


def special_tokens(settings: TokenizerJson) -> list[AddedToken]:
    """Return the added tokens that are special. sharder never matches these tokens in a document's text."""
    return [token for token in settings["added_tokens"] if token.get("special")]


def ordinary_tokens(settings: TokenizerJson) -> list[AddedToken]:
    """Return the added tokens that are not special. The tokenizer matches these before it splits the text."""
    return [token for token in settings["added_tokens"] if not token.get("special")]


def plain_token(number: int, content: str) -> AddedToken:
    """Create an added token that is not special and that matches anywhere in the text."""
    return AddedToken(
        id=number, content=content, special=False, normalized=False, single_word=False, lstrip=False, rstrip=False
    )
