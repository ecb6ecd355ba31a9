"""rustbpe in a process of its own: it holds the GIL while it merges, which would freeze the bars and Ctrl-C."""

import logging
import os
import re
from collections.abc import Iterator
from typing import cast

from sharder.workers.process import Channel, PeerGoneError


class _Report(logging.Handler):
    """rustbpe tells of its progress only by logging."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        if percent := re.match(r"Progress: (\d+)%", record.getMessage()):
            try:
                self._channel.send(int(percent[1]))
            except PeerGoneError:
                os._exit(1)


def serve(vocab_size: int, pattern: str, num_threads: int, channel: Channel) -> None:
    """Receive batches of text until None. Send the percent of merges done, and at last the tokens in order."""
    os.environ.setdefault("RAYON_NUM_THREADS", str(num_threads))
    logging.basicConfig(level=logging.INFO, handlers=[_Report(channel)])
    import rustbpe

    def texts() -> Iterator[str]:
        try:
            while (batch := channel.receive()) is not None:
                yield from map(bytes.decode, cast(list[bytes], batch))
        except PeerGoneError:
            os._exit(1)

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(texts(), vocab_size, buffer_size=4096, pattern=pattern)
    channel.send([bytes(token) for token, _ in sorted(trainer.get_mergeable_ranks(), key=lambda each: each[1])])
