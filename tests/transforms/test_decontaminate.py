"""Reading a benchmark's items, and the rule by which a text matches one."""

import csv
import gzip
import json
import random
import unicodedata

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharder import SharderError
from sharder.sources.readers import parquet_footer
from sharder.transforms.decontaminate import examples, letters
from sharder.transforms.decontaminate.examples import locate_examples, pinned, read_examples, read_index
from sharder.transforms.decontaminate.index import Example, index_of
from tests import benchmark_text as model
from tests.benchmark_text import QUESTIONS, disguised, questions, write_rows


def index_over(*example_files):
    """Each is a list of rows of texts. A row's place is its file's number and its own."""
    return index_of(
        [
            [
                Example.of((file, row), [letters.letters_of(text.encode()).tobytes() for text in fields])
                for row, fields in enumerate(rows)
            ]
            for file, rows in enumerate(example_files)
        ]
    )


def found_in(index, *texts):
    matches = index.matches([text.encode() for text in texts])
    pairs = [
        (match.text, item) for match in matches for item, field in index.example_fields.tolist() if field == match.field
    ]
    return sorted({(text, *index.places[item]) for text, item in pairs})


def items_in(name):
    return read_examples(pinned(locate_examples(str(name))))


def test_known_letters():
    """These are released. If one fails, the code is wrong."""
    assert letters.letters_of("Ça va, STRAẞE ½ ﬁ™!".encode()).tobytes() == b"cavastrasse12fi"
    assert letters.letters_of("я か 中 한".encode()).tobytes().hex() == "d7" + "ace1" + "ca9e81" + "b484ce"


@pytest.mark.skipif(unicodedata.unidata_version != "14.0.0", reason="the model asks Python's own Unicode")
def test_every_character_has_the_models_letters():
    text = "".join(chr(point) for point in range(0x32000) if not 0xD800 <= point < 0xE000)
    assert letters.letters_of(text.encode()).tobytes() == model.letters(text)


@given(st.binary(max_size=40))
def test_bytes_that_are_no_text_fail_nothing(data):
    assert len(letters.letters_of(data)) <= len(data) + 3


