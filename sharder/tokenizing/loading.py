"""From what --tokenizer names, or a Python object, to a Tokenizer."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from sharder.errors import SharderError, UsageError
from sharder.folder import files
from sharder.folder.ledger import Ledger, has_manifest
from sharder.paths import refuse_address
from sharder.tokenizing import from_json, from_tiktoken, hub_files
from sharder.tokenizing.added_beside import with_added_tokens
from sharder.tokenizing.from_json import Roles
from sharder.tokenizing.tokenizer import Tokenizer, as_in_folder, load_folder_tokenizer, token_id

_OTHER_KINDS = ("*.model", "*.tiktoken", "*.pkl", "*.pickle")


def load(name: str, delimiter: str | None = None, prefer_eos: bool = False) -> Tokenizer:
    """A tiktoken encoding, a local file or folder, or a Hub model. The delimiter is by default BOS, or else EOS.

    For a folder of shards, it is their tokenizer with their delimiter.
    """
    if name in from_tiktoken.NAMES:
        return from_tiktoken.by_name(name, delimiter)
    if ledger := _shard_folder(name):
        return _of_shard_folder(ledger, delimiter)
    find: Callable[[str], Path | None]
    if is_local(name):
        file = _local_file(name)
        name = str(Path(name).expanduser().absolute())
        find = partial(_file_in, file.parent)
    else:
        file = _hub_file(name)
        find = partial(hub_files.fetch, name)

    def roles() -> Roles:
        try:
            return from_json.roles_beside(find)
        except SharderError as error:
            if delimiter is None:
                raise SharderError(f"{error} That file may name the BOS token; --delimiter does without it.") from error
            return Roles()  # the shards do not depend on them, and `export` asks for an EOS that is not recorded

    return from_json.parse(name, with_added_tokens(name, file.read_bytes(), find), roles, delimiter, prefer_eos)


def from_object(tokenizer: object, delimiter: str | None) -> Tokenizer:
    """A tiktoken.Encoding, a tokenizers.Tokenizer, or a tokenizer from transformers."""
    import tiktoken

    if isinstance(tokenizer, tiktoken.Encoding):
        return from_tiktoken.from_encoding(tokenizer, delimiter)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise UsageError(
            "tokenizer must be a name, a path, a tiktoken.Encoding, a tokenizers.Tokenizer or a fast tokenizer from "
            f"transformers (use_fast=True); got {type(tokenizer).__name__}."
        )
    # transformers sets these two with each call, and they must not make it another tokenizer.
    settings = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    roles = Roles(getattr(tokenizer, "bos_token", None), getattr(tokenizer, "eos_token", None))
    data = json.dumps(settings, ensure_ascii=False).encode()
    return from_json.parse(f"a Python {type(tokenizer).__name__}", data, lambda: roles, delimiter, prefer_eos=False)


def is_local(name: str) -> bool:
    return name not in from_tiktoken.NAMES and Path(name).expanduser().exists()


def local_sha256(name: str) -> str | None:
    """The hash that a folder would record for a local tokenizer, or None if the name is no local one."""
    if not is_local(name):
        return None
    if ledger := _shard_folder(name):
        return load_folder_tokenizer(ledger).record().sha256
    file = _local_file(name)
    data = with_added_tokens(name, file.read_bytes(), partial(_file_in, file.parent))
    with suppress(ValueError):  # it is then no folder's tokenizer, and loading it says why
        data = from_json.as_utf8(data)
    return hashlib.sha256(data).hexdigest()


def _shard_folder(name: str) -> Ledger | None:
    """The one that is named, or whose copy is."""
    path = Path(name).expanduser().absolute()
    if has_manifest(path) and not _file_in(path, "tokenizer.json"):
        return Ledger.load(path)
    if path.name == "tokenizer" and has_manifest(path.parent):
        ledger = Ledger.load(path.parent)
        record = ledger.manifest.tokenizer
        if ledger.manifest.shards and record and files.has_hash(path.parent / record.file, record.sha256):
            return ledger
    return None


def _of_shard_folder(ledger: Ledger, delimiter: str | None) -> Tokenizer:
    tokenizer = load_folder_tokenizer(ledger)
    if delimiter is None:
        return tokenizer
    if tokenizer.pattern is None:
        eos = None if tokenizer.eos is None else str(tokenizer.eos)
        return from_json.parse(tokenizer.name, tokenizer.data, lambda: Roles(eos=eos), delimiter, prefer_eos=False)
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
        raise from_json.not_a_tokenizer_json(str(others[0]), others[0].read_bytes(), "and its folder has none")
    raise SharderError(f"{path} has no tokenizer.json. Write one with transformers' save_pretrained.")


def _file_in(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _hub_file(repo: str) -> Path:
    refuse_address(repo, "Download the tokenizer.json, or give --tokenizer a Hub model's id as owner/name.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", repo) or repo.endswith(".json"):
        raise UsageError(f"There is no tokenizer at {repo}. Give a tokenizer.json, its folder, or a Hub model id.")
    if file := hub_files.fetch(repo, "tokenizer.json"):
        return file
    raise SharderError(
        f"The Hub has no tokenizer.json for {repo}. Check the name, or write one with transformers: "
        f'AutoTokenizer.from_pretrained("{repo}").save_pretrained(DIR), and give --tokenizer DIR.'
    )


def load_again(ledger: Ledger, given: Callable[[], Tokenizer] | None = None) -> Tokenizer:
    """Load the tokenizer of a folder that has lost its copy, through `given` or from where it came."""
    folder, manifest, record = ledger.folder, ledger.manifest, ledger.manifest.tokenizer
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
