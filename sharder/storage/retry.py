"""The retry policy: when to repeat a request, and when to give up.

Only a TransientError is retried. A host that has answered before gets 15 minutes, counted from the last progress. A
host that has never answered gets a few seconds, so that a wrong address or a missing network shows at once.
huggingface_hub's own retries end after about 23 s, which is too soon for a build that runs for hours.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from sharder.storage.errors import ExpiredAddressError, Failure, Kind, StorageError, TransientError
from sharder.terminal import get_logger

log = get_logger(__name__)
T = TypeVar("T")

RETRY_SECONDS = 15 * 60
FIRST_CONTACT_SECONDS = 12
_FIRST_ATTEMPTS_AT_ENDPOINT = 4
_NOTICE_EVERY_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 3600
_LONGEST_BACK_OFF_SECONDS = 10
_LONGEST_BRIEF_BACK_OFF_SECONDS = 2


@dataclass(frozen=True)
class Service:
    """What a client talks to."""

    name: str  # for messages, such as "the Hub"
    host: str  # its endpoint, as opposed to the file servers that it redirects to
    to_check: str  # the advice for when it cannot be reached


@dataclass
class _Streak:
    """Attempts that have failed in a row, without progress."""

    first: TransientError
    since: float
    failures: int = 0


class RetryPolicy:
    """Repeats the requests of one client. All of the client's threads share it."""

    def __init__(self, service: Service, waits_for_network: bool = False) -> None:
        """With `waits_for_network`, even a host that has never answered gets the full time."""
        self._service = service
        self._waits_for_network = waits_for_network
        self._answered: set[str] = set()
        self._cancelled = threading.Event()
        self._paused_until = 0.0
        self._next_notice = 0.0

    def run(self, attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
        """Call `attempt` until it raises no TransientError. The time starts again whenever `progress` has grown."""
        streak: _Streak | None = None
        while True:
            self.wait(self._paused_until - time.time())
            progress_before, began = progress(), time.monotonic()
            try:
                return attempt()
            except TransientError as caught:
                error = caught
            is_brief = isinstance(error, ExpiredAddressError) or not self.waits_long_for(error.host)
            if progress() > progress_before:
                streak = _Streak(error, since=time.monotonic())
            elif streak is None or (is_brief and (error.host, type(error)) != (streak.first.host, type(streak.first))):
                streak = _Streak(error, since=began)  # the time that another failure has taken does not count
            streak.failures += 1
            if is_brief:
                self._give_up_soon(error, streak)
            else:
                self._give_up_or_warn(error, streak)
            longest = _LONGEST_BRIEF_BACK_OFF_SECONDS if is_brief else _LONGEST_BACK_OFF_SECONDS
            self.wait(min(0.1 * 2 ** min(streak.failures, 10), longest))

    def raise_if_transient(self, failure: Failure, host: str) -> None:
        """Raise a TransientError if that failure should be retried. Otherwise the caller explains it.

        A bad certificate is explained here. From a host that was trusted before, it is a fault of the network, such
        as a hotel's login page.
        """
        if failure.kind is Kind.UNTRUSTED and host not in self._answered:
            raise StorageError(
                f"The certificate of {host} is not trusted here. If a proxy signs it, put that proxy's authority in "
                "the system's store, or in a file that SSL_CERT_FILE names."
            ) from None
        if failure.kind in (Kind.TRANSIENT, Kind.UNTRUSTED):
            if failure.status:
                self.note_answer(host)
            has_message = failure.status and failure.message
            raise TransientError(host, failure.reason + (f": {failure.message}" if has_message else "")) from None

    def note_answer(self, host: str) -> None:
        self._answered.add(host)

    def waits_long_for(self, host: str) -> bool:
        return self._waits_for_network or host in self._answered

    def cancel(self) -> None:
        """Make all running and later requests fail."""
        self._cancelled.set()

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled.is_set()

    def raise_if_cancelled(self) -> None:
        self.wait(0)

    def wait(self, seconds: float) -> None:
        if self._cancelled.wait(max(0, seconds)):
            raise StorageError("The download was cancelled.")

    def pause(self, seconds: int, reason: str, advice: str) -> None:
        """Hold back every request for that long, as a rate limit asks."""
        seconds = min(seconds, _LONGEST_PAUSE_SECONDS)
        if time.time() >= self._paused_until:
            log.warning("%s; waiting %d s as it asks.%s", reason, seconds, advice)
        self._paused_until = max(self._paused_until, time.time() + seconds)
        self._next_notice = time.monotonic() + seconds

    def _give_up_soon(self, error: TransientError, streak: _Streak) -> None:
        service, is_endpoint = self._service, error.host == self._service.host
        is_late = time.monotonic() - streak.since > FIRST_CONTACT_SECONDS
        if isinstance(error, ExpiredAddressError) and streak.failures == 1:
            return  # a new signature has not been tried yet
        if is_late or (is_endpoint and streak.failures >= _FIRST_ATTEMPTS_AT_ENDPOINT):
            advice = f"Check {service.to_check}"
            if not is_endpoint:
                name = service.name[0].upper() + service.name[1:]
                advice = (
                    f"{name} serves its files from that host, so a firewall or proxy must let it through too. Allow it"
                )
            raise StorageError(
                f"Cannot reach {error.host} ({error.reason}). {advice}, then run the same command again."
            )

    def _give_up_or_warn(self, error: TransientError, streak: _Streak) -> None:
        seconds = time.monotonic() - streak.since
        if seconds > RETRY_SECONDS:
            raise StorageError(
                f"Gave up on {error.host} after {seconds / 60:.0f} minutes ({error.reason}). "
                "The finished shards are kept: run the same command again to continue."
            )
        if (streak.failures > 2 or seconds > 5) and time.monotonic() >= self._next_notice:
            self._next_notice = time.monotonic() + _NOTICE_EVERY_SECONDS
            log.warning(
                "Waiting for %s at %s (%s); will keep trying for %.0f more minutes.",
                self._service.name,
                error.host,
                error.reason,
                (RETRY_SECONDS - seconds) / 60,
            )
