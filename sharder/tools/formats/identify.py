"""Which tokenizer and delimiter token files from elsewhere have: as given, as their folder says, or by their look."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self, get_args

import numpy as np

from sharder import terminal, units
from sharder.errors import SharderError
from sharder.folder import files
from sharder.folder.ledger import Ledger
from sharder.folder.manifest import Chosen, Dtype, Manifest
from sharder.folder.published import GPT2_DELIMITER, GPT2_SHA256
from sharder.folder.recipe import JSON_FILE, RANKS_FILE
from sharder.options import TokenFileOptions, allowed_words, as_strings, choice
from sharder.reading.stream import TokenArray
from sharder.safe_text import get_logger
from sharder.tokenizing import loading
from sharder.tokenizing.reference import load_reference
from sharder.tokenizing.settings import special_tokens
from sharder.tokenizing.tokenizer import Tokenizer, load_folder_tokenizer

log = get_logger(__name__)

_GPT2_VOCAB_SIZE = 50257
_LLAMA3_VOCAB_SIZE = 128256
_LLAMA3_BOS = 128000
_LLAMA3_EOS = 128001
_OPENING_TOKENS = 400


@dataclass(frozen=True)
class Known:
    """What the user says of the files."""

    dtype: Dtype | None = None
    files: Path | None = None
    tokenizer: str | None = None
    delimiter: str | None = None
    vocab_size: int | None = None
    exclude: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()

    @classmethod
    def of(cls, options: TokenFileOptions, files: Path | None = None) -> Self:
        return cls(
            choice(options["dtype"], "--dtype", get_args(Dtype)) if options["dtype"] else None,
            files,
            os.fspath(options["tokenizer"]) if options["tokenizer"] else None,
            None if options["delimiter"] is None else str(options["delimiter"]),
            units.parse_optional_count(options["vocab_size"], "--vocab-size", 1),
            as_strings(options["exclude"]),
            allowed_words(options["allow"]),
        )


def identify(
    folder: Path, ids: TokenArray, manifest: Manifest, known: Known, earlier: Ledger | None
) -> Tokenizer | None:
    """Set the manifest's tokenizer, delimiter and vocabulary. `ids` are the first file's first."""
    tokenizer = _given_or_kept(folder, ids, manifest.delimiter_first, known, earlier)
    if tokenizer is None and known.delimiter is not None:
        manifest.delimiter = units.parse_count(known.delimiter, "Without --tokenizer, --delimiter")
    elif tokenizer is None:
        tokenizer = _recognise(ids, manifest)
    if tokenizer:
        manifest.tokenizer, manifest.eos = tokenizer.record(), tokenizer.eos
        manifest.delimiter, manifest.vocab_size = tokenizer.delimiter, tokenizer.vocab_size
        manifest.chosen = Chosen(delimiter=tokenizer.delimiter_text, first_document=_opening(ids, tokenizer))
    manifest.vocab_size = known.vocab_size or manifest.vocab_size
    return tokenizer


def _given_or_kept(
    folder: Path, ids: TokenArray, delimiter_first: bool, known: Known, earlier: Ledger | None
) -> Tokenizer | None:
    if known.tokenizer:
        return loading.load(known.tokenizer, known.delimiter, prefer_eos=not delimiter_first)
    if earlier and earlier.manifest.tokenizer and known.delimiter is None:
        return load_folder_tokenizer(earlier)
    if files.has_hash(folder / RANKS_FILE, GPT2_SHA256):
        return loading.load("gpt2", known.delimiter)
    if (folder / RANKS_FILE).exists():
        log.warning(
            "%s does not say how text is split, so it is not used. Name it with --tokenizer.", folder / RANKS_FILE
        )
    elif (folder / JSON_FILE).exists():
        # The copy does not say which token was the delimiter, but a built folder begins with it.
        special = special_tokens(loading.load(str(folder / JSON_FILE), delimiter="0").settings())
        begins_with_one = delimiter_first and len(ids) and any(token["id"] == ids[0] for token in special)
        delimiter = known.delimiter or (str(ids[0]) if begins_with_one else None)
        return loading.load(str(folder / JSON_FILE), delimiter, prefer_eos=not delimiter_first)
    return None


def _recognise(ids: TokenArray, manifest: Manifest) -> Tokenizer | None:
    """Set the delimiter and the vocabulary if the ids are GPT-2's, or Llama 3's as llm.c writes them."""
    if len(ids) and GPT2_DELIMITER in (ids[0], ids.max()):
        manifest.delimiter = GPT2_DELIMITER
        manifest.vocab_size = _GPT2_VOCAB_SIZE
        try:
            return loading.load("gpt2")
        except SharderError:
            log.warning("These are GPT-2's ids, but its vocabulary could not be downloaded, so `show` will not work.")
    elif (manifest.format, manifest.dtype) == ("llmc", "uint32") and _LLAMA3_BOS in ids:
        manifest.delimiter = _LLAMA3_BOS
        manifest.vocab_size = _LLAMA3_VOCAB_SIZE
        manifest.eos = _LLAMA3_EOS
    return None


def _opening(ids: TokenArray, tokenizer: Tokenizer) -> str:
    first = ids[:_OPENING_TOKENS]
    is_text = (first != tokenizer.delimiter) & (first < tokenizer.vocab_size)
    return terminal.opening_words(load_reference(tokenizer).decode(np.compress(is_text, first).tolist()))
