"""--where keeps the same rows, whatever holds the table and however its numbers are stored."""

import json
import operator
import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather

import sharder
from sharder.format.recipe import Cursor, Source
from sharder.sources.python import RecordFeed
from sharder.sources.readers.columns import as_printed
from sharder.transforms.where import parse_conditions
from tests.helpers import (
    cli_here,
    documents_of,
    feed_of,
    make_texts,
    manifest_of,
    reading_of,
    stream_of,
    tokens_in,
    write_parquet,
)

SIGNS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
FRACTIONS = ["0.1", "0.3", "0.7", "0.701", "-0.7", "2", "3.3"]
FLOATS = [*FRACTIONS, "nan", "inf"]
KINDS = {  # the Python type of a value, its Arrow type, and the values to draw from
    "float16": (np.float16, pa.float16(), FLOATS),
    "float32": (np.float32, pa.float32(), FLOATS),
    "float64": (float, pa.float64(), FLOATS),
    "decimal": (Decimal, pa.decimal128(9, 3), FRACTIONS),
    "large decimal": (Decimal, pa.decimal128(22, 2), [str(2**53 + step) for step in range(3)]),
    "int64": (np.int64, pa.int64(), [str(2**53 + step) for step in range(3)]),
}


def rows_kept(source, where):
    if hasattr(source, "suffix"):
        feed = feed_of(source, where=where)
    else:
        feed = RecordFeed(Source("python", "rows"), source, reading_of(where=where))
    texts = [text for chunk in feed.chunks(Cursor()) for _, text in documents_of(chunk, feed)]
    return [int(text) for text in texts if isinstance(text, bytes)]


