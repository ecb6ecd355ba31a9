"""The tokenizer_config.json with which transformers knows a tokenizer.json's special tokens by their roles."""

import json
from collections.abc import Sequence
from pathlib import Path

from sharder.folder import files, tokenizer_copy
from sharder.tokenizing.settings import special_tokens
from sharder.tokenizing.tokenizer import Tokenizer

CONFIG_NAME = "tokenizer_config.json"


def config_text(special: Sequence[str], bos: str | None, eos: str | None) -> bytes:
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": bos,
        "eos_token": eos,
        "clean_up_tokenization_spaces": False,  # so that any text decodes back to itself
    }
    for text in special:
        if (role := text.strip("<>[]|").lower()) in ("pad", "unk", "mask", "cls", "sep"):
            config[f"{role}_token"] = text
    return json.dumps(config, ensure_ascii=False).encode() + b"\n"


def keep_copy(folder: Path, tokenizer: Tokenizer, over_damage: bool = False) -> None:
    """A folder's copy of its tokenizer, with a config whose BOS is the delimiter, unless either file is there."""
    record = tokenizer.record()
    config_name = str(Path(record.file).with_name(CONFIG_NAME))
    if tokenizer.pattern is None and not any((folder / name).exists() for name in (record.file, config_name)):
        special = {token["id"]: token["content"] for token in special_tokens(tokenizer.settings())}
        eos = None if tokenizer.eos is None else special.get(tokenizer.eos)
        files.write_whole(folder, config_name, config_text([*special.values()], special.get(tokenizer.delimiter), eos))
    tokenizer_copy.keep(folder, record, tokenizer.data, over_damage)
