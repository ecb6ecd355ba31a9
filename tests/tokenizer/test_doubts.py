"""Tokenizers that would give wrong data, and a folder's copy as a tokenizer for others."""

import json
from importlib.metadata import version

import numpy as np
import pytest

import sharder
from sharder import SharderError
from sharder.tokenizer.tokenizer import byte_alphabet
from tests.helpers import (
    SAMPLE,
    SAMPLE_TEXTS,
    cli,
    cli_here,
    library_encoder,
    manifest_of,
    num_shards,
    stream_of,
    tokens_in,
    write_jsonl,
)

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
ALL_BYTES = [*byte_alphabet().values()]
ENGLISH = "The tide came in over the flats, and the boats stood up again."


def tokenizer_folder(folder, pieces=ALL_BYTES, step=BYTE_LEVEL, unk=None, **beside):
    """BPE without merges, whose ids 0 to 2 are <s>, </s> and <pad>."""
    special = ["<s>", "</s>", "<pad>"]
    vocab = {piece: number for number, piece in enumerate([*special, *pieces])}
    settings = {
        "version": "1.0",
        "added_tokens": [{"id": vocab[text], "content": text, "special": True} | FLAGS for text in special],
        "pre_tokenizer": step,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "unk_token": unk},
    }
    folder.mkdir()
    for name, content in ({"tokenizer": settings} | (beside or {"tokenizer_config": {"bos_token": "<s>"}})).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("pieces", "step", "unk", "lost"),
    [
        (ALL_BYTES, METASPACE, None, " "),
        (ALL_BYTES, {"type": "Whitespace"}, "<pad>", " "),
        ([each for each in ALL_BYTES if each != "t"], BYTE_LEVEL, None, "t"),
    ],
)
def test_a_tokenizer_that_drops_text_is_refused_and_if_allowed_counted(tmp_path, out, pieces, step, unk, lost):
    options = {"out": out, "tokenizer": tokenizer_folder(tmp_path / "tok", pieces, step, unk), "shard_size": 70}
    options["dedup"] = "none"
    source = write_jsonl(tmp_path / "a.jsonl", [ENGLISH] * 5)
    with pytest.raises(SharderError, match=f"drops text.*such as '{lost}.*--allow lost-text"):
        sharder.build(source, **options)
    sharder.build(source, allow="lost-text", max_shards=2, **options)
    described = json.loads(cli_here("resume", out, "--max-shards", 99, "--json").stdout)
    assert described["lost_bytes"] == 5 * ENGLISH.count(lost) and not described["skipped"]


def test_a_trace_is_counted_and_a_late_loss_is_refused(tmp_path, out, monkeypatch):
    monkeypatch.setattr("sharder.building.plan.SAMPLE_FILES", 1)
    ascii_only = tokenizer_folder(tmp_path / "tok", [byte_alphabet()[byte] for byte in range(128)])
    write_jsonl(tmp_path / "in/a.jsonl", [ENGLISH] * 50 + ["café"])
    assert "dropped 2 bytes" in cli_here("build", tmp_path / "in", "--tokenizer", ascii_only, "--out", out).stdout
    write_jsonl(tmp_path / "in/b.jsonl", ["Зимой река замерзает."] * 9)
    with pytest.raises(SharderError, match="drops text.* up to b.jsonl"):
        sharder.build(tmp_path / "in", tokenizer=ascii_only, out=tmp_path / "more")


def test_a_tokenizer_that_marks_what_it_lacks_goes_on(tmp_path, out):
    marking = tokenizer_folder(tmp_path / "tok", ["▁", *"abc"], METASPACE, unk="<pad>")
    assert "lost_bytes" not in manifest_of(sharder.build(SAMPLE, out=out, tokenizer=marking))["shards"][-1]


def test_a_tiktoken_pattern_that_matches_no_space_is_refused(out):
    import tiktoken

    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("words", pat_str=r"\S+", mergeable_ranks=ranks, special_tokens={"<|bos|>": 256})
    with pytest.raises(SharderError, match="drops text"):
        sharder.build(SAMPLE, out=out, tokenizer=encoding)


def test_an_id_from_a_models_config_must_be_a_special_token(tmp_path, out):
    stale = tokenizer_folder(tmp_path / "stale", config={"bos_token_id": 70, "eos_token_id": 70})
    with pytest.raises(SharderError, match="config.json .* id 70 .*--delimiter.*<s>, </s>"):
        sharder.build(SAMPLE, out=out, tokenizer=stale)
    assert manifest_of(sharder.build(SAMPLE, out=out, tokenizer=stale, delimiter="</s>"))["eos"] is None
    fitting = tokenizer_folder(tmp_path / "fitting", config={"bos_token_id": 1})
    assert tokens_in(sharder.build(SAMPLE, out=tmp_path / "other", tokenizer=fitting))[0] == 1


