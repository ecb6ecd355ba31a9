"""Load a `Tokenizer` from the value of --tokenizer, or from a Python object.

There are two kinds of tokenizer:

- A list of ranks with a split pattern. tiktoken's named encodings and any tiktoken.Encoding have this form.
- A tokenizer.json. The config files in the same folder name the BOS and EOS tokens. The config files can also list more
  added tokens. transformers adds those tokens when it loads the folder, so sharder adds them too.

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
_BOS_NAMES = ("<|bos|>", "<|begin_of_text|>")  # nanochat and Llama 3 use these names.
_EOS_NAMES = (END_OF_TEXT, "<|eos|>", "<|end_of_text|>")

# tiktoken would download GPT-2's vocabulary from another host. The Hub has the same vocabulary, and a download from the
# Hub also works with mirrors and offline caches.
_GPT2_REPO = "openai-community/gpt2"
# This is the hash that tiktoken expects.
_GPT2_VOCAB_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"

# These files can name the BOS and EOS tokens. They are in order of priority, each with the suffix of its keys.
_CONFIG_FILES = {"tokenizer_config.json": "_token", "special_tokens_map.json": "_token", "config.json": "_token_id"}
_SENTENCEPIECE = (
    "a SentencePiece model",
    "Convert it with transformers: LlamaTokenizer.from_pretrained(FOLDER).save_pretrained(DIR). For another model, "
    "use that model's tokenizer class. Then use --tokenizer DIR.",
)
_RANKS = (
    "a list of tiktoken ranks, which lacks the split pattern and the special tokens",
    "In Python, load it with tiktoken.load.load_tiktoken_bpe, create a tiktoken.Encoding, and call "
    "sharder.build(..., tokenizer=encoding).",
)
_PICKLE = (
    "a pickle, which sharder never loads, because loading a pickle can run any code",
    "If you trust the file, load it yourself in Python, and call sharder.build(..., tokenizer=loaded).",
)

_RULES = ("special", "normalized", "single_word", "lstrip", "rstrip")


def load(name: str, delimiter: str | None = None, prefer_eos: bool = False) -> Tokenizer:
    """Load a tokenizer from a tiktoken encoding name, a local file or folder, or a Hub model id.

    The default delimiter is the BOS token, or the EOS token if there is no BOS token. `prefer_eos` reverses that order.
    If `name` is a shard folder, the result is that folder's saved tokenizer, and the default is its delimiter.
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
                raise SharderError(
                    f"{error} That file may name the BOS token. To continue without the file, add --delimiter."
                ) from error
            # With a given delimiter, the shards do not depend on BOS or EOS. If `export` needs an EOS token that is not
            # recorded, it asks the user.
            return TokenRoles()

    return from_json(name, _with_added_tokens(name, file.read_bytes(), find), roles, delimiter, prefer_eos)


def from_object(tokenizer: object, delimiter: str | None) -> Tokenizer:
    """Create a Tokenizer from a tiktoken.Encoding, a tokenizers.Tokenizer or a transformers tokenizer."""
    import tiktoken

    if isinstance(tokenizer, tiktoken.Encoding):
        return _from_encoding(tokenizer, delimiter)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise UsageError(
            "tokenizer must be a name, a path, a tiktoken.Encoding, a tokenizers.Tokenizer or a fast tokenizer from "
            f"transformers (use_fast=True), but got {type(tokenizer).__name__}."
        )
    # transformers changes these two settings on each call. They are reset so that the tokenizer's hash stays the same.
    settings = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    roles = TokenRoles(getattr(tokenizer, "bos_token", None), getattr(tokenizer, "eos_token", None))
    data = json.dumps(settings, ensure_ascii=False).encode()
    return from_json(f"a Python {type(tokenizer).__name__}", data, lambda: roles, delimiter, prefer_eos=False)


def _is_local(name: str) -> bool:
    return name not in TIKTOKEN_NAMES and Path(name).expanduser().exists()


