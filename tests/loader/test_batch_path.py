"""What a batch costs: the code that it runs, and the files that it keeps open."""

import shutil
import sys
from pathlib import Path

import numpy as np

import sharder
from sharder import Loader
from sharder.loader import frameworks
from tests.helpers import SAMPLE, TINY_TOKENIZER, cli, count_calls, counting_folder, posix_only, same_batches


def test_a_warm_batch_runs_code_in_at_most_eight_files(tmp_path):
    loader, called = Loader(counting_folder(tmp_path, [400]), 2, 4), set()
    next(loader)
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code.co_filename))
    try:
        next(loader)
    finally:
        sys.setprofile(None)
    ours = [name for name in called if Path(name).is_relative_to(Path(sharder.__file__).parent)]
    assert 0 < len(ours) <= 8, ours


def test_the_stack_is_not_searched_in_a_program_without_a_framework(tmp_path, monkeypatch):
    for name in frameworks.FRAMEWORK_MODULES:
        monkeypatch.delitem(sys.modules, name, raising=False)
    searches = count_calls(monkeypatch, frameworks, "_running_frames")
    next(Loader(counting_folder(tmp_path, [400]), 2, 4))
    assert not searches


READS_MANY_FOLDERS = """
import resource, sys
from pathlib import Path
import numpy as np
from sharder import Loader
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
root = Path(sys.argv[1])
loader = Loader(dict.fromkeys(root.glob("part*"), 1), 1100, 8, shuffle=False)
np.save(root / "batches.npy", [next(loader)[0] for _ in range(2)])
"""


@posix_only
def test_a_mix_may_have_more_folders_than_the_process_may_open_files(tmp_path):
    folder = sharder.build(SAMPLE, out=tmp_path / "part0", tokenizer=TINY_TOKENIZER, delimiter=299, val_tokens=0)
    for number in range(1, 1100):
        shutil.copytree(folder, tmp_path / f"part{number}")
    cli(tmp_path, command=[sys.executable, "-c", READS_MANY_FOLDERS])
    first_rows = sharder.Shards(folder)[:16].reshape(2, 1, 8)
    assert np.array_equal(np.load(tmp_path / "batches.npy"), first_rows.repeat(1100, axis=1))


def test_all_loaders_of_a_process_share_one_limit_on_maps(tmp_path, monkeypatch):
    monkeypatch.setattr("sharder.loader.stream._MOST_MAPS", 5)
    folder = counting_folder(tmp_path, [40] * 4)
    loaders = [Loader(folder, 39, 4) for _ in range(3)]
    for loader in loaders:
        next(loader)
    assert sum(len(loader._mix.readers[0].stream.files.maps) for loader in loaders) == 5
    same_batches(loaders[0], loaders[2], 3)
