"""Load a `Tokenizer` from the value of --tokenizer, or from a Python object.

There are two kinds of tokenizer:

- A list of ranks and a split pattern: tiktoken's named encodings, and any tiktoken.Encoding.
- A tokenizer.json. The files next to it name its BOS and EOS. They can also list more added tokens, which transformers
  adds when it loads the folder, so sharder adds them too.

Files on the Hub are downloaded through huggingface_hub and its cache.
"""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sharder.errors import SharderError, UsageError
from sharder.folder import files
from sharder.folder.state import FolderState, has_manifest
from sharder.paths import refuse_address
from sharder.tokenizer.tokenizer import (
    END_OF_TEXT,
    GPT2_PATTERN,
    IN_BRACKETS,
    AddedToken,
    Tokenizer,
    all_ids,
    as_in_folder,
    byte_alphabet,
    dump_ranks,
    find_token_id,
    how_to_choose_delimiter,
    load_folder_tokenizer,
    plain_token,
    token_id,
)

if TYPE_CHECKING:
    import tiktoken

_OTHER_KINDS = ("*.model", "*.tiktoken", "*.pkl", "*.pickle")

TIKTOKEN_NAMES = ("gpt2", "r50k_base", "p50k_base", "p50k_edit", "cl100k_base", "o200k_base", "o200k_harmony")
_BOS_NAMES = ("<|bos|>", "<|begin_of_text|>")  # nanochat's, and Llama 3's
_EOS_NAMES = (END_OF_TEXT, "<|eos|>", "<|end_of_text|>")

# tiktoken fetches GPT-2 from a second host. The Hub has the same vocabulary, and honours mirrors and offline caches.
_GPT2_REPO = "openai-community/gpt2"
_GPT2_VOCAB_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"  # as tiktoken pins it

# The files that can name BOS and EOS, in the order in which they count, with how their keys end.
_CONFIG_FILES = {"tokenizer_config.json": "_token", "special_tokens_map.json": "_token", "config.json": "_token_id"}
_SENTENCEPIECE = (
    "a SentencePiece model",
    "Convert it with transformers: LlamaTokenizer.from_pretrained(its folder).save_pretrained(DIR), or with the "
    "class of its model, and give --tokenizer DIR.",
)
_RANKS = (
    "a list of tiktoken ranks, which lacks the split pattern and the special tokens",
    "In Python, make a tiktoken.Encoding of it with tiktoken.load.load_tiktoken_bpe, and pass that as "
    "sharder.build(..., tokenizer=encoding).",
)
_PICKLE = (
    "a pickle, which sharder never loads, because that can run any code",
    "If you trust it, load it yourself in Python, and pass the object as sharder.build(..., tokenizer=it).",
)

_RULES = ("special", "normalized", "single_word", "lstrip", "rstrip")


def load(name: str, delimiter: str | None = None, prefer_eos: bool = False) -> Tokenizer:
    """A tiktoken encoding, a local file or folder, or a Hub model. The delimiter is by default BOS, or else EOS.

    For a folder of shards, it is their tokenizer with their delimiter.
    """
    if name in TIKTOKEN_NAMES:
        return from_tiktoken_name(name, delimiter)
    if folder_state := _shard_folder(name):
        return _of_shard_folder(folder_state, delimiter)
    find: Callable[[str], Path | None]
    if _is_local(name):
        file = _local_file(name)
        name = str(Path(name).expanduser().absolute())
        find = partial(_file_in, file.parent)
    else:
        file = _hub_file(name)
        find = partial(_download_from_hub, name)

    def roles() -> TokenRoles:
        try:
            return _roles_beside(find)
        except SharderError as error:
            if delimiter is None:
                raise SharderError(f"{error} That file may name the BOS token; --delimiter does without it.") from error
            return TokenRoles()  # the shards do not depend on them, and `export` asks for an EOS that is not recorded

    return from_json(name, _with_added_tokens(name, file.read_bytes(), find), roles, delimiter, prefer_eos)


def from_object(tokenizer: object, delimiter: str | None) -> Tokenizer:
    """A tiktoken.Encoding, a tokenizers.Tokenizer, or a tokenizer from transformers."""
    import tiktoken

    if isinstance(tokenizer, tiktoken.Encoding):
        return _from_encoding(tokenizer, delimiter)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise UsageError(
            "tokenizer must be a name, a path, a tiktoken.Encoding, a tokenizers.Tokenizer or a fast tokenizer from "
            f"transformers (use_fast=True); got {type(tokenizer).__name__}."
        )
    # transformers sets these two with each call, and they must not make it another tokenizer.
    settings = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    roles = TokenRoles(getattr(tokenizer, "bos_token", None), getattr(tokenizer, "eos_token", None))
    data = json.dumps(settings, ensure_ascii=False).encode()
    return from_json(f"a Python {type(tokenizer).__name__}", data, lambda: roles, delimiter, prefer_eos=False)


