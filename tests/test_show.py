"""sharder show."""

import json

import numpy as np
import pytest

import sharder
from tests.helpers import EOT, cli, gpt2, write_jsonl


def show(*arguments):
    return json.loads(cli("show", *arguments, "--json").stdout)


@pytest.mark.parametrize(
    ("flags", "options", "step"),
    [
        ([], {}, 3),
        (["--seed", 5, "--shuffle-group", 2], {"seed": 5, "shuffle_group": 2}, 900),
        (["--no-shuffle"], {"shuffle": False}, 0),
    ],
)
def test_a_step_lists_the_documents_that_the_loader_served(corpus, flags, options, step):
    x, y = sharder.Loader(corpus.built, 8, 100, **options).batch(step)
    shown = show(corpus.built, "--step", step, "--tokens-per-step", 800, "--seq-len", 100, *flags)
    train = corpus.stream[corpus.shard_size :]
    assert np.array_equal([train[at + 1 : at + 101] for at in shown["windows"]], y) and len(x) == 8
    rows = np.cumsum(corpus.stream == EOT)[corpus.shard_size :] - 1
    expected = list(dict.fromkeys(row for at in shown["windows"] for row in rows[at : at + 101].tolist()))
    found = [400 * int(each["source_file"][:3]) + each["source_row"] for each in shown["documents"]]
    assert found == expected and shown["epoch"] == step * 8 // ((len(train) - 1) // 100)
    for row, each in zip(found, shown["documents"], strict=True):
        assert each["document"] is None or each["text"] == corpus.texts[row]


def test_grep_keeps_the_documents_with_the_text(corpus):
    step = [corpus.built, "--step", 1, "--tokens-per-step", "2k", "--seq-len", 100]
    texts = [each["text"] for each in show(*step)["documents"]]
    kept = [text for text in texts if "Greenland" in text]
    assert 0 < len(kept) < len(texts)
    assert [each["text"] for each in show(*step, "--grep", "Greenland")["documents"]] == kept
    assert len(cli("show", *step, "--grep", "Greenland").stdout.splitlines()) == 1 + len(kept)


def test_a_document_by_token_with_its_row_from_the_hub(hub, corpus, fineweb, out):
    cli(*fineweb)
    row = int(np.count_nonzero(corpus.stream[: corpus.shard_size + 200_001] == EOT)) - 1
    (shown,) = show(out, "--token", "200k", "--source")["documents"]
    assert shown["source"] == {
        "text": corpus.texts[row],
        "url": f"https://example.org/{row % 400}",
        "int_score": row % 5,
    }
    assert shown["source_url"].endswith(f"sample/10BT/00{row // 400}_00000.parquet")
    assert shown["tokens"] == 1 + len(gpt2().encode_ordinary(corpus.texts[row]))
    assert corpus.texts[row] in cli("show", out, "--document", shown["document"]).stdout
    assert "has documents 0 to" in cli("show", out, "--document", 5000, status=1).stderr


def test_control_characters_never_reach_the_terminal(tmp_path, out):
    text = "red \x1b[31m bell \x07 back \r\x9b2J \u202eflipped"
    sharder.build(write_jsonl(tmp_path / "a.jsonl", [text]), out=out, val_tokens=0)
    for arguments in (["--document", 0, "--source"], ["--step", 0, "--tokens-per-step", 4, "--seq-len", 4]):
        printed = cli("show", out, *arguments).stdout
        assert r"\x1b[31m" in printed and printed.replace("\n", "").isprintable()
    assert show(out, "--document", 0)["documents"][0]["text"] == text
