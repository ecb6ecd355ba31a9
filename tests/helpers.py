"""Corpora, the reference tokenizer and ways to run the command."""

import gc
import io
import json
import os
import random
import re
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sharder
from sharder import transforms, units
from sharder.folder.files import retry_while_in_use, sha256
from sharder.folder.lock import has_writer
from sharder.folder.state import FolderState
from sharder.format import layout
from sharder.format.recipe import Selection
from sharder.options import SourceOptions, check_options
from sharder.sources import locate
from sharder.sources.arguments import parse_reading
from sharder.sources.chunks import documents
from sharder.sources.file_feed import FileFeed
from sharder.storage.local import LocalStorage
from sharder.tokenizer.engine import ALL_CUTS, last_cut
from sharder.transforms.where import FilterRows

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "data/sample.jsonl"
SAMPLE_TEXTS = [json.loads(line)["text"] for line in SAMPLE.read_text("utf-8").splitlines()]
TINY_TOKENIZER = ROOT / "tests/fixtures/v1/folder/tokenizer/tokenizer.json"  # its 299 is <|endoftext|>
SHARDER = [sys.executable, "-m", "sharder"]
FINEWEB = "HuggingFaceFW/fineweb"
EOT = 50256
C4_FILES = [
    "en/c4-train.00000-of-01024.json.gz",
    "en/c4-train.00001-of-01024.json.gz",
    "en/c4-validation.00000-of-00008.json.gz",
    "realnewslike/c4-train.00000-of-00512.json.gz",
]

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or limits")


@cache
def gpt2_files():
    from huggingface_hub import hf_hub_download

    return {name: Path(hf_hub_download("openai-community/gpt2", name)) for name in ("merges.txt", "vocab.json")}


@cache
def gpt2():
    """tiktoken's GPT-2, loaded by tiktoken's own code."""
    import tiktoken
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks
    from tiktoken_ext.openai_public import r50k_pat_str

    ranks = data_gym_to_mergeable_bpe_ranks(*map(str, gpt2_files().values()))
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def stream_of(texts):
    """What build-nanogpt's script would make of the texts."""
    return np.array([each for text in texts for each in (EOT, *gpt2().encode_ordinary(text))], np.uint16)


def ids_by(engine, texts):
    """Each text's ids from one of sharder's engines, without its delimiter."""
    encoded = engine.encode([text.encode() for text in texts])
    ids, starts = encoded.ids.tolist(), encoded.starts.tolist()
    return [ids[start + 1 : end] for start, end in zip(starts, [*starts[1:], len(ids)], strict=True)]


def make_texts(count, seed=0, words=200):
    rng, vocabulary = random.Random(seed), " ".join(SAMPLE_TEXTS).split(" ")
    return [" ".join(rng.choices(vocabulary, k=rng.randint(1, 2 * words))) for _ in range(count)]


def write_parquet(path, texts, group_rows=100, compression="snappy", **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"text": texts, "url": [f"https://example.org/{row}" for row in range(len(texts))]} | columns)
    pq.write_table(table, path, row_group_size=group_rows, compression=compression)
    return path


def write_in_small_pages(path, texts, group_rows=300, compression="snappy", **columns):
    path.parent.mkdir(exist_ok=True)
    pages = {"data_page_size": 9000, "write_batch_size": 5, "dictionary_pagesize_limit": 20_000}
    pq.write_table(pa.table(columns | {"text": texts}), path, group_rows, compression=compression, **pages)
    return path


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    return path


def reading_of(**options):
    options = check_options(SourceOptions, options)
    return transforms.for_text(options, parse_reading(options))[0]


def documents_of(chunk, feed):
    """Each row's number with its text, or with the reason why it is left out."""
    return documents(chunk, feed.reading, [FilterRows(feed.reading).rows] if feed.reading.where else [])


def feed_of(path, **options):
    reading = reading_of(**options)
    cutter = partial(last_cut, re.compile("|".join(ALL_CUTS)))
    source = locate.find_local_files([str(path)], Selection(), reading, None).source
    return FileFeed(source, reading, cutter, LocalStorage(Path(source.root)))


def manifest_of(folder):
    return json.loads(retry_while_in_use((folder / "manifest.json").read_text))


def save_manifest(folder, manifest):
    replace(FolderState.load(folder), manifest=manifest).save()