def local_sha256(name: str) -> str | None:
    """Return the hash that a shard folder would record for a local tokenizer, or None if `name` is not local."""
    if not _is_local(name):
        return None
    if folder_state := _shard_folder(name):
        return load_folder_tokenizer(folder_state).record().sha256
    file = _local_file(name)
    data = _with_added_tokens(name, file.read_bytes(), partial(_file_in, file.parent))
    with suppress(ValueError):  # An invalid file matches no folder's hash, and loading it reports the error.
        data = _as_utf8(data)
    return hashlib.sha256(data).hexdigest()


def _shard_folder(name: str) -> FolderState | None:
    """Return the state of the shard folder if `name` is that folder or its saved tokenizer, and None otherwise."""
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
    """Load the saved tokenizer of a shard folder, and replace its delimiter if `delimiter` is given."""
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
    """Return the tokenizer file for a local path, which may be the file itself or its folder."""
    path = Path(name).expanduser().absolute()
    if not path.is_dir():
        return path
    if file := _file_in(path, "tokenizer.json"):
        return file
    if others := [file for pattern in _OTHER_KINDS for file in path.glob(pattern)]:
        raise _not_a_tokenizer_json(str(others[0]), others[0].read_bytes(), "its folder has no tokenizer.json either")
    raise SharderError(f"{path} has no tokenizer.json. Create one with save_pretrained from transformers.")


def _file_in(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _hub_file(repo: str) -> Path:
    """Download the tokenizer.json of a Hub model, and return its path in the cache."""
    refuse_address(repo, "Download the tokenizer.json, or set --tokenizer to a Hub model id such as owner/name.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", repo) or repo.endswith(".json"):
        raise UsageError(
            f"There is no tokenizer at {repo}. Set --tokenizer to a tokenizer.json, its folder, or a Hub model id."
        )
    if file := _download_from_hub(repo, "tokenizer.json"):
        return file
    raise SharderError(
        f"The Hub has no tokenizer.json for {repo}. Check the name, or create the file with transformers: "
        f'AutoTokenizer.from_pretrained("{repo}").save_pretrained(DIR). Then use --tokenizer DIR.'
    )


def load_again(folder_state: FolderState, given: Callable[[], Tokenizer] | None = None) -> Tokenizer:
    """Load the tokenizer of a folder whose saved tokenizer is missing, and check it against the manifest.

    The tokenizer comes from `given` if that is set, and otherwise from the name that the manifest records.
    """
    folder, manifest, record = folder_state.folder, folder_state.manifest, folder_state.manifest.tokenizer
    assert record
    bring = f"Copy {record.file} from the original folder to {folder / record.file}."
    # The manifest came from elsewhere, so its tokenizer name is untrusted and must not be loaded.
    if given is None and manifest.recipe and manifest.recipe.source.is_detached:
        raise SharderError(f"{folder} is missing its saved tokenizer, {record.name}. {bring}")
    try:
        tokenizer = given() if given else load(record.name, str(manifest.delimiter))
    except SharderError as error:
        raise SharderError(
            f"{folder} is missing its saved tokenizer, and the original, {record.name}, cannot be loaded. {bring}"
        ) from error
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
            f"tiktoken cannot download {name} ({type(error).__name__}). Check your network, or set TIKTOKEN_CACHE_DIR "
            "to a folder that contains the encoding."
        ) from error
    return _from_ranks(name, found["mergeable_ranks"], found["pat_str"], found["special_tokens"], delimiter)


def _from_encoding(encoding: "tiktoken.Encoding", delimiter: str | None) -> Tokenizer:
    """Create a Tokenizer from a tiktoken.Encoding.

    The three attributes look private, but tiktoken's README documents them as the way to extend an encoding.
    """
    name = f"the tiktoken.Encoding {encoding.name}"
    return _from_ranks(name, encoding._mergeable_ranks, encoding._pat_str, encoding._special_tokens, delimiter)


