"""rustbpe in a process of its own: it holds the GIL while it merges, which would freeze the bars and Ctrl-C."""

import logging
import os
import re
import signal
from collections.abc import Iterator
from typing import Any

from sharder.workers import messages


class _Report(logging.Handler):
    """rustbpe tells of its progress only by logging."""

    def __init__(self, connection: Any) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        if percent := re.match(r"Progress: (\d+)%", record.getMessage()):
            try:
                messages.send(self._connection, int(percent[1]))
            except OSError:  # the parent is gone
                os._exit(1)


def serve(connection: Any, vocab_size: int, pattern: str, num_threads: int) -> None:
    """Receive batches of text until None. Send the percent of merges done, and at last the tokens in order."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.setdefault("RAYON_NUM_THREADS", str(num_threads))
    logging.basicConfig(level=logging.INFO, handlers=[_Report(connection)])
    import rustbpe

    def texts() -> Iterator[str]:
        try:
            while (batch := messages.receive(connection)) is not None:
                yield from map(bytes.decode, batch)
        except (EOFError, OSError):
            os._exit(1)

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(texts(), vocab_size, buffer_size=4096, pattern=pattern)
    messages.send(
        connection, [bytes(token) for token, _ in sorted(trainer.get_mergeable_ranks(), key=lambda each: each[1])]
    )
