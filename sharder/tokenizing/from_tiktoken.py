"""Tokenizers that are a list of ranks and a split pattern: tiktoken's own, and any tiktoken.Encoding."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING

from sharder.errors import SharderError, UsageError
from sharder.tokenizing import hub_files
from sharder.tokenizing.tokenizer import (
    END_OF_TEXT,
    GPT2_PATTERN,
    Tokenizer,
    byte_alphabet,
    dump_ranks,
    how_to_choose_delimiter,
    token_id,
)

if TYPE_CHECKING:
    import tiktoken

NAMES = ("gpt2", "r50k_base", "p50k_base", "p50k_edit", "cl100k_base", "o200k_base", "o200k_harmony")
_BOS_NAMES = ("<|bos|>", "<|begin_of_text|>")  # nanochat's, and Llama 3's
_EOS_NAMES = (END_OF_TEXT, "<|eos|>", "<|end_of_text|>")

# tiktoken fetches GPT-2 from a second host. The Hub has the same vocabulary, and honours mirrors and offline caches.
_GPT2_REPO = "openai-community/gpt2"
_GPT2_VOCAB_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"  # as tiktoken pins it


def by_name(name: str, delimiter: str | None) -> Tokenizer:
    if name in ("gpt2", "r50k_base"):
        return _from_ranks(name, _gpt2_ranks(), GPT2_PATTERN, {END_OF_TEXT: 50256}, delimiter)
    from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS

    try:
        found = ENCODING_CONSTRUCTORS[name]()
    except (OSError, ValueError) as error:
        raise SharderError(
            f"tiktoken cannot download {name} ({type(error).__name__}). Check the network, or point "
            "TIKTOKEN_CACHE_DIR at a folder that holds it."
        ) from error
    return _from_ranks(name, found["mergeable_ranks"], found["pat_str"], found["special_tokens"], delimiter)


def from_encoding(encoding: "tiktoken.Encoding", delimiter: str | None) -> Tokenizer:
    """tiktoken's README gives these three attributes as the way to extend an encoding."""
    name = f"the tiktoken.Encoding {encoding.name}"
    return _from_ranks(name, encoding._mergeable_ranks, encoding._pat_str, encoding._special_tokens, delimiter)


def _from_ranks(
    name: str, ranks: dict[bytes, int], pattern: str, special: dict[str, int], delimiter: str | None
) -> Tokenizer:
    vocab_size = max([*ranks.values(), *special.values()]) + 1
    markers = [text for text in (*_BOS_NAMES, *_EOS_NAMES) if text in special]
    if not (delimiter or markers):
        raise UsageError(f"{name} has no token that is known for BOS or EOS. {how_to_choose_delimiter(special)}")
    delimiter = delimiter or markers[0]
    ids = dict(special)
    if delimiter.encode() in ranks:
        ids[delimiter] = ranks[delimiter.encode()]
    chosen = token_id(name, delimiter, ids, vocab_size, "--delimiter")
    texts = [text for text, number in ids.items() if number == chosen]
    texts += [piece.decode(errors="replace") for piece, rank in ranks.items() if rank == chosen]
    return Tokenizer(
        name,
        dump_ranks(ranks),
        pattern,
        vocab_size,
        delimiter=chosen,
        eos=next((special[text] for text in _EOS_NAMES if text in special), None),
        delimiter_text=texts[0] if texts else None,
        markers=tuple(markers),
    )


def _gpt2_ranks() -> dict[bytes, int]:
    from huggingface_hub.constants import HF_HUB_CACHE  # the rest of the package takes 0.4 s to import

    cached = Path(HF_HUB_CACHE).glob(f"models--{_GPT2_REPO.replace('/', '--')}/snapshots/*/vocab.json")
    path = next((each for each in cached if each.is_file()), None) or hub_files.fetch(_GPT2_REPO, "vocab.json")
    data = path.read_bytes() if path else b""
    if hashlib.sha256(data).hexdigest() != _GPT2_VOCAB_SHA256:
        raise SharderError(
            f"{path or _GPT2_REPO} is not GPT-2's vocabulary. Delete it, check HF_ENDPOINT, and run this again."
        )
    to_bytes = {ord(character): byte for byte, character in byte_alphabet().items()}
    vocab = json.loads(data)
    return {word.translate(to_bytes).encode("latin-1"): rank for word, rank in vocab.items() if word != END_OF_TEXT}