def _is_local(name: str) -> bool:
    return name not in TIKTOKEN_NAMES and Path(name).expanduser().exists()


def local_sha256(name: str) -> str | None:
    """The hash that a folder would record for a local tokenizer, or None if the name is no local one."""
    if not _is_local(name):
        return None
    if folder_state := _shard_folder(name):
        return load_folder_tokenizer(folder_state).record().sha256
    file = _local_file(name)
    data = _with_added_tokens(name, file.read_bytes(), partial(_file_in, file.parent))
    with suppress(ValueError):  # it is then no folder's tokenizer, and loading it says why
        data = _as_utf8(data)
    return hashlib.sha256(data).hexdigest()


def _shard_folder(name: str) -> FolderState | None:
    """The one that is named, or whose copy is."""
    path = Path(name).expanduser().absolute()
    if has_manifest(path) and not _file_in(path, "tokenizer.json"):
        return FolderState.load(path)
    if path.name == "tokenizer" and has_manifest(path.parent):
        folder_state = FolderState.load(path.parent)
        record = folder_state.manifest.tokenizer
        if folder_state.manifest.shards and record and files.has_hash(path.parent / record.file, record.sha256):
            return folder_state
    return None


def _of_shard_folder(folder_state: FolderState, delimiter: str | None) -> Tokenizer:
    tokenizer = load_folder_tokenizer(folder_state)
    if delimiter is None:
        return tokenizer
    if tokenizer.pattern is None:
        eos = None if tokenizer.eos is None else str(tokenizer.eos)
        return from_json(tokenizer.name, tokenizer.data, lambda: TokenRoles(eos=eos), delimiter, prefer_eos=False)
    ids = {piece.decode(errors="replace"): rank for piece, rank in tokenizer.ranks().items()}
    ids[tokenizer.delimiter_text or ""] = tokenizer.delimiter
    chosen = token_id(tokenizer.name, delimiter, ids, tokenizer.vocab_size, "--delimiter")
    texts = {number: text for text, number in ids.items()}
    return replace(tokenizer, delimiter=chosen, delimiter_text=texts.get(chosen))


