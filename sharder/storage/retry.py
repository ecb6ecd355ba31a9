"""Decide when to retry a request, and when to give up.

Only a TransientError is retried. If a host has responded before, sharder retries for 15 minutes after the last
progress. If a host has never responded, sharder retries for only a few seconds, so that a wrong URL or a missing
network is reported quickly. huggingface_hub's own retries end after about 23 s, which is too soon for a build that runs
for hours.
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
    """Describe the service that a client connects to."""

    name: str  # Messages use this name, such as "the Hub".
    host: str  # This is the service's endpoint, and not one of the file servers that it redirects to.
    to_check: str  # This text follows "Check" in the error for an unreachable service.


@dataclass
class _Streak:
    """Track consecutive attempts that failed without making progress."""

    first: TransientError
    since: float
    failures: int = 0


class RetryPolicy:
    """Retry the requests of one client. All of the client's threads share one policy."""

    def __init__(self, service: Service, waits_for_network: bool = False) -> None:
        """Create a policy. With `waits_for_network`, even a host that has never responded gets the full retry time."""
        self._service = service
        self._waits_for_network = waits_for_network
        self._answered: set[str] = set()
        self._cancelled = threading.Event()
        self._paused_until = 0.0
        self._next_notice = 0.0

    def run(self, attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
        """Call `attempt` until it raises no TransientError or the retry time ends, and return its result.

        The retry time restarts whenever the value of `progress()` increases.
        """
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
                streak = _Streak(error, since=began)  # Time spent on a different failure does not count.
            streak.failures += 1
            if is_brief:
                self._give_up_soon(error, streak)
            else:
                self._give_up_or_warn(error, streak)
            longest = _LONGEST_BRIEF_BACK_OFF_SECONDS if is_brief else _LONGEST_BACK_OFF_SECONDS
            self.wait(min(0.1 * 2 ** min(streak.failures, 10), longest))

    def raise_if_transient(self, failure: Failure, host: str) -> None:
        """Raise a TransientError if the failure should be retried. Otherwise return, so that the caller reports it.

        An untrusted certificate is handled here too. If the host has never responded, this method raises a
        StorageError. If the host was trusted earlier, the cause is the network, such as a hotel's login page, and the
        request is retried.
        """
        if failure.kind is Kind.UNTRUSTED and host not in self._answered:
            raise StorageError(
                f"The certificate of {host} is not trusted on this machine. If a proxy signs the certificate, add the "
                "proxy's CA certificate to the system's store, or set SSL_CERT_FILE to a file that contains it."
            ) from None
        if failure.kind in (Kind.TRANSIENT, Kind.UNTRUSTED):
            if failure.status:
                self.note_answer(host)
            has_message = failure.status and failure.message
            raise TransientError(host, failure.reason + (f": {failure.message}" if has_message else "")) from None

    def note_answer(self, host: str) -> None:
        """Record that a host has responded, so that its later failures get the full retry time."""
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
        """Sleep for `seconds`. Raise a StorageError as soon as the policy is cancelled."""
        if self._cancelled.wait(max(0, seconds)):
            raise StorageError("The download was cancelled.")

    def pause(self, seconds: int, reason: str, advice: str) -> None:
        """Delay every request by `seconds`, in order to respect a rate limit."""
        seconds = min(seconds, _LONGEST_PAUSE_SECONDS)
        if time.time() >= self._paused_until:
            log.warning("%s. Waiting %d s, as the server requests.%s", reason, seconds, advice)
        self._paused_until = max(self._paused_until, time.time() + seconds)
        self._next_notice = time.monotonic() + seconds

    def _give_up_soon(self, error: TransientError, streak: _Streak) -> None:
        """Raise a StorageError if the brief retries for a new host or a refused signed URL are used up."""
        service, is_endpoint = self._service, error.host == self._service.host
        is_late = time.monotonic() - streak.since > FIRST_CONTACT_SECONDS
        if isinstance(error, ExpiredAddressError) and streak.failures == 1:
            return  # Try a new signature at least once.
        if is_late or (is_endpoint and streak.failures >= _FIRST_ATTEMPTS_AT_ENDPOINT):
            advice = f"Check {service.to_check}"
            if not is_endpoint:
                name = service.name[0].upper() + service.name[1:]
                advice = f"{name} serves its files from that host. Allow the host in your firewall or proxy"
            raise StorageError(
                f"Cannot reach {error.host} ({error.reason}). {advice}, then run the same command again."
            )

    def _give_up_or_warn(self, error: TransientError, streak: _Streak) -> None:
        """Raise a StorageError if the full retry time has passed. Until then, log a warning from time to time."""
        seconds = time.monotonic() - streak.since
        if seconds > RETRY_SECONDS:
            raise StorageError(
                f"Gave up on {error.host} after {seconds / 60:.0f} minutes ({error.reason}). The finished shards are "
                "kept. Run the same command again to continue."
            )
        if (streak.failures > 2 or seconds > 5) and time.monotonic() >= self._next_notice:
            self._next_notice = time.monotonic() + _NOTICE_EVERY_SECONDS
            log.warning(
                "Waiting for %s at %s (%s). sharder will keep trying for %.0f more minutes.",
                self._service.name,
                error.host,
                error.reason,
                (RETRY_SECONDS - seconds) / 60,
            )
