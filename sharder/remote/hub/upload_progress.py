"""Following an upload by huggingface_hub, which has no progress callback but only bars of its own.

It sends a large file by Xet, or without hf_xet by LFS. If a version of it offers neither of the hooks that are used
here, the upload still works, and the progress moves only when some files have arrived.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from huggingface_hub import CommitOperationAdd, constants
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

from sharder.remote.remote import SentBytes, Upload


def followed_additions(prefix: str, uploads: Sequence[Upload], sent: SentBytes) -> list[CommitOperationAdd]:
    """Return an operation for each file, which reports how far an LFS upload has read the file."""
    positions = {prefix + upload.name: 0 for upload in uploads}

    class Followed(CommitOperationAdd):
        @contextmanager
        def as_file(self, with_tqdm: bool = False) -> Iterator[BinaryIO]:
            with super().as_file() as file:
                read = file.read

                def read_and_report(size: int = -1) -> bytes:
                    positions[self.path_in_repo] = file.tell()
                    sent.reach(sum(positions.values()))
                    return read(size)

                if with_tqdm:  # the client asks for a bar only when it sends the file
                    file.read = read_and_report  # type: ignore[method-assign]
                yield file

    return [Followed(prefix + upload.name, upload.path) for upload in uploads]


class _XetReporter:
    """Stands in for the client's bars of a Xet upload."""

    def __init__(self, sent: SentBytes) -> None:
        self._sent = sent

    def update_progress(self, report: object, *_: object) -> None:
        self._sent.reach(getattr(report, "total_bytes_completed", 0))

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None


@contextmanager
def following_xet(sent: SentBytes) -> Iterator[None]:
    """Report the progress of a Xet upload. The client's bars must be off before the block, and are off after it."""
    module: Any = None
    with suppress(ImportError):
        from huggingface_hub.utils import _runtime, _xet_progress_reporting

        if _runtime.is_xet_available():
            module = _xet_progress_reporting
    if (
        original := getattr(module, "XetUploadProgressReporter", None)
    ) is None or constants.HF_HUB_DISABLE_PROGRESS_BARS:
        yield
        return
    module.XetUploadProgressReporter = lambda *_, **__: _XetReporter(sent)
    enable_progress_bars()  # or else the client makes no reporter
    try:
        yield
    finally:
        disable_progress_bars()
        module.XetUploadProgressReporter = original
