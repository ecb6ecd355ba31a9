"""Loader.once and load_tokenizer: what a validation loss in bits per byte needs."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import sharder
from sharder import Loader
from tests.helpers import (
    EOT,
    SAMPLE_TEXTS,
    TINY_TOKENIZER,
    counting_folder,
    gpt2,
    llama_style,
    loaders_of_ranks,
    tokens_in,
    write_jsonl,
)


def one_pass(loaders, **options):
    """The rows of all ranks in global order, as x and y."""
    steps = zip(*(loader.once(**options) for loader in loaders), strict=True)
    return np.concatenate([np.stack(batch) for step in steps for batch in step], axis=1)


@given(
    sizes=st.lists(st.integers(7, 40), min_size=1, max_size=4),
    shape=st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 6)),
    max_tokens=st.none() | st.integers(1, 200),
    mode=st.sampled_from([{}, {"shuffle": False}, {"seed": 3, "shuffle_group": 2}]),
)
def test_each_token_is_a_target_once_in_the_same_context_on_any_ranks(tmp_path_factory, sizes, shape, max_tokens, mode):
    world_size, batch_size, seq_len = shape
    folder = counting_folder(tmp_path_factory.mktemp("data"), sizes, first=10)
    x, y = one_pass(loaders_of_ranks(folder, *shape, **mode), max_tokens=max_tokens, ignore_index=-1)
    targets = list(range(11, 10 + sum(sizes)))[:max_tokens]
    assert y.ravel().tolist() == targets + [-1] * (-len(targets) % (world_size * batch_size * seq_len))
    assert np.array_equal(x, np.where(y < 0, 0, y - 1)) and x.shape[1] == seq_len


def test_a_pass_covers_each_folder_of_a_mix_and_leaves_the_loader_where_it_is(tmp_path):
    mix = {counting_folder(tmp_path / "a", [9, 4]): 5, counting_folder(tmp_path / "b", [8], first=100): 0}
    loaders = loaders_of_ranks(mix, 2, 2, 2)
    next(loaders[0])
    state = loaders[0].state_dict()
    _, y = one_pass(loaders)
    assert y[y != -100].tolist() == [*range(1, 13), *range(101, 108)]
    _, y = one_pass(loaders, max_tokens="5")
    assert y[y != -100].tolist() == [1, 2, 101, 102, 103] and loaders[0].state_dict() == state
    with pytest.raises(sharder.UsageError, match="max_tokens"):
        loaders[0].once(0)


def test_padding_adds_no_documents(tmp_path):
    loader = Loader(counting_folder(tmp_path, [10], first=5, delimiter=0), 2, 8)
    ((x, _),) = loader.once()
    assert loader.cu_seqlens(x).tolist() == [0, 8, 16]


def test_the_folders_tokenizer(corpus):
    tokenizer = pickle.loads(pickle.dumps(sharder.load_tokenizer(corpus.built)))
    assert (tokenizer.vocab_size, tokenizer.delimiter, Loader(corpus.built, 1, 4).vocab_size) == (50257, EOT, 50257)
    text = "Ünïcode 🙂 and <|endoftext|> as text"
    assert tokenizer.encode(text) == gpt2().encode_ordinary(text)
    assert tokenizer.decode(np.array([EOT, *tokenizer.encode(text)], np.uint16)) == f"<|endoftext|>{text}"
    assert tokenizer.token_bytes[corpus.stream].sum() == len("".join(corpus.texts).encode())
    with pytest.raises(sharder.UsageError, match="-100 is not an id"):
        tokenizer.decode([5, -100])
    with pytest.raises(sharder.UsageError, match="one row"):
        tokenizer.decode(np.zeros((2, 2), int))


def test_an_unknown_tokenizer_or_vocabulary_is_named(tmp_path):
    with pytest.raises(sharder.SharderError, match="adopt .* --tokenizer"):
        sharder.load_tokenizer(counting_folder(tmp_path, [9]))
    with pytest.raises(sharder.SharderError, match="--vocab-size"):
        Loader(tmp_path, 1, 2).vocab_size  # noqa: B018


def counted_bytes(tmp_path, texts, **options):
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    folder = sharder.build(source, out=tmp_path / "out", val_tokens=0, workers=1, **options)
    return sharder.load_tokenizer(folder).token_bytes[tokens_in(folder)].sum()


TEXTS = [*SAMPLE_TEXTS, "  two\n\n\tlines, <s> <0x41> 中文 🙂", "x"]


def test_token_bytes_of_a_byte_level_tokenizer_add_up_to_the_source(tmp_path, caplog):
    assert counted_bytes(tmp_path, TEXTS, tokenizer=TINY_TOKENIZER, delimiter=299) == len("".join(TEXTS).encode())
    assert "not exact" not in caplog.text


def test_token_bytes_of_a_sentencepiece_tokenizer_have_one_more_for_each_document(tmp_path, caplog):
    counted = counted_bytes(tmp_path, TEXTS, tokenizer=llama_style(tmp_path / "llama.json"), delimiter="<s>")
    assert counted == len("".join(TEXTS).encode()) + sum(map(bool, TEXTS))
    added = json.loads((tmp_path / "llama.json").read_text())["added_tokens"][-1]
    assert (added["content"], sharder.load_tokenizer(tmp_path / "out").token_bytes[added["id"]]) == ("▁▁▁▁", 4)
    assert "not exact" not in caplog.text


def test_token_bytes_warns_of_a_tokenizer_that_loses_text(tmp_path, caplog):
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "[SEP]": 1, "ab": 2, "##c": 3}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["[UNK]", "[SEP]"])
    assert counted_bytes(tmp_path, ["abc ab"], tokenizer=tokenizer, delimiter="[SEP]") == len(" abc ab")
    assert "token_bytes is not exact" in caplog.text