@pytest.mark.parametrize("language", QUESTIONS)
def test_an_item_is_found_whatever_its_case_spacing_and_punctuation(language):
    index, rng = index_over([[each] for each in QUESTIONS.values()]), random.Random(0)
    texts = [f"{'x' * shift} {disguised(QUESTIONS[language], rng)} and so on" for shift in range(40)]
    assert found_in(index, *texts) == [(number, 0, list(QUESTIONS).index(language)) for number in range(40)]
    (match,) = index.matches([texts[7].encode()])
    assert index.shared_text(texts[7].encode(), match)[:20] in " ".join(texts[7].split())
    assert found_in(index, QUESTIONS[language][: len(QUESTIONS[language]) // 3]) == []


def test_fifty_letters_match_at_every_place_and_fortynine_never():
    item = questions(1, words=20)[0].replace(" ", "")
    index = index_over([[item]])
    for length, expected in ((50, 20 * 20), (49, 0)):
        texts = ["z" * shift + item[start : start + length] for shift in range(20) for start in range(20)]
        assert len(found_in(index, *texts)) == expected
    assert found_in(index, item[:40], item[40:80]) == []  # no run goes on into the next document
    assert found_in(index_over([[item[:40], item[40:80]]]), item) == []  # or field


@pytest.mark.parametrize("length", [35, 45, 49, 50, 120])
def test_an_instruction_matches_nothing_whatever_follows_it(length):
    instruction = "".join(random.Random(0).choices("mnopqrst", k=length))
    asked = questions(200)
    index = index_over([[f"{instruction} {each}"] for each in asked])
    assert found_in(index, *(f"{instruction} {each}" for each in questions(200, seed=1))) == []
    assert found_in(index, *asked) == [(number, 0, number) for number in range(200)]
    as_a_field = index_over([[instruction * 2, f"What is {number}?"] for number in range(10)])
    assert (
        found_in(as_a_field, instruction * 2) == []
        and len(as_a_field.too_short(0)) == len(as_a_field.with_common_text(0)) == 10
    )


def test_a_row_that_is_repeated_or_is_in_many_files_is_not_common():
    row = [QUESTIONS["English"]]
    assert found_in(index_over([row] * 200), row[0]) == [(0, 0, 0)]
    assert found_in(index_over(*[[row]] * 12), row[0]) == [(0, file, 0) for file in range(12)]


def test_a_question_with_many_answers_is_looked_for():
    asked, answers = questions(30), questions(360, seed=1)
    index = index_over([[asked[row // 12], answers[row]] for row in range(360)])
    assert found_in(index, asked[1]) == [(0, 0, row) for row in range(12, 24)]


@given(st.integers(0, 10**6))
def test_the_matches_are_the_models(seed):
    rng = random.Random(seed)
    phrases = ["".join(rng.choices("abé я中,", k=rng.randint(5, 70))) for _ in range(rng.randint(3, 30))] + ["0" * 70]

    def text():
        return "".join(rng.choices(phrases, k=rng.randint(0, 4)))

    example_files = [[[text() for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 40))] for _ in range(2)]
    texts = [disguised(text() + rng.choice(rng.choice(example_files[0]))[rng.randint(0, 40) :], rng) for _ in range(30)]
    index = index_over(*example_files)
    for file, rows in enumerate(example_files):
        telling = model.telling_runs(rows)
        items = [tuple(dict.fromkeys(map(model.letters, fields))) for fields in rows]
        expected = {
            (at, file, items.index(items[row])) for at, each in enumerate(texts) for row in model.rows_in(each, telling)
        }
        assert {each for each in found_in(index, *texts) if each[1] == file} == expected
        assert index.num_rows(index.examples_of(file)) == len(rows)
        assert index.num_rows(index.too_short(file)) == telling.count(set())


ASKED, ANSWERS = questions(30), questions(30, seed=1)
ROWS = [{"id": n, "q": ASKED[n], "choices": {"text": ["no", ANSWERS[n]], "label": [0, 1]}} for n in range(30)]
FIELDS = [(model.letters(ASKED[n]), model.letters(ANSWERS[n])) for n in range(30)]


def write_table(path, header, **options):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **options).writerows([*header, *([ASKED[n], "B", "B", ANSWERS[n]] for n in range(30))])


WRITERS = {
    "a.jsonl": lambda path: write_rows(path, ROWS),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(write_rows(path, ROWS).read_bytes())),
    "array.json": lambda path: path.write_text(json.dumps(ROWS, indent=1), "utf-16"),
    "lists.json": lambda path: path.write_text(json.dumps([[ASKED[n], ANSWERS[n]] for n in range(30)])),
    "object.json": lambda path: path.write_text(json.dumps({"version": "1", "examples": ROWS}, indent=1)),
    "deep.json": lambda path: path.write_text(json.dumps({"data": {"test": ROWS[:15], "dev": ROWS[15:], "n": 2}})),
    "by_id.json": lambda path: path.write_text(json.dumps({f"q{n}": ROWS[n] for n in range(30)})),
    "columns.json": lambda path: path.write_text(json.dumps({"q": ASKED, "a": ANSWERS})),
    "addresses.jsonl": lambda path: write_rows(
        path, [row | {"url": f"https://example.org/{'a' * 60}"} for row in ROWS]
    ),
    "binary.parquet": lambda path: pq.write_table(
        pa.table({"q": [each.encode() for each in ASKED], "image": [b"\x89PNG" * 40] * 30, "a": ANSWERS}), path
    ),
    "a.parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=7),
    "a.arrow": lambda path: pa.feather.write_feather(pa.Table.from_pylist(ROWS), path),
    "a.csv": lambda path: write_table(path, [["question", "a", "a", "answer"]]),
    "excel.csv": lambda path: write_table(path, [["Question", "A", "B", "Answer"]], delimiter=";"),
    "headerless.csv": lambda path: write_table(path, []),
    "a.tsv": lambda path: write_table(path, [["q", "a", "b", "c"]], delimiter="\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_text_field_of_a_row_counts(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert [item.fields for item in items_in(tmp_path / name)] == FIELDS


def test_no_row_of_a_table_without_a_header_is_lost(tmp_path):
    for rows in ([f"{ASKED[0]},,", *(f"{each},x,y" for each in ASKED[1:])], [f"{ASKED[0]},x"]):
        (tmp_path / "a.csv").write_text("\n".join(rows))
        assert [item.fields for item in items_in(tmp_path / "a.csv")] == [each[:1] for each in FIELDS[: len(rows)]]


def test_a_large_row_group_gives_its_nested_fields(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_footer, "MAX_GROUP_BYTES", 100)
    WRITERS["a.parquet"](tmp_path / "a.parquet")
    assert [item.fields for item in items_in(tmp_path / "a.parquet")] == FIELDS


def test_each_line_of_a_text_file_is_an_item(tmp_path):
    (tmp_path / "a.txt").write_bytes("\r\n\r\n".join(ASKED).encode("utf-8-sig"))
    items = items_in(tmp_path / "a.txt")
    assert [item.fields for item in items] == [each[:1] for each in FIELDS] and items[1].place == "a.txt, line 3"


def test_a_data_set_gives_all_its_splits(tmp_path, hub):
    repo = tmp_path / "repo"
    write_rows(repo / "main/test.jsonl", ROWS[:10])
    write_rows(repo / "main/train.jsonl", ROWS[10:])
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: train, path: main/train.jsonl}\n---\n"
    (repo / "README.md").write_text(card + QUESTIONS["English"])
    commit = hub.publish("owner/quiz", repo)
    for name in (repo, "owner/quiz", "hf://datasets/owner/quiz", f"hf://datasets/owner/quiz@{commit}/main/"):
        assert [item.fields for item in items_in(name)] == FIELDS
    for name in ("hf://datasets/owner/quiz/main/test.jsonl", "hf://datasets/owner/quiz/*/te*"):
        assert [item.fields for item in items_in(name)] == FIELDS[:10]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", json.dumps(ROWS[0]).encode() + b"\n{oops\n", r"a.jsonl, line 2: the record is not valid JSON"),
        (
            "a.txt",
            QUESTIONS["German"].encode("cp1252"),
            r"a.txt, line 1: the text is not valid UTF-8.*Save the file as UTF-8",
        ),
        ("a.txt", b"What is 2 + 2?\nWho?\n", "has 2 examples, but no example can be matched.* 50 consecutive letters"),
        ("a.txt", "".join(f"{ASKED[0]} {n}\n" for n in range(10)).encode(), "has 10 examples, but no example"),
        ("a.jsonl", b"", "has 0 examples"),
    ],
)
def test_a_file_that_cannot_serve_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SharderError, match=message):
        read_index([locate_examples(str(tmp_path / name))])


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.xyz", b"text", "--as only for the source, not for a benchmark file. Give the file a supported extension"),
        ("a.txt", b"caf\xe9 au lait", "--encoding only for the source, not for a benchmark file. Save the file as"),
        ("a.jsonl", b'{"q": "a"}\n{oops\n', None),
        ("a.parquet", b"not Parquet", None),
    ],
)
def test_the_note_on_flags_follows_only_advice_that_names_a_flag(tmp_path, name, content, note):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SharderError) as caught:
        items_in(tmp_path / name)
    assert (note in str(caught.value)) if note else ("only for the source" not in str(caught.value))


def test_an_empty_name_is_not_this_folder():
    with pytest.raises(SharderError, match="is empty"):
        locate_examples("")


def test_a_corpus_given_as_items_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_MOST_CHARACTERS", 1000)
    with pytest.raises(SharderError, match="over the limit"):
        items_in(write_rows(tmp_path / "a.jsonl", ROWS))