def _from_ranks(
    name: str, ranks: dict[bytes, int], pattern: str, special: dict[str, int], delimiter: str | None
) -> Tokenizer:
    vocab_size = max([*ranks.values(), *special.values()]) + 1
    markers = [text for text in (*_BOS_NAMES, *_EOS_NAMES) if text in special]
    if not (delimiter or markers):
        raise UsageError(f"{name} has no BOS or EOS token that sharder recognizes. {how_to_choose_delimiter(special)}")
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
    from huggingface_hub.constants import HF_HUB_CACHE  # The rest of huggingface_hub takes 0.4 s to import.

    cached = Path(HF_HUB_CACHE).glob(f"models--{_GPT2_REPO.replace('/', '--')}/snapshots/*/vocab.json")
    path = next((each for each in cached if each.is_file()), None) or _download_from_hub(_GPT2_REPO, "vocab.json")
    data = path.read_bytes() if path else b""
    if hashlib.sha256(data).hexdigest() != _GPT2_VOCAB_SHA256:
        raise SharderError(
            f"{path or _GPT2_REPO} is not GPT-2's vocabulary. Delete it, check HF_ENDPOINT, and run the same command "
            "again."
        )
    to_bytes = {ord(character): byte for byte, character in byte_alphabet().items()}
    vocab = json.loads(data)
    return {word.translate(to_bytes).encode("latin-1"): rank for word, rank in vocab.items() if word != END_OF_TEXT}


@dataclass(frozen=True)
class TokenRoles:
    """Hold a tokenizer's BOS and EOS tokens, each as text or as an id."""

    bos: str | None = None
    eos: str | None = None
    # This is True if the values are ids from a model's config.json. Those ids often belong to another tokenizer.
    are_ids: bool = False


def _as_utf8(data: bytes) -> bytes:
    return data.decode(json.detect_encoding(data)).encode()


def from_json(
    name: str, data: bytes, roles: Callable[[], TokenRoles], delimiter: str | None, prefer_eos: bool
) -> Tokenizer:
    """Create a Tokenizer from the bytes of a tokenizer.json. `roles` returns the BOS and EOS tokens."""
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
                f"The config.json of {name} gives the id {delimiter} for BOS or EOS, which is not a special token in "
                f"this tokenizer. {how_to_choose}"
            )
    chosen = token_id(name, delimiter, ids, vocab_size, "--delimiter")
    markers = tuple(texts[number] for number in (id_of(named.bos), id_of(named.eos)) if number in texts)
    return Tokenizer(name, data, None, vocab_size, chosen, id_of(named.eos), texts.get(chosen), markers)


def _not_a_tokenizer_json(name: str, data: bytes, reason: str) -> SharderError:
    """Return the error for a file that is not a tokenizer.json. If the file has a known format, name that format."""
    if re.match(rb"\x80[\x02-\x05]", data):
        what, advice = _PICKLE
    elif re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", data):
        what, advice = _RANKS
    elif re.match(rb"\n.{1,2}\n", data, re.DOTALL):  # This is a protocol buffer that starts with a list of pieces.
        what, advice = _SENTENCEPIECE
    else:
        return SharderError(
            f"{name} is not a tokenizer.json ({reason}). Create one with save_pretrained from transformers."
        )
    return SharderError(f"{name} is {what}. {advice}")


def _roles_beside(find: Callable[[str], Path | None]) -> TokenRoles:
    """Return the BOS and EOS tokens from the first config file that names either of them.

    `find` returns the path of a config file, or None if the file does not exist.
    """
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
    """Return the token in a config value, which may be a string, an id, an object or a list."""
    if isinstance(value, dict):
        value = value.get("content")
    if isinstance(value, list):
        value = value[0] if value else None
    return None if value in (None, "") else str(value)


