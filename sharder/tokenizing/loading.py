"""From what --tokenizer names to a Tokenizer: a tiktoken encoding, a Hub model, or a local file or folder."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sharder.errors import SharderError, UsageError
from sharder.tokenizing.tokenizer import GPT2_PATTERN, Tokenizer, byte_alphabet, dump_ranks
from sharder.units import refuse_address, some

# tiktoken fetches GPT-2 from a second host. The Hub has the same vocabulary, and honours mirrors and offline caches.
_GPT2_REPO = "openai-community/gpt2"
_GPT2_VOCAB_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"  # as tiktoken pins it
_END_OF_TEXT = "<|endoftext|>"
TIKTOKEN_NAMES = ("gpt2", "r50k_base", "p50k_base", "p50k_edit", "cl100k_base", "o200k_base", "o200k_harmony")


def is_local(name: str) -> bool:
    return name not in TIKTOKEN_NAMES and Path(name).expanduser().exists()


def local_sha256(name: str) -> str | None:
    """The hash that a folder would record for a local tokenizer, or None if the name is no local one."""
    if not is_local(name):
        return None
    data = _local_file(name).read_bytes()
    with suppress(ValueError):  # it is then no folder's tokenizer, and loading it says why
        data = _as_utf8(data)
    return hashlib.sha256(data).hexdigest()


def _local_file(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise SharderError(f"{file.parent} has no tokenizer.json. Write one with transformers' save_pretrained.")
    return file


def _as_utf8(data: bytes) -> bytes:
    return data.decode(json.detect_encoding(data)).encode()


def load(name: str, delimiter: str | None = None, prefer_eos: bool = False) -> Tokenizer:
    roles = ("eos", "bos") if prefer_eos else ("bos", "eos")
    if name in TIKTOKEN_NAMES:
        return _from_tiktoken(name, delimiter)
    if is_local(name):
        path, file = Path(name).expanduser().absolute(), _local_file(name)
        return _from_json(str(path), file.read_bytes(), file.with_name, delimiter, roles)
    refuse_address(name, "Download the tokenizer.json, or give --tokenizer a Hub model's id as owner/name.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or name.endswith(".json"):
        raise UsageError(f"There is no tokenizer at {name}. Give a tokenizer.json, its folder, or a Hub model id.")
    return _from_json(
        name, _hub_file(name, "tokenizer.json").read_bytes(), lambda file: _hub_file(name, file), delimiter, roles
    )


def _hub_file(repo: str, name: str) -> Path:
    """The cached copy if there is one, so that no network is needed."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repo, name)
        if cached is not None and not isinstance(cached, str):
            raise FileNotFoundError("the repository has no such file")
        return Path(cached or hf_hub_download(repo, name))
    except Exception as error:  # the Hub client's errors share no base class
        raise SharderError(
            f"Cannot get {name} of the tokenizer {repo} from the Hub ({type(error).__name__}). Check the name and the "
            "network; a gated model needs `hf auth login`. --tokenizer also takes a local tokenizer.json, or one of "
            f"{', '.join(TIKTOKEN_NAMES)}."
        ) from error


def _gpt2_ranks() -> dict[bytes, int]:
    from huggingface_hub.constants import HF_HUB_CACHE  # the rest of the package takes 0.4 s to import

    cached = Path(HF_HUB_CACHE).glob(f"models--{_GPT2_REPO.replace('/', '--')}/snapshots/*/vocab.json")
    path = next((each for each in cached if each.is_file()), None) or _hub_file(_GPT2_REPO, "vocab.json")
    data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() != _GPT2_VOCAB_SHA256:
        raise SharderError(f"{path} is not GPT-2's vocabulary. Delete it, check HF_ENDPOINT, and run this again.")
    to_bytes = {ord(character): byte for byte, character in byte_alphabet().items()}
    vocab = json.loads(data)
    return {word.translate(to_bytes).encode("latin-1"): rank for word, rank in vocab.items() if word != _END_OF_TEXT}


def _from_tiktoken(name: str, delimiter: str | None) -> Tokenizer:
    if name in ("gpt2", "r50k_base"):
        ranks, pattern, special = _gpt2_ranks(), GPT2_PATTERN, {_END_OF_TEXT: 50256}
    else:
        from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS

        try:
            found = ENCODING_CONSTRUCTORS[name]()
        except (OSError, ValueError) as error:
            raise SharderError(
                f"tiktoken cannot download {name} ({type(error).__name__}). Check the network, or point "
                "TIKTOKEN_CACHE_DIR at a folder that holds it."
            ) from error
        ranks, pattern, special = found["mergeable_ranks"], found["pat_str"], found["special_tokens"]
    vocab_size = max(*ranks.values(), *special.values()) + 1
    ids = special | ({delimiter: ranks[delimiter.encode()]} if delimiter and delimiter.encode() in ranks else {})
    chosen = _delimiter_id(name, delimiter or _END_OF_TEXT, ids, vocab_size)
    return Tokenizer(name, dump_ranks(ranks), pattern, vocab_size, chosen)


def _from_json(
    name: str, data: bytes, beside: Callable[[str], Path], delimiter: str | None, roles: tuple[str, str]
) -> Tokenizer:
    try:
        data = _as_utf8(data)
        settings = json.loads(data)
        vocab, added = settings["model"]["vocab"], settings.get("added_tokens") or []
        ids = dict(vocab) if isinstance(vocab, dict) else {piece[0]: number for number, piece in enumerate(vocab)}
        ids |= {token["content"]: token["id"] for token in added}
        vocab_size = max(ids.values()) + 1
    except (ValueError, LookupError, TypeError) as error:
        raise SharderError(
            f"{name} is not a tokenizer.json ({type(error).__name__}: {error}). "
            "Write one with transformers' save_pretrained."
        ) from error
    chosen = _own_delimiter(beside, roles) if delimiter is None else delimiter
    if chosen is None:
        special = some((token["content"] for token in added if token.get("special")), 6)
        raise UsageError(
            f"The tokenizer {name} names no BOS or EOS token. Choose the token to put before each document with "
            f"--delimiter, by text or id.{f' Its special tokens are: {special}.' if special else ''}"
        )
    return Tokenizer(name, data, None, vocab_size, _delimiter_id(name, chosen, ids, vocab_size))


def _own_delimiter(beside: Callable[[str], Path], roles: tuple[str, str]) -> str | None:
    """From the first of the files beside a tokenizer.json that names a token for either role."""
    for file, ending in (("tokenizer_config.json", ""), ("special_tokens_map.json", ""), ("config.json", "_id")):
        with suppress(SharderError, OSError, ValueError, AttributeError):
            config = json.loads(beside(file).read_bytes())
            for role in roles:
                value: Any = config.get(f"{role}_token{ending}")
                value = value.get("content") if isinstance(value, dict) else value
                if value not in (None, "", []):
                    return str(value[0] if isinstance(value, list) else value)
    return None


def _delimiter_id(name: str, delimiter: str, ids: dict[str, int], vocab_size: int) -> int:
    chosen = int(delimiter) if delimiter.isdecimal() else ids.get(delimiter)
    if chosen is None or chosen >= vocab_size:
        raise UsageError(
            f"{delimiter!r} is no token of {name}. Give --delimiter one token, or an id below {vocab_size:,}."
        )
    return chosen