def _local_file(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    if not path.is_dir():
        return path
    if file := _file_in(path, "tokenizer.json"):
        return file
    if others := [file for pattern in _OTHER_KINDS for file in path.glob(pattern)]:
        raise _not_a_tokenizer_json(str(others[0]), others[0].read_bytes(), "and its folder has none")
    raise SharderError(f"{path} has no tokenizer.json. Write one with transformers' save_pretrained.")


def _file_in(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _hub_file(repo: str) -> Path:
    refuse_address(repo, "Download the tokenizer.json, or give --tokenizer a Hub model's id as owner/name.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", repo) or repo.endswith(".json"):
        raise UsageError(f"There is no tokenizer at {repo}. Give a tokenizer.json, its folder, or a Hub model id.")
    if file := _download_from_hub(repo, "tokenizer.json"):
        return file
    raise SharderError(
        f"The Hub has no tokenizer.json for {repo}. Check the name, or write one with transformers: "
        f'AutoTokenizer.from_pretrained("{repo}").save_pretrained(DIR), and give --tokenizer DIR.'
    )


def load_again(folder_state: FolderState, given: Callable[[], Tokenizer] | None = None) -> Tokenizer:
    """Load the tokenizer of a folder that has lost its copy, through `given` or from where it came."""
    folder, manifest, record = folder_state.folder, folder_state.manifest, folder_state.manifest.tokenizer
    assert record
    bring = f"Copy {record.file} from where the folder was built to {folder / record.file}."
    if given is None and manifest.recipe and manifest.recipe.source.is_detached:  # so a stranger has chosen its name
        raise SharderError(f"{folder} lacks its tokenizer, {record.name}. {bring}")
    try:
        tokenizer = given() if given else load(record.name, str(manifest.delimiter))
    except SharderError as error:
        raise SharderError(f"{folder} lacks its tokenizer, {record.name}, which cannot be loaded. {bring}") from error
    if (tokenizer.record().sha256, tokenizer.pattern) != (record.sha256, record.pattern):
        raise SharderError(f"The tokenizer {tokenizer.name} has changed since {folder} was built. {bring}")
    return as_in_folder(manifest, tokenizer.data)


def from_tiktoken_name(name: str, delimiter: str | None) -> Tokenizer:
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


def _from_encoding(encoding: "tiktoken.Encoding", delimiter: str | None) -> Tokenizer:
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
    path = next((each for each in cached if each.is_file()), None) or _download_from_hub(_GPT2_REPO, "vocab.json")
    data = path.read_bytes() if path else b""
    if hashlib.sha256(data).hexdigest() != _GPT2_VOCAB_SHA256:
        raise SharderError(
            f"{path or _GPT2_REPO} is not GPT-2's vocabulary. Delete it, check HF_ENDPOINT, and run this again."
        )
    to_bytes = {ord(character): byte for byte, character in byte_alphabet().items()}
    vocab = json.loads(data)
    return {word.translate(to_bytes).encode("latin-1"): rank for word, rank in vocab.items() if word != END_OF_TEXT}


@dataclass(frozen=True)
class TokenRoles:
    """A tokenizer's BOS and EOS, each as its text or its id."""

    bos: str | None = None
    eos: str | None = None
    are_ids: bool = False  # from a model's config.json, which is often left over from another tokenizer


def _as_utf8(data: bytes) -> bytes:
    return data.decode(json.detect_encoding(data)).encode()


def from_json(
    name: str, data: bytes, roles: Callable[[], TokenRoles], delimiter: str | None, prefer_eos: bool
) -> Tokenizer:
    try:
        data = _as_utf8(data)
        settings = json.loads(data)
        ids = all_ids(settings)
        added = settings.get("added_tokens") or []
        vocab_size = max(ids.values()) + 1
    except (ValueError, LookupError, TypeError) as error:
        raise _not_a_tokenizer_json(name, data, f"{type(error).__name__}: {error}") from error
    named = roles()
    texts = {number: text for text, number in ids.items()}
    special = [token["content"] for token in added if token.get("special")]
    how_to_choose = how_to_choose_delimiter(special)

    def id_of(role: str | None) -> int | None:
        found = None if role is None else find_token_id(role, ids, vocab_size)
        text = texts.get(found, "") if found is not None else ""
        is_a_word = named.are_ids and text not in special and not IN_BRACKETS.fullmatch(text)
        return None if is_a_word else found

    if delimiter is None:
        delimiter = (named.eos or named.bos) if prefer_eos else (named.bos or named.eos)
        if delimiter is None:
            raise UsageError(f"The tokenizer {name} names no BOS or EOS token. {how_to_choose}")
        if named.are_ids and id_of(delimiter) is None:
            raise UsageError(
                f"The config.json beside {name} gives the id {delimiter} for BOS or EOS, which is not a special token "
                f"there. {how_to_choose}"
            )
    chosen = token_id(name, delimiter, ids, vocab_size, "--delimiter")
    markers = tuple(texts[number] for number in (id_of(named.bos), id_of(named.eos)) if number in texts)
    return Tokenizer(name, data, None, vocab_size, chosen, id_of(named.eos), texts.get(chosen), markers)


def _not_a_tokenizer_json(name: str, data: bytes, reason: str) -> SharderError:
    """Says what the file is instead, if it is a kind that people have."""
    if re.match(rb"\x80[\x02-\x05]", data):
        what, advice = _PICKLE
    elif re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", data):
        what, advice = _RANKS
    elif re.match(rb"\n.{1,2}\n", data, re.DOTALL):  # a protocol buffer that begins with a list of pieces
        what, advice = _SENTENCEPIECE
    else:
        return SharderError(f"{name} is not a tokenizer.json ({reason}). Write one with transformers' save_pretrained.")
    return SharderError(f"{name} is {what}. {advice}")


def _roles_beside(find: Callable[[str], Path | None]) -> TokenRoles:
    """From the first of the config files that names either token. `find` gives None for one that does not exist."""
    for name, ending in _CONFIG_FILES.items():
        if path := find(name):
            config = _read_config(path)
            bos, eos = _token_in(config.get(f"bos{ending}")), _token_in(config.get(f"eos{ending}"))
            if bos or eos:
                return TokenRoles(bos, eos, are_ids=ending == "_token_id")
    return TokenRoles()


def _read_config(path: Path) -> dict[str, object]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SharderError(f"Cannot read {path} ({error}).") from error


def _token_in(value: object) -> str | None:
    if isinstance(value, dict):
        value = value.get("content")
    if isinstance(value, list):
        value = value[0] if value else None
    return None if value in (None, "") else str(value)


def _with_added_tokens(name: str, data: bytes, find: Callable[[str], Path | None]) -> bytes:
    """The tokenizer.json with those tokens in it. If there are none, or it is no tokenizer.json, its very bytes."""
    try:
        settings = json.loads(_as_utf8(data))
        added = settings.get("added_tokens") or []
        ids = all_ids(settings)
    except (ValueError, LookupError, TypeError, AttributeError):
        return data
    known = {token["content"] for token in added}
    # A special token that is a piece already changes nothing, since special tokens are never looked for in text.
    new = [
        token
        for token in _listed_beside(name, find)
        if token["content"] not in known and not (token["special"] and token["content"] in ids)
    ]
    if not new:
        return data
    next_id = max(ids.values()) + 1
    for token in sorted(new, key=lambda token: token["id"]):
        if token["id"] != ids.get(token["content"], next_id):
            raise SharderError(
                f"The files beside {name} give the added token {token['content']!r} the id {token['id']}, which does "
                "not fit its tokenizer.json. Load it with transformers, and give --tokenizer what save_pretrained "
                "writes."
            )
        next_id = max(next_id, token["id"] + 1)
        added.append(token)
    return json.dumps(settings | {"added_tokens": added}, ensure_ascii=False).encode()


def _listed_beside(name: str, find: Callable[[str], Path | None]) -> list[AddedToken]:
    """In tokenizer_config.json, or as older versions of transformers saved them."""
    config = _config_in(find, "tokenizer_config.json")
    try:
        if "added_tokens_decoder" in config:
            listed = config["added_tokens_decoder"].items()
            return [_token(int(number), token["content"], token) for number, token in listed]
        ids = _config_in(find, "added_tokens.json")
        special = _special_texts(config | _config_in(find, "special_tokens_map.json")) if ids else set()
        return [_token(int(number), text, {"special": text in special}) for text, number in ids.items()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SharderError(f"The list of added tokens beside {name} is damaged ({error!r}). Save it again.") from None


def _config_in(find: Callable[[str], Path | None], name: str) -> dict[str, Any]:
    """Without the network, a cached tokenizer is what the cache has of it, as it is for transformers."""
    with suppress(UnreachableError):
        if path := find(name):
            return _read_config(path)
    return {}


def _token(number: int, content: str, rules: dict[str, Any]) -> AddedToken:
    rules = {"normalized": not rules.get("special")} | rules
    return plain_token(number, content) | {key: bool(rules.get(key)) for key in _RULES}  # type: ignore[return-value]


def _special_texts(config: dict[str, Any]) -> set[str]:
    tokens = [value for key, value in config.items() if key.endswith("_token")]
    tokens += config.get("additional_special_tokens") or []
    return {token["content"] if isinstance(token, dict) else token for token in tokens}


class UnreachableError(SharderError):
    """The Hub has given no answer at all."""


def _download_from_hub(repo: str, name: str) -> Path | None:
    """Return the path of a file in the cache, after downloading it if necessary. A cached file needs no network.

    Returns None only if the Hub says that the repository has no such file.
    """
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repo, name)
        if cached is None:
            return _download(repo, name)
        return Path(cached) if isinstance(cached, str) else None  # the cache also remembers that a file is missing
    except Exception as error:  # the Hub client's errors share no base class
        _raise_unless_missing(error, repo, name)
        return None


def _download(repo: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    from sharder.storage.hub import allowing_slow_uploads, read_endpoint

    endpoint, login = read_endpoint()
    with allowing_slow_uploads():  # this download may start the Xet client that a push uses later
        if login:
            return Path(hf_hub_download(repo, name, endpoint=endpoint, headers={"authorization": login}))
        return Path(hf_hub_download(repo, name))


def _raise_unless_missing(error: Exception, repo: str, name: str) -> None:
    from huggingface_hub import constants

    from sharder.storage.errors import Kind, classify

    failure = classify(error)
    if failure.kind is Kind.LOCAL_DISK:
        raise SharderError(
            f"Cannot keep {name} of the tokenizer {repo} in the cache folder {constants.HF_HUB_CACHE} "
            f"({failure.reason}). Set HF_HOME to a folder on a local disk that you can write to, and run this again."
        ) from error
    if not failure.is_missing_file:
        reason = f'{failure.reason}: "{failure.message}"' if failure.message else failure.reason
        raise (SharderError if failure.status else UnreachableError)(
            f"Cannot get {name} of the tokenizer {repo} from the Hub ({reason}). Check the name and the network; a "
            "gated model needs `hf auth login`. --tokenizer also takes a local tokenizer.json, or a tiktoken encoding "
            "such as gpt2."
        ) from error