def _with_added_tokens(name: str, data: bytes, find: Callable[[str], Path | None]) -> bytes:
    """Return the tokenizer.json with the added tokens that only its config files list.

    If there are no such tokens, or `data` is not a tokenizer.json, return `data` unchanged.
    """
    try:
        settings = json.loads(_as_utf8(data))
        added = settings.get("added_tokens") or []
        ids = all_ids(settings)
    except (ValueError, LookupError, TypeError, AttributeError):
        return data
    known = {token["content"] for token in added}
    # A special token that is already in the vocabulary changes nothing, because special tokens are never matched in
    # text.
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
                f"The config files of {name} give the added token {token['content']!r} the id {token['id']}, which "
                "does not fit its tokenizer.json. Load the tokenizer with transformers, call save_pretrained(DIR), "
                "and use --tokenizer DIR."
            )
        next_id = max(next_id, token["id"] + 1)
        added.append(token)
    return json.dumps(settings | {"added_tokens": added}, ensure_ascii=False).encode()


def _listed_beside(name: str, find: Callable[[str], Path | None]) -> list[AddedToken]:
    """Return the added tokens from tokenizer_config.json, or from the files that older transformers versions write."""
    config = _config_in(find, "tokenizer_config.json")
    try:
        if "added_tokens_decoder" in config:
            listed = config["added_tokens_decoder"].items()
            return [_token(int(number), token["content"], token) for number, token in listed]
        ids = _config_in(find, "added_tokens.json")
        special = _special_texts(config | _config_in(find, "special_tokens_map.json")) if ids else set()
        return [_token(int(number), text, {"special": text in special}) for text, number in ids.items()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SharderError(
            f"The list of added tokens in the config files of {name} is damaged ({error!r}). Save the tokenizer again."
        ) from None


def _config_in(find: Callable[[str], Path | None], name: str) -> dict[str, Any]:
    """Return the content of a config file, or an empty dict if the file does not exist.

    If the Hub is unreachable, a file that is not cached counts as absent. transformers behaves in the same way.
    """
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
    """Raised when the Hub does not respond at all."""


def _download_from_hub(repo: str, name: str) -> Path | None:
    """Return the path of a Hub file in the cache, after downloading it if necessary.

    A cached file needs no network. Return None only if the Hub says that the repository has no such file.
    """
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repo, name)
        if cached is None:
            return _download(repo, name)
        return Path(cached) if isinstance(cached, str) else None  # The cache also records missing files.
    except Exception as error:  # huggingface_hub's errors have no common base class.
        _raise_unless_missing(error, repo, name)
        return None


def _download(repo: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    from sharder.storage.hub import allowing_slow_uploads, read_endpoint

    endpoint, login = read_endpoint()
    with allowing_slow_uploads():  # This download may start the Xet client that a later push uses.
        if login:
            return Path(hf_hub_download(repo, name, endpoint=endpoint, headers={"authorization": login}))
        return Path(hf_hub_download(repo, name))


def _raise_unless_missing(error: Exception, repo: str, name: str) -> None:
    from huggingface_hub import constants

    from sharder.storage.errors import Kind, classify

    failure = classify(error)
    if failure.kind is Kind.LOCAL_DISK:
        raise SharderError(
            f"Cannot save {name} of the tokenizer {repo} in the cache folder {constants.HF_HUB_CACHE} "
            f"({failure.reason}). Set HF_HOME to a writable folder on a local disk, and run the same command again."
        ) from error
    if not failure.is_missing_file:
        reason = f'{failure.reason}: "{failure.message}"' if failure.message else failure.reason
        raise (SharderError if failure.status else UnreachableError)(
            f"Cannot download {name} of the tokenizer {repo} from the Hub ({reason}). Check the name and your "
            "network. A gated model needs `hf auth login`. --tokenizer also accepts a local tokenizer.json, or a "
            "tiktoken encoding such as gpt2."
        ) from error