def sources_of(folder, printed, make, arrow_type):
    """Yield one table in every form, each with its name and the column to test."""
    import datasets
    import pandas

    texts = [str(row) for row in range(len(printed))]
    values = [each and make(each) for each in printed]
    scores = pa.array(values, arrow_type)
    table = pa.table({"text": texts, "x": scores, "meta": pa.StructArray.from_arrays([scores], ["x"])})
    pq.write_table(table, folder / "a.parquet")
    feather.write_feather(table, folder / "a.arrow")
    coded = pa.DictionaryArray.from_arrays(pa.array(range(len(texts)), mask=np.array([not x for x in printed])), scores)
    feather.write_feather(pa.table({"text": texts, "x": coded}), folder / "coded.arrow")
    (folder / "a.csv").write_text("text,x\n" + "".join(f"{row},{x or ''}\n" for row, x in enumerate(printed)))
    in_json = {None: "null", "nan": "NaN", "inf": "Infinity"}
    lines = (f'{{"text": "{row}", "x": {in_json.get(x, x)}}}\n' for row, x in enumerate(printed))
    (folder / "a.jsonl").write_text("".join(lines))
    dataset = datasets.Dataset(table, fingerprint="0")
    with_nested = {
        "parquet": folder / "a.parquet",
        "arrow": folder / "a.arrow",
        "dataset": dataset,
        "iterable dataset": dataset.to_iterable_dataset(),
        "arrow frame": table.to_pandas(types_mapper=pandas.ArrowDtype),
        "dicts": [{"text": text, "x": x, "meta": {"x": x}} for text, x in zip(texts, values, strict=True)],
    }
    if make is np.int64:  # pandas itself turns nested integers into floats, if one of them is null
        yield "arrow frame", with_nested.pop("arrow frame"), "x"
    yield from ((name, source, column) for name, source in with_nested.items() for column in ("x", "meta.x"))
    yield from ((name, folder / name, "x") for name in ("coded.arrow", "a.csv", "a.jsonl"))
    frame = table.drop_columns("meta").to_pandas(integer_object_nulls=True)
    yield "frame", frame, "x"
    yield "frame of objects", frame.assign(x=pandas.Series(values, dtype=object)), "x"
    if make is np.float32:
        yield from ((dtype, frame.astype({"x": dtype}), "x") for dtype in ("category", "Float32"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data(), sign=st.sampled_from(list(SIGNS)))
def test_every_source_keeps_the_same_rows(tmp_path_factory, kind, data, sign):
    make, arrow_type, numbers = KINDS[kind]
    limit = data.draw(st.sampled_from([each for each in numbers if Decimal(each).is_finite()]))
    printed = [limit, *data.draw(st.lists(st.sampled_from([*numbers, None]), max_size=8))]
    expected = [
        row for row, x in enumerate(printed) if x not in (None, "nan") and SIGNS[sign](Decimal(x), Decimal(limit))
    ]
    for name, source, column in sources_of(tmp_path_factory.mktemp("where"), printed, make, arrow_type):
        assert rows_kept(source, f"{column}{sign}{limit}") == expected, (name, column)


def test_a_row_on_the_limit_is_kept(tmp_path):
    import pandas

    texts, scores = ["Low.", "On the limit.", "High."], ["0.1", "0.7", "0.9"]
    decimals = write_parquet(tmp_path / "a.parquet", texts, x=list(map(Decimal, scores)))
    frame = pandas.DataFrame({"text": texts, "x": np.array(scores, np.float32)})
    for number, source in enumerate((decimals, frame)):
        built = sharder.build(source, out=tmp_path / str(number), where=["x>=0.7", "x<=0.7"])
        assert np.array_equal(tokens_in(built), stream_of(texts[1:2]))


def test_a_folder_that_compared_stored_numbers_is_repaired_and_extended_by_that_rule(tmp_path, out):
    texts = make_texts(30)
    path = write_parquet(tmp_path / "a.parquet", texts, x=[Decimal("0.1"), Decimal("0.7")] * 15)
    options = {"out": out, "shard_size": 500, "val_tokens": 0}
    sharder.build(path, where="x<0.7", max_shards=2, **options)  # which keeps what x<=0.7 keeps under that rule
    manifest = manifest_of(out)
    manifest["recipe"]["reading"]["where"] = ["x<=0.7"]
    del manifest["recipe"]["reading"]["numbers_as_printed"]
    (out / "manifest.json").write_text(json.dumps(manifest))
    (out / manifest["shards"][1]["file"]).unlink()
    cli_here("verify", out, "--repair")
    assert np.array_equal(tokens_in(sharder.build(path, where="x<=0.7", **options)), stream_of(texts[::2]))


def test_a_whole_number_in_float16_is_compared_exactly():
    assert as_printed(np.float16(4112)) == 4112 and as_printed(np.float16(0.7)) == 0.7


@pytest.mark.parametrize(
    ("condition", "advice"),
    [
        ("value!=de,fr", "not a list"),
        ("value==de|fr", "not a list"),
        ("value!=null", "cannot test for null"),
        ("value==None", "cannot test for null"),
        ("value>=4,5", "neither a number nor a date"),
        ("value>=$MIN", "variable that was not replaced"),
        ("value!={limit}", "variable that was not replaced"),
        ("value<stars", "neither a number nor a date"),
        ("value!=“en”", "curly quotes"),
        ("value<10k", "neither a number nor a date"),
        ("value>=06/01/2024", "neither a number nor a date"),
    ],
)
def test_a_value_that_is_probably_not_text_is_refused_unless_it_is_quoted(out, condition, advice):
    sign, value = re.fullmatch(r"value([<>=!]+)(.*)", condition).groups()
    rows = [{"text": f"row {number}", "value": each} for number, each in enumerate(["0", value, "~"])]
    with pytest.raises(sharder.UsageError, match=advice) as caught:
        sharder.build(rows, out=out, where=condition, val_tokens=0)
    quoted = re.search(r'write --where "(.*)"', str(caught.value))[1]
    sharder.build(rows, out=out, where=quoted, val_tokens=0)
    compare = {"!=": operator.ne, "==": operator.eq, ">=": operator.ge, "<": operator.lt}[sign]
    assert np.array_equal(tokens_in(out), stream_of(row["text"] for row in rows if compare(row["value"], value)))


@pytest.mark.parametrize("condition", ["lang==nan", "licence!=none", "id==10k", "dump>=CC-MAIN-2020", "day>=2024-06"])
def test_ordinary_text_needs_no_quotes(condition):
    assert isinstance(parse_conditions([condition])[0].constant, str)