def record_as_it_is(folder):
    """Give the manifest the hashes that the files have now, as another program that writes the format might."""
    manifest = FolderState.load(folder).manifest
    for number, shard in enumerate(manifest.shards):
        hashes = {"sha256": sha256(folder / shard.file), "index_sha256": sha256(folder / layout.index_name(number))}
        manifest.shards[number] = replace(shard, **hashes)
    save_manifest(folder, manifest)


def last_run_of(folder):
    return FolderState.load(folder).last_run


def tokens_in(folder, split=None):
    shards = [shard for shard in manifest_of(folder)["shards"] if split in (None, shard["split"])]
    return np.concatenate([np.load(folder / shard["file"]) for shard in shards])


def contents(folder):
    """The hash of every file but the manifest and sharder's private ones."""
    paths = [path for path in folder.rglob("*") if path.is_file() and ".sharder" not in path.parts]
    hashes = {path.relative_to(folder).as_posix(): sha256(path) for path in paths}
    return {name: digest for name, digest in hashes.items() if name != "manifest.json"}


def assert_same_folder(folder, expected):
    assert contents(folder) == contents(expected)
    assert manifest_of(folder)["shards"] == manifest_of(expected)["shards"]
    assert manifest_of(folder)["status"] == manifest_of(expected)["status"]


def assert_true_manifest(folder):
    for shard in manifest_of(folder)["shards"]:
        assert sha256(folder / shard["file"]) == shard["sha256"]


def start(*arguments, command=SHARDER, env=None, **options):
    return psutil.Popen(
        [*command, *map(str, arguments)],
        env=os.environ | {"PYTHONUTF8": "1"} | (env or {}),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | options,
    )


