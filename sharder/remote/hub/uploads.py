"""Writing to the Hub, through huggingface_hub. Its errors and logs can hold a signed address, so they are hidden."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NoReturn, TypeVar
from urllib.parse import quote

from sharder import threads
from sharder.remote.failures import Kind, StorageError, classify
from sharder.remote.http import host_of
from sharder.remote.hub.connection import LOG_IN, HubClient, HubEnvironment, allowing_slow_uploads
from sharder.remote.remote import OvertakenError, SentBytes, Upload

if TYPE_CHECKING:
    from huggingface_hub import HfApi

T = TypeVar("T")

_BYTES_AT_ONCE = 500_000_000  # each lot takes two API calls
_LOGGERS = ("huggingface_hub", "httpx", "httpx2", "urllib3")


class Uploader:
    """Sends files to a Hub repository through the Hub's own client."""

    def __init__(self, client: HubClient, repo: str, revision: str | None) -> None:
        self._client = client
        self._repo = repo
        self._revision = revision

    def create(self, is_public: bool) -> None:
        """Create the repository. One that exists stays as it is."""
        if not self._client.settings.authorization:
            raise StorageError(f"Pushing to {self._repo} needs a token that may write. {LOG_IN}.")
        self._call(lambda api: api.create_repo(self._repo, repo_type="dataset", private=not is_public, exist_ok=True))

    def commit(
        self,
        prefix: str,
        uploads: Sequence[Upload],
        texts: Mapping[str, bytes],
        parent: str,
        on_sent: Callable[[int], None],
    ) -> str:
        """Commit all of the files or none, and return the commit. The Hub keeps what a failed try has sent."""
        from huggingface_hub import CommitOperationAdd

        from sharder.remote.hub.upload_progress import followed_additions, following_xet

        def send(additions: list[CommitOperationAdd], sent: SentBytes, api: "HfApi") -> None:
            with following_xet(sent):
                # The repository's own .gitignore would have files left out without a word.
                api.preupload_lfs_files(
                    self._repo,
                    additions,
                    repo_type="dataset",
                    revision=self._revision,
                    gitignore_content="",
                    free_memory=False,
                )

        operations = [CommitOperationAdd(prefix + name, data) for name, data in texts.items()]
        self._call(partial(send, list(operations), SentBytes([], on_sent)))
        for lot in _in_lots(uploads):
            sent = SentBytes(lot, on_sent)
            additions = followed_additions(prefix, lot, sent)
            self._call(partial(send, additions, sent), sent)
            sent.finish()
            operations += additions
        made = self._call(
            lambda api: api.create_commit(
                self._repo,
                operations,
                commit_message="Add token shards",
                repo_type="dataset",
                revision=self._revision,
                parent_commit=parent,
            )
        )
        return made.oid

    def _call(self, action: Callable[["HfApi"], T], sent: SentBytes | None = None) -> T:
        from huggingface_hub import HfApi

        def attempt() -> T:
            settings = HubEnvironment.read()  # a token may have been renewed
            settings.refuse_if_offline()
            headers = {"authorization": settings.login} if settings.login else None
            try:
                result = action(HfApi(settings.endpoint, token=settings.token or False, headers=headers))
            except Exception as error:  # the client's errors share no base class
                self._raise_for(error, host_of(settings.endpoint))
            self._client.retry.note_answer(host_of(settings.endpoint))
            return result

        with _quiet_client(), allowing_slow_uploads():
            return threads.result(threads.start(self._client.retry.run, attempt, lambda: sent.count if sent else 0))

    def _raise_for(self, error: Exception, host: str) -> NoReturn:
        failure = classify(error)
        if type(error) is ConnectionError:
            # hf_xet reports every failed request like this, without the answer. If the Hub has refused it the token
            # for uploads, the same request from here gets the status and the Hub's reason.
            token_path = f"{self._repo}/xet-write-token/{quote(self._revision or 'main', safe='')}"
            failure = self._client.denial_of(token_path) or failure
        self._client.retry.raise_if_transient(failure, host)
        if failure.kind is Kind.CONFLICT:
            raise OvertakenError(self._repo) from None
        if failure.status is None and failure.kind is not Kind.DENIED:
            raise StorageError(f"The Hub's client cannot push to {self._repo} ({failure.reason}).") from None
        said = f' It says: "{failure.message}"' if failure.message else ""
        advice = "Look at its page"
        if failure.kind in (Kind.DENIED, Kind.MISSING):
            advice = f"Check your storage quota, and that your token may write there. {LOG_IN}"
        raise StorageError(
            f"The Hub has refused the push to {self._repo} ({failure.reason}).{said} {advice}, then push again: what "
            "was sent is kept."
        ) from None


def _in_lots(uploads: Sequence[Upload]) -> Iterator[list[Upload]]:
    lot: list[Upload] = []
    for upload in uploads:
        lot.append(upload)
        if sum(each.path.stat().st_size for each in lot) >= _BYTES_AT_ONCE:
            yield lot
            lot = []
    if lot:
        yield lot


@contextmanager
def _quiet_client() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    had_bars = not are_progress_bars_disabled()
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
    if had_bars:
        disable_progress_bars()
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
        if had_bars:
            enable_progress_bars()
