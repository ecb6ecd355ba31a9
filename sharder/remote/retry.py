"""When to ask again, and when to give up. huggingface_hub's own retries end after about 23 s."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from sharder.errors import SharderError
from sharder.safe_text import get_logger

log = get_logger(__name__)
T = TypeVar("T")

PATIENCE_SECONDS = 15 * 60  # with a host that has answered before
FIRST_CONTACT_SECONDS = 12  # with one that never has
_FIRST_ATTEMPTS_AT_ENDPOINT = 4  # having no network at all should show at once
_NOTICE_EVERY_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 3600
_LONGEST_BACK_OFF_SECONDS = 10
_FIRST_BACK_OFF_SECONDS = 2  # the longest, with a host that has never answered


class TransientError(Exception):
    """Asking again may go better. It never holds an address, which may be signed."""

    def __init__(self, host: str, reason: str) -> None:
        super().__init__(host, reason)
        self.host = host
        self.reason = reason


class ExpiredError(TransientError):
    """A file server has refused an address, which may only need to be signed again."""


@dataclass(frozen=True)
class Service:
    """What a client talks to, for messages."""

    name: str
    to_check: str  # when it cannot be reached


THE_HUB = Service("the Hub", "the network, any proxy and HF_ENDPOINT")


@dataclass
class _Streak:
    """Attempts that have failed in a row, without bringing a byte."""

    host: str
    since: float
    failures: int = 0


class Patience:
    """The waiting that all threads of one client share: between attempts, and for a rate limit."""

    def __init__(
        self, endpoint_host: str, is_patient: bool, pause_file: Path | None, service: Service = THE_HUB
    ) -> None:
        """With `is_patient`, it waits long even for a host that has never answered.

        Through `pause_file`, machines that share a quota back off together.
        """
        self._endpoint_host = endpoint_host
        self._service = service
        self._is_patient = is_patient
        self._pause_file = pause_file
        self._answered: set[str] = set()
        self._cancelled = threading.Event()
        self._paused_until = 0.0
        self._next_notice = 0.0

    def note_answer(self, host: str) -> None:
        self._answered.add(host)

    def waits_long_for(self, host: str) -> bool:
        return self._is_patient or host in self._answered

    def cancel(self) -> None:
        self._cancelled.set()

    def raise_if_cancelled(self) -> None:
        self.wait(0)

    def wait(self, seconds: float) -> None:
        if self._cancelled.wait(max(0, seconds)):
            raise SharderError("The download was cancelled.")

    def pause(self, seconds: int, reason: str, advice: str) -> None:
        """Hold back every request for that long."""
        seconds = min(seconds, _LONGEST_PAUSE_SECONDS)
        if time.time() >= self._paused_until:
            log.warning("%s; waiting %d s as it asks.%s", reason, seconds, advice)
        self._paused_until = max(self._paused_until, time.time() + seconds)
        self._next_notice = time.monotonic() + seconds
        if self._pause_file:
            with suppress(OSError):
                self._pause_file.write_text(str(self._end_of_pause()))

    def _end_of_pause(self) -> float:
        with suppress(OSError, ValueError):
            if self._pause_file:
                return max(self._paused_until, float(self._pause_file.read_text()))
        return self._paused_until

    def retrying(self, attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
        """Call it until it raises no TransientError."""
        streak: _Streak | None = None
        while True:
            self.wait(self._end_of_pause() - time.time())
            progress_before, began = progress(), time.monotonic()
            try:
                return attempt()
            except TransientError as caught:
                error = caught
            if progress() > progress_before:
                streak = _Streak(error.host, since=time.monotonic())
            elif streak is None or (error.host != streak.host and not self.waits_long_for(error.host)):
                streak = _Streak(error.host, since=began)  # a new host is not blamed for the wait for another
            streak.failures += 1
            self._give_up_or_warn(error, streak.failures, time.monotonic() - streak.since)
            longest = _LONGEST_BACK_OFF_SECONDS if self.waits_long_for(error.host) else _FIRST_BACK_OFF_SECONDS
            self.wait(min(0.1 * 2 ** min(streak.failures, 10), longest))

    def _give_up_or_warn(self, error: TransientError, failures: int, seconds: float) -> None:
        """Give up, or now and then say what is being waited for."""
        if not self.waits_long_for(error.host):
            is_endpoint = error.host == self._endpoint_host
            if seconds > FIRST_CONTACT_SECONDS or (is_endpoint and failures >= _FIRST_ATTEMPTS_AT_ENDPOINT):
                raise _unreachable(error, is_endpoint, self._service)
        elif seconds > PATIENCE_SECONDS:
            raise SharderError(
                f"Gave up on {error.host} after {seconds / 60:.0f} minutes ({error.reason}). "
                "The finished shards are kept: run the same command again to continue."
            )
        elif (failures > 2 or seconds > 5) and time.monotonic() >= self._next_notice:
            self._next_notice = time.monotonic() + _NOTICE_EVERY_SECONDS
            minutes = (PATIENCE_SECONDS - seconds) / 60
            log.warning(
                "Waiting for %s at %s (%s); will keep trying for %.0f more minutes.",
                self._service.name,
                error.host,
                error.reason,
                minutes,
            )


def _unreachable(error: TransientError, is_endpoint: bool, service: Service) -> SharderError:
    advice = f"Check {service.to_check}"
    if not is_endpoint:
        name = service.name[0].upper() + service.name[1:]
        advice = f"{name} serves its files from that host, so a firewall or proxy must let it through too. Allow it"
    return SharderError(f"Cannot reach {error.host} ({error.reason}). {advice}, then run the same command again.")