def finish(process, status=0):
    try:
        stdout, stderr = process.communicate(timeout=180)
    except subprocess.TimeoutExpired:
        process.kill()
        raise
    assert status in (None, process.returncode), f"status {process.returncode}\n{stdout}\n{stderr}"
    assert "Traceback" not in stderr or "--debug" in process.args, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def cli(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def cli_here(*arguments, status=0):
    """Like `cli`, in this process. That saves half a second, for a command whose start and signals do not matter."""
    from sharder.cli import run

    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        found = run(list(map(str, arguments)))
    assert status in (None, found), f"status {found}\n{stdout.getvalue()}\n{stderr.getvalue()}"
    return subprocess.CompletedProcess(arguments, found, stdout.getvalue(), stderr.getvalue())


def on_two_ranks(*arguments, status=0):
    """A script under torchrun, on loopback."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return cli(*arguments, command=torchrun, env=env, status=status)


def on_a_terminal(*arguments, columns=120, status=0, **options):
    """All that the command shows there."""
    import pty
    import termios

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (30, columns))
    process = start(*arguments, stdout=terminal, stderr=terminal, **options)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # Linux's way to say that the terminal has closed
        while more := os.read(screen, 1 << 16):
            shown += more
    os.close(screen)
    assert process.wait() == status
    return shown.decode()


def patched(code):
    """The command, with some code run before it."""
    return [sys.executable, "-c", f"{code}\nimport sharder.cli\nsharder.cli.main()"]


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


def plant_modules(folder, names):
    for name in names:
        (folder / f"{name}.py").write_text(f"raise SystemExit('{name}.py was run')")


def importing_from(folder):
    """An environment in which Python looks there first."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def wait_until_its_builder_ends(folder):
    """After its loaders were dropped. A traceback's frames can keep one, and its lease, until they are collected."""
    gc.collect()
    wait_for(lambda: not has_writer(folder))


def num_shards(folder):
    return len(manifest_of(folder)["shards"]) if (folder / "manifest.json").exists() else 0


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def builder_of(folder):
    def find():
        with suppress(OSError, TypeError, psutil.Error):
            return psutil.Process(int(re.search(r"\d+", (folder / ".sharder/holder").read_text())[0]))

    return wait_for(find)


def same_batches(loader, expected, count):
    for _ in range(count):
        assert np.array_equal(next(loader)[0], next(expected)[0])


def counting_folder(folder, sizes, first=0, delimiter=None):
    """Train shards whose tokens count upwards, so that a token says where it came from."""
    return _folder_of_stream(folder, np.arange(first, first + sum(sizes), dtype=np.uint32), sizes, delimiter)


def _folder_of_stream(folder, stream, sizes, delimiter):
    folder.mkdir(exist_ok=True)
    shards = []
    for number, tokens in enumerate(np.split(stream, np.cumsum(sizes)[:-1])):
        path = folder / f"counting_train_{number:06d}.npy"
        if not (path.exists() and np.array_equal(np.load(path), tokens)):  # on Windows, a mapped file cannot be written
            np.save(path, tokens)
        shards.append({"file": path.name, "split": "train", "tokens": len(tokens), "sha256": sha256(path)})
    manifest = {"version": 1, "status": "complete", "total_tokens": sum(sizes), "dtype": "uint32"}
    manifest |= {"shard_size": max(sizes), "shards": shards, "delimiter": delimiter}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def documents_folder(folder, lengths, shard_size, first=1, delimiter_first=True):
    """Documents of those lengths with the delimiter 0, whose other tokens count upwards. Returns the stream."""
    starts = np.cumsum([0, *lengths])
    stream = np.arange(first, first + starts[-1], dtype=np.uint32)
    stream[starts[:-1] if delimiter_first else starts[1:] - 1] = 0
    _folder_of_stream(folder, stream, np.diff([*range(0, len(stream), shard_size), len(stream)]).tolist(), delimiter=0)
    manifest = manifest_of(folder) | {"delimiter_first": delimiter_first}
    (folder / "index").mkdir(exist_ok=True)
    for number, shard in enumerate(manifest["shards"]):
        start = number * shard_size
        entries = np.zeros(np.sum(starts[:-1] // shard_size == number), layout.INDEX_DTYPE)
        entries["offset"] = starts[:-1][starts[:-1] // shard_size == number] - start
        (folder / layout.index_name(number)).write_bytes(layout.index_header(len(entries)) + entries.tobytes())
        shard["index_sha256"] = sha256(folder / layout.index_name(number))
        shard["documents"] = len(entries)
    manifest["total_documents"] = len(lengths)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return stream.astype(np.int64)


def loaders_of_ranks(folder, world_size, batch_size, seq_len, state=None, **options):
    loaders = [
        sharder.Loader(folder, batch_size, seq_len, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def rows_served(loaders, steps):
    """Each row's inputs and targets, in global order."""
    batches = [np.stack(next(loader), axis=1) for _ in range(steps) for loader in loaders]
    return [row for batch in batches for row in batch.tolist()]


def library_encoder(path):
    """Text to ids, straight from whichever `tokenizers` is installed."""
    from tokenizers import Tokenizer

    tokenizer, options = Tokenizer.from_file(str(path)), {}
    if hasattr(tokenizer, "compile"):
        tokenizer, options = tokenizer.compile(), {"encode_special_tokens": True}
    else:
        tokenizer.encode_special_tokens = True
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False, **options).ids)


def llama_style(path):
    """A BPE as Llama 2 has it: a mark for each space, one before the text, and bytes for what it lacks."""
    from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, trainers

    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=pieces, limit_alphabet=80, show_progress=False)
    tokenizer.train_from_iterator([SAMPLE.read_text("utf-8")[:6000]], trainer)
    tokenizer.add_tokens([AddedToken("▁▁▁▁", normalized=False)])
    settings = json.loads(tokenizer.to_str())
    added = [token for token in settings["added_tokens"] if not token["content"].startswith("<0x")]
    path.write_text(json.dumps(settings | {"added_tokens": added}))
    return path


class Source:
    """A local file that fills about 13 shards of 20,000 tokens, with its full folder and its smallest budget."""

    def __init__(self, root):
        self.path = write_jsonl(root / "source.jsonl", make_texts(347))
        self.options = {"shard_size": 20_000, "val_tokens": 20_000, "workers": 1}
        self.options |= {"tokenizer": TINY_TOKENIZER, "delimiter": 299}  # each builder then starts in half the time
        self.full = self.build(root / "full")
        with pytest.raises(sharder.UsageError, match="smallest budget that works") as caught:
            self.build(root / "refused", max_disk="1kB")
        self.smallest_budget = units.parse_size(re.search(r"is --max-disk (\S+);", str(caught.value))[1], "max_disk")

    def build(self, out, **options):
        return sharder.build(self.path, out=out, **self.options, **options)
