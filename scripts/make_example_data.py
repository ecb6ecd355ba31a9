"""Write the small example data that the manual uses into the folder example/.

    python scripts/make_example_data.py

The texts are random combinations of the model-written sentences in data/sample.jsonl, and generated sums. They are the
same on every run and on every machine. They are useful for trying commands, but not for training a real model.
"""

import csv
import json
import random
import re
from pathlib import Path

SAMPLE = Path(__file__).resolve().parent.parent / "data/sample.jsonl"
OUT = Path("example")

# Only `random()` and `choices()` are used, because Python keeps their results the same in every version.
rng = random.Random(0)


def number(low: int, high: int) -> int:
    return low + int(rng.random() * (high - low + 1))


def read_sentences() -> list[str]:
    texts = [json.loads(line)["text"] for line in SAMPLE.read_text("utf-8").splitlines()]
    sentences = [sentence for text in texts for sentence in re.split(r"(?<=[.?])\s+", text)]
    # A document that quotes data/quiz.jsonl is added separately, so that there is exactly one.
    return [
        each for each in sentences if re.fullmatch(r"[A-Z][\w ,:;'-]{25,}\.", each, re.ASCII) and "keeper" not in each
    ]


def write_jsonl(name: str, rows: list[dict]) -> None:
    (OUT / name).write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8", newline="\n")


def main() -> None:
    sentences = read_sentences()

    def paragraph(most_sentences: int) -> str:
        return " ".join(rng.choices(sentences, k=number(4, most_sentences)))

    (OUT / "notes").mkdir(parents=True, exist_ok=True)

    texts = [paragraph(40) for _ in range(1950)]
    texts[700] += " The keeper climbed the ninety-four steps at dusk, as she had every evening for eleven years."
    texts += texts[::39]
    pages = [
        {"text": text, "url": f"https://example.org/{row}", "score": number(1, 5)} for row, text in enumerate(texts)
    ]
    write_jsonl("web.jsonl", pages)
    print("example/web.jsonl     2,000 rows with text, url and score. 50 of them are duplicates.")

    sums = [(number(100, 9999), number(100, 9999)) for _ in range(5000)]
    write_jsonl("math.jsonl", [{"text": f"The sum of {a} and {b} is {a + b}."} for a, b in sums])
    print("example/math.jsonl    5,000 rows with text.")

    write_jsonl("qa.jsonl", [{"question": f"What is {a} minus {b}?", "answer": str(a - b)} for a, b in sums[:1000]])
    print("example/qa.jsonl      1,000 rows with question and answer.")

    with (OUT / "articles.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "title", "body", "score"])
        writer.writerows([row, f"Article {row}", paragraph(20), number(1, 5)] for row in range(500))
    print("example/articles.csv  500 rows with id, title, body and score.")

    for note in range(100):
        (OUT / f"notes/{note:03d}.txt").write_text(paragraph(20) + "\n", "utf-8", newline="\n")
    print("example/notes/        100 text files.")


if __name__ == "__main__":
    main()