def decoder_of(*tokens):
    return {str(number): {"content": text, "special": special} | FLAGS for number, text, special in tokens}


CONFIG = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|go|>"}
LISTED = decoder_of((259, "<|go|>", True), (260, "<why>", False))


@pytest.mark.parametrize(
    "beside",
    [
        {"tokenizer_config": CONFIG | {"added_tokens_decoder": LISTED}},
        {"tokenizer_config": CONFIG, "added_tokens": {"<|go|>": 259, "<why>": 260}},
    ],
)
def test_added_tokens_that_only_the_files_beside_list_are_used(tmp_path, out, beside):
    folder = tokenizer_folder(tmp_path / "tok", **beside)
    source = write_jsonl(tmp_path / "a.jsonl", ["a<why>b"])
    for _ in range(2):
        ids = tokens_in(sharder.build(source, out=out, tokenizer=folder)).tolist()
    encode = library_encoder(folder / "tokenizer.json")
    assert ids == [259, *encode("a"), 260, *encode("b")] and manifest_of(out)["vocab_size"] == 261
    transformers = pytest.importorskip("transformers")
    assert transformers.AutoTokenizer.from_pretrained(folder)("<|go|>a<why>b").input_ids == ids


def test_a_cached_tokenizer_needs_no_network_for_files_that_it_may_lack(hub, tmp_path, out):
    hub.publish("example/model", tokenizer_folder(tmp_path / "tok"))
    building, env = ["build", SAMPLE, "--tokenizer", "example/model", "--dry-run"], {"HF_HOME": str(tmp_path / "home")}
    cli(*building, env=env)
    next((tmp_path / "home").rglob("added_tokens.json")).unlink()  # the cache's note that there is none
    assert "Delimiter: '<s>'" in cli(*building, env=env | {"HF_HUB_OFFLINE": "1"}).stdout


def test_an_added_token_whose_id_does_not_fit_is_refused(tmp_path, out):
    folder = tokenizer_folder(
        tmp_path / "tok", tokenizer_config={"added_tokens_decoder": decoder_of((9, "<a>", False))}
    )
    with pytest.raises(SharderError, match="added token '<a>' the id 9"):
        sharder.build(SAMPLE, out=out, tokenizer=folder, delimiter=0)


def test_a_folder_is_not_extended_under_another_major_version(tmp_path, out):
    sharder.build(SAMPLE, out=out, tokenizer=tokenizer_folder(tmp_path / "tok"), shard_size=500, max_shards=3)
    other = "0.22.1" if version("tokenizers").startswith("1.") else "1.0.0"
    path = out / "manifest.json"
    path.write_text(path.read_text().replace(f"tokenizers {version('tokenizers')}", f"tokenizers {other}"))
    with pytest.raises(SharderError, match=f"pip install .?tokenizers=={other}"):
        sharder.resume(out, max_shards=4)
    (out / "data_train_000001.npy").unlink()
    cli_here("verify", out, "--repair")
    assert num_shards(out) == 3


@pytest.mark.parametrize("part", ["", "tokenizer"])
def test_a_shard_folder_gives_its_tokenizer_with_its_delimiter(tmp_path, out, part):
    folder = tokenizer_folder(tmp_path / "tok", tokenizer_config={"bos_token": "<s>", "eos_token": "</s>"})
    for name, options in (("json", {"tokenizer": folder, "delimiter": "a"}), ("ranks", {"delimiter": 198})):
        first = sharder.build(SAMPLE, out=tmp_path / name, **options)
        for _ in range(2):
            second = sharder.build(SAMPLE, out=out / name, tokenizer=first / part)
        assert np.array_equal(tokens_in(second), tokens_in(first)) and manifest_of(second)["eos"] in (1, 50256)
    with_another = sharder.build(SAMPLE, out=out / "another", tokenizer=first, delimiter=50256)
    assert np.array_equal(tokens_in(with_another), stream_of(SAMPLE_TEXTS))


def test_transformers_loads_the_copy_with_its_special_tokens(tmp_path, out):
    transformers = pytest.importorskip("transformers")
    folder = tokenizer_folder(tmp_path / "tok", tokenizer_config={"bos_token": "<s>", "eos_token": "</s>"})
    sharder.build(write_jsonl(tmp_path / "a.jsonl", [ENGLISH]), out=out, tokenizer=folder)
    loaded = transformers.AutoTokenizer.from_pretrained(out / "tokenizer")
    assert (loaded.bos_token_id, loaded.eos_token_id, loaded.pad_token_id, len(loaded)) == (0, 1, 2, 259)
    assert [0, *loaded(ENGLISH, add_special_tokens=False).input_ids] == tokens_in(out).tolist()
