"""The rule of --decontaminate in plain Python, as docs/reference/format.md words it, and texts to try it on."""

import json
import random
import unicodedata
from collections import Counter
from functools import cache

# Model-written.
QUESTIONS = {
    "English": "A baker sells 48 loaves on Monday and half as many on Tuesday. How many does she sell in both days?",
    "German": "Größere Bäckereien verkaufen montags 48 Brote und dienstags halb so viele. Wie viele sind es zusammen?",
    "Turkish": "İki fırıncı pazartesi kırk sekiz ekmek, salı günü bunun yarısını satıyor. Toplam kaç ekmek satılır?",
    "Russian": "Пекарь продаёт 48 буханок в понедельник и вдвое меньше во вторник. Сколько всего он продаёт?",
    "Greek": "Ένας φούρναρης πουλάει 48 καρβέλια τη Δευτέρα και τα μισά την Τρίτη. Πόσα πουλάει συνολικά;",
    "Arabic": "يبيع خباز ثمانية وأربعين رغيفا يوم الاثنين ونصف هذا العدد يوم الثلاثاء، فكم رغيفا يبيع في اليومين؟",
    "Hindi": "एक नानबाई सोमवार को अड़तालीस रोटियाँ बेचता है और मंगलवार को उसकी आधी। वह कुल कितनी रोटियाँ बेचता है?",
    "Chinese": "一位面包师星期一卖出48个面包，星期二卖出的数量是星期一的一半。两天一共卖出多少个？",
    "Japanese": "パン屋は月曜日に48個のパンを売り、火曜日にはその半分を売りました。合わせて何個ですか。",
    "Korean": "빵집 주인이 월요일에 빵 48개를 팔고 화요일에는 그 절반을 팔았습니다. 모두 몇 개를 팔았을까요?",
}


def is_letter(character):
    category = unicodedata.category(character)[0]
    return category in "LN" or (category == "M" and "\u0900" <= character <= "\u19ff")


@cache
def code_of(character):
    code = []
    plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).upper().casefold())
    for point in map(ord, filter(is_letter, plain if is_letter(character) else "")):
        if point < 128:
            code.append(point)
        elif 0x3400 <= point <= 0xA4CF or 0x20000 <= point <= 0x3FFFF:
            code += [128 + point % 127, 128 + point // 127 % 127, 128 + point // 127**2 % 127]
        elif 0x3000 <= point <= 0x33FF:
            code += [128 + point % 127, 128 + point // 127 % 127]
        else:
            code.append(128 + point % 127)
    return bytes(code[: len(character.encode())])


def letters(text):
    return b"".join(map(code_of, text))


def runs(field, length):
    return [field[at : at + length] for at in range(len(field) - length + 1)]


def telling_runs(rows):
    """For each row, a list of fields, the runs that a document must not have."""
    items = [tuple(dict.fromkeys(map(letters, fields))) for fields in rows]
    distinct = list(dict.fromkeys(items))
    holders = {field: [item for item in distinct if field in item] for item in distinct for field in item}

    def counts_for(field, item):
        count = len(holders[field])
        return item == holders[field][0] or count >= 100 or count >= max(10, len(distinct) / 20)

    short_runs = [[run for field in item if counts_for(field, item) for run in runs(field, 32)] for item in distinct]
    times = Counter(run for each in short_runs for run in each)
    in_items = Counter(run for each in short_runs for run in set(each))

    def of_field(field):
        starts = [at for at, run in enumerate(runs(field, 32)) if in_items[run] >= 10 or times[run] >= 100]
        common = {at + offset for at in starts for offset in range(32)}
        return [run for at, run in enumerate(runs(field, 50)) if len({*range(at, at + 50)} - common) >= 32]

    return [{run for field in item for run in of_field(field)} for item in items]


def rows_in(text, telling):
    """The numbers of the rows that it matches."""
    own = set(runs(letters(text), 50))
    return [number for number, each in enumerate(telling) if each & own]


def disguised(text, rng):
    text = rng.choice([str.upper, str.lower, str.title, str])(text)
    text = unicodedata.normalize(rng.choice(["NFC", "NFD", "NFKC"]), text)
    gaps = ["", " ", "  ", "\n", "\r\n", "\u00a0", "\u200b", " — ", ", ", "”", "**", "。"]
    return "".join(rng.choice(gaps) if each in " ,.?，。" else each for each in text)


def questions(count, seed=0, words=14):
    rng = random.Random(seed)
    return [" ".join("".join(rng.choices("abcdefghijkl", k=6)) for _ in range(words)) + "?" for _ in range(count)]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
