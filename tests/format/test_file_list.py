"""A manifest's list of source files is kept as JSON text until it is needed, and is validated all the same."""

import json
import random

from sharder.format import records
from sharder.format.manifest import parse_json
from sharder.format.recipe import FileList, Source, SourceFile

NAME_PIECES = [*'ab/ "\\\n\x7f{}[],é🙂\udcff', '{"path": ', '"files": [', "NaN"]


def some_source(rng):
    def name():
        return "".join(rng.choices(NAME_PIECES, k=rng.randrange(5)))

    files = [SourceFile(name(), rng.choice([0, 9, 95]), name(), rng.randrange(2**62)) for _ in range(rng.randint(1, 3))]
    return Source("local", name(), files=files)


def loaded(parse, data):
    try:
        return records.load(Source, parse(data))
    except ValueError as error:
        return str(error)


def test_the_text_is_as_the_json_module_writes_it_and_is_not_parsed_early():
    rng = random.Random(0)
    for _ in range(300):
        source = some_source(rng)
        assert source.files.as_json().decode() == json.dumps(list(map(vars, source.files)))
        files = loaded(parse_json, records.dumps(source).encode()).files
        assert isinstance(files, FileList) and len(files) == len(source.files) and files._files is None
        assert list(files) == list(source.files) and files == source.files


def test_damaged_text_gives_the_same_result_or_error_as_with_the_json_module():
    rng = random.Random(0)
    for _ in range(3000):
        data = bytearray(records.dumps(some_source(rng)).encode())
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(3)] = rng.choices(b'{}[]",\\u-.09 \n\xff', k=rng.randrange(3))
        assert loaded(parse_json, bytes(data)) == loaded(json.loads, bytes(data))
    for number in (b"9223372036854775807", b"9223372036854775808", b"NaN"):
        data = records.dumps(Source("local", "", files=[SourceFile("a", 5)])).encode().replace(b"5", number)
        assert loaded(parse_json, data) == loaded(json.loads, data)
