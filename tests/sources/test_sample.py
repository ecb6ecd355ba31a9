"""The estimate under a filter, and the validation that follows from it."""

import gzip
import json

import numpy as np
import pytest

import sharder
from sharder import SharderError
from sharder.building import plan
from sharder.sources import chunks, sample
from sharder.sources.readers import parquet, stream
from tests.helpers import cli_here, feed_of, make_texts, manifest_of, stream_of, tokens_in, write_parquet

TEXTS = make_texts(1000, words=20)
ROWS = [{"text": text, "n": row} for row, text in enumerate(TEXTS)]
KINDS = ["jsonl", "jsonl.gz", "csv", "parquet", "one row group", "list", "frame", "dataset"]


@pytest.fixture(autouse=True)
def _small_samples(monkeypatch):
    """Make a source of 120 kB stand for one that is far larger than its samples."""
    for module in (chunks, stream, parquet):
        monkeypatch.setattr(module, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(plan, "_SAMPLE_BYTES", 5000)
    monkeypatch.setattr(sample, "_WINDOW_BYTES", 1000)
    monkeypatch.setattr(sample, "PORTION_BYTES", 1000)
    monkeypatch.setattr(sample, "_MOST_GROUP_BYTES", 8000)
    monkeypatch.setattr("sharder.sources.readers.stream._GZIP_BLOCK_BYTES", 100)


def source_of(kind, folder):
    import datasets
    import pandas

    if kind in ("list", "frame", "dataset"):
        return {"list": list, "frame": pandas.DataFrame, "dataset": datasets.Dataset.from_list}[kind](ROWS)
    if kind in ("parquet", "one row group"):
        return write_parquet(folder / "a.parquet", TEXTS, 10 if kind == "parquet" else 1000, n=range(1000))
    data = "".join(json.dumps(row) + "\n" for row in ROWS)
    if kind == "csv":
        data = pandas.DataFrame(ROWS).to_csv(index=False)
    (folder / f"a.{kind}").write_bytes(gzip.compress(data.encode()) if kind.endswith(".gz") else data.encode())
    return folder / f"a.{kind}"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("where", "kept"), [("n>=750", TEXTS[750:]), ("n<100", TEXTS[:100])], ids=["late", "early"])
def test_the_estimate_covers_the_whole_source(tmp_path, out, kind, where, kept):
    sharder.build(source_of(kind, tmp_path), out=out, where=where)
    expected = stream_of(kept)
    assert np.array_equal(tokens_in(out), expected)
    assert manifest_of(out)["estimated_tokens"] == pytest.approx(len(expected), rel=0.35)
    assert len(tokens_in(out, "val")) == pytest.approx(len(expected) / 100, rel=0.35)


@pytest.mark.parametrize("kind", KINDS[:5])
def test_windows_that_cover_the_source_give_every_row_once(tmp_path, kind):
    feed = feed_of(source_of(kind, tmp_path))
    taken = sample.spread_sample(feed, 300)
    assert [text.decode() for each in taken for _, text in chunks.documents(each.chunk, feed.reading)] == TEXTS
    assert [each.weight for each in taken] == pytest.approx([1] * len(taken))


@pytest.mark.slow
@pytest.mark.real_workers
def test_rows_that_map_drops_count_too_for_any_number_of_workers(tmp_path):
    def late_rows(row):
        return row["text"] if row["n"] >= 750 else None

    source = source_of("jsonl", tmp_path)
    one, two = (sharder.build(source, out=tmp_path / str(n), map=late_rows, workers=n) for n in (1, 2))
    assert np.array_equal(tokens_in(one, "val"), tokens_in(two, "val"))
    assert len(tokens_in(one, "val")) == pytest.approx(len(stream_of(TEXTS[750:])) / 100, rel=0.35)


@pytest.mark.parametrize("is_generator", [False, True])
def test_a_filter_that_the_sample_misses_needs_val_tokens(tmp_path, out, is_generator):
    def build(**options):
        return sharder.build(iter(ROWS) if is_generator else ROWS, out=out, where="n==999", **options)

    with pytest.raises(SharderError, match="sample of the source has no documents.*--val-tokens"):
        build()
    assert np.array_equal(tokens_in(build(val_tokens=1)), stream_of(TEXTS[999:]))
    assert manifest_of(out)["estimated_tokens"] is None


def test_one_lucky_find_does_not_give_everything_to_validation(out):
    text = "word " * 200  # which fills a window
    rows = [{"text": text, "n": row} for row in range(10_000)]
    lucky = next(sample._windows(len(rows), 64, 1)).span.start
    built = sharder.build(rows, out=out, where=f"n=={lucky}", max_shards=1)
    assert np.array_equal(tokens_in(built, "val"), stream_of([text])[: len(stream_of([text])) // 2])


def test_a_tiny_source_has_validation_unless_none_is_asked_for(tmp_path):
    expected = stream_of(["A few words."])
    built = sharder.build(["A few words."], out=tmp_path / "a")
    assert (tokens_in(built, "val").tolist(), tokens_in(built, "train").tolist()) == ([expected[0]], [*expected[1:]])
    assert manifest_of(sharder.build(["A few words."], out=tmp_path / "b", val_tokens=0))["recipe"]["val_tokens"] == 0


def test_few_files_of_a_large_remote_source_are_read(hub, tmp_path, out):
    for number in range(250):
        write_parquet(tmp_path / f"in/{number:03}.parquet", TEXTS[4 * number : 4 * number + 4], n=[number] * 4)
    hub.publish("example/set", tmp_path / "in")
    asked = set()
    hub.fault = lambda seen: asked.update(part for part in seen.path.split("/") if ".parquet" in part)
    building = ["build", "example/set", "--data-files", "*.parquet", "--where", "n>=125", "--out", out]
    plan = json.loads(cli_here(*building, "--dry-run", "--json").stdout)
    assert plan["tokens"] == pytest.approx(len(stream_of(TEXTS[500:])), rel=0.35)
    assert plan["chosen"]["first_document"] and 16 <= len({name.partition("?")[0] for name in asked}) < 80
