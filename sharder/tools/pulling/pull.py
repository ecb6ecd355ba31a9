"""A pull from start to end: look at the folder and the remote, decide, take the lock, and have the puller work."""

from contextlib import closing
from dataclasses import dataclass, replace

from sharder import units
from sharder.building.filling import Outcome, num_kept_under_budget
from sharder.building.plan import free_bytes_in
from sharder.building.puller import Puller
from sharder.cache import sizes
from sharder.cache.budget import refuse_budget_under_readers
from sharder.errors import DamagedError, SharderError
from sharder.folder import files, index, layout, publishing, tokenizer_copy
from sharder.folder.ledger import Ledger, has_manifest
from sharder.folder.local import LastRun, RunOptions
from sharder.folder.lock import Hold, locked
from sharder.folder.saving import Saver
from sharder.remote.locations import open_remote
from sharder.remote.remote import Remote
from sharder.remote.storage import MOST_CONNECTIONS, Fetching
from sharder.safe_text import get_logger
from sharder.tools import adopt
from sharder.tools.formats.identify import Known
from sharder.tools.pulling import offer as offers
from sharder.tools.pulling.offer import Offer
from sharder.tools.pulling.request import PullRequest

log = get_logger(__name__)


@dataclass(frozen=True)
class PullPlan:
    """What --dry-run prints; the fields are its JSON keys."""

    url: str
    folder: str
    shards: int  # to download now
    download_bytes: int
    free_bytes: int

    def __str__(self) -> str:
        return (
            f"Will download {units.plural(self.shards, 'shard')}, about {units.size(self.download_bytes)}, from "
            f"{self.url} to {self.folder}; {units.size(self.free_bytes)} is free."
        )


@dataclass(frozen=True)
class _Decision:
    before: Ledger | None
    ledger: Ledger  # with what is asked, and not saved yet
    offer: Offer
    numbers: list[int]  # of the shards to download

    @property
    def changes_nothing(self) -> bool:
        before, ledger = self.before, self.ledger
        return not self.numbers and before is not None and before == ledger and _has_tokenizer(ledger)


def pull_folder(request: PullRequest) -> Outcome:
    """Bring the folder to what was asked, or raise BusyError.

    If the remote is unfinished, this downloads the shards that it has and then raises. A trainer that reads the files
    by itself could not tell that most of the data is missing.
    """
    folder = request.folder
    before = Ledger.load_if_present(folder)
    if before and _has_what_is_asked(request, before):  # which needs no network
        return Outcome(before)
    commit = before.pulled.commit if before and before.pulled and request.keeps_pin else None
    with closing(open_remote(request.url, Fetching(MOST_CONNECTIONS), commit)) as remote:
        decision = _decide(request, before, remote)
        if decision.changes_nothing:
            outcome = Outcome(decision.ledger)
        elif request.dry_run:
            outcome = Outcome(decision.ledger, _plan(decision))
        else:
            with files.explaining_disk_errors(folder), locked(folder) as hold:
                if before.is_outdated if before else has_manifest(folder):  # another process has got there first
                    decision = _decide(request, Ledger.load_if_present(folder), remote)
                outcome = _carry_out(decision, remote, hold)
    if not decision.offer.manifest.is_finished_at(decision.ledger.max_shards):
        _report_unfinished_remote(request, decision)
    return outcome


def _report_unfinished_remote(request: PullRequest, decision: _Decision) -> None:
    """Raise, unless the folder has a budget. Only a Loader can train on such a folder, and it waits for the rest."""
    num_shards = units.plural(len(decision.offer.manifest.shards), "shard")
    problem = (
        f"{request.url} is unfinished: it has only the first {num_shards}. Its build or push is still running, or has "
        "ended early."
    )
    if request.max_disk or request.dry_run:
        log.warning("%s A Loader that has shuffle_group will wait for the rest.", problem)
        return
    raise SharderError(
        f"{problem} So {request.folder} is unfinished too, until the rest has been pushed and pulled. To train in the "
        f"meantime, pull with --max-disk and give the Loader a shuffle_group.\n{decision.ledger.how_to_finish}"
    )


def _has_what_is_asked(request: PullRequest, ledger: Ledger) -> bool:
    if not (ledger.pulled and ledger.pulled.url == request.url and request.known == Known()):
        return False
    if request.max_disk != ledger.max_disk or ledger.last_run.is_running or not ledger.is_finished:
        return False
    if request.max_tokens:
        is_enough = ledger.manifest.tokens_in("train") >= request.max_tokens
    else:
        is_enough = request.max_shards is not None and request.max_shards <= len(ledger.manifest.shards)
    return is_enough and _has_tokenizer(ledger) and not _missing(ledger, len(ledger.manifest.shards))


def _has_tokenizer(ledger: Ledger) -> bool:
    return ledger.manifest.tokenizer is None or (ledger.folder / ledger.manifest.tokenizer.file).exists()


def _decide(request: PullRequest, before: Ledger | None, remote: Remote) -> _Decision:
    if before and not (before.pulled or before.last_run.is_assumed):
        raise SharderError(f"{request.folder} has shards that were not pulled. Choose another folder with --out.")
    allowed = (before.options_after(RunOptions(allow=request.known.allow)) if before else request.known).allow
    if before and request.keeps_pin:
        offer = offers.as_pinned(remote, before)
    else:
        offer = offers.as_it_is(remote, before, replace(request.known, allow=allowed))
    _refuse_foreign_files(request, offer)
    limit = offer.num_shards_for(request.max_shards, request.max_tokens)
    num_asked = len(offer.manifest.shards[:limit])
    recorded = list(before.manifest.shards) if before and before.pulled else []  # a copy's are checked one by one
    # What is asked is downloaded. The folder's limit is higher if it lists or holds more: its manifest only grows.
    if limit is not None:
        limit = max(limit, len(recorded), _num_here(request, offer))
    if request.max_disk and offer.has_own_manifest:  # so that a loader can begin anywhere
        recorded = offer.manifest.shards[:limit]
    manifest = replace(publishing.start_of(offer.manifest, len(recorded)), shards=recorded)
    last_run = LastRun(RunOptions(max_shards=limit, allow=allowed))
    ledger = Ledger(request.folder, manifest, last_run, request.max_disk, offer.pulled, before.stamps if before else ())
    if ledger.max_disk:
        sizes.refuse_small_budget(manifest, ledger.max_disk, _tokenizer_bytes(ledger, offer, remote), limit)
    return _Decision(before, ledger, offer, _missing(ledger, num_asked))


def _num_here(request: PullRequest, offer: Offer) -> int:
    """Of the first shards. They are recorded whatever the limit, lest they look like strays."""
    shards = offer.manifest.shards
    return next(
        (number for number, shard in enumerate(shards) if not (request.folder / shard.file).exists()), len(shards)
    )


def _missing(ledger: Ledger, num_asked: int) -> list[int]:
    if ledger.max_disk:
        num_asked = min(num_asked, num_kept_under_budget(ledger.manifest, lambda name: (ledger.folder / name).exists()))
    return [number for number in range(num_asked) if _is_missing(ledger, number)]


def _is_missing(ledger: Ledger, number: int) -> bool:
    if number >= len(ledger.manifest.shards):
        return True
    shard = ledger.manifest.shards[number]
    if not (path := ledger.folder / shard.file).exists():
        return True
    try:
        with path.open("rb") as file:
            layout.first_token_offset(file, ledger.manifest, shard)
    except ValueError as flaw:
        raise DamagedError(f"{path} {flaw}. {ledger.remedy}") from None
    return shard.index_sha256 is not None and not (ledger.folder / index.name(number)).exists()


def _refuse_foreign_files(request: PullRequest, offer: Offer) -> None:
    if shards := layout.stray_shards(layout.entry_names(request.folder), offer.manifest):
        raise SharderError(
            f"{request.folder} holds shards that {request.url} does not have: {units.some(shards, 3)}. They were left "
            "alone. Choose another folder with --out, or move them away."
        )


def _tokenizer_bytes(ledger: Ledger, offer: Offer, remote: Remote) -> int:
    if (record := ledger.manifest.tokenizer) is None:
        return 0
    if offer.tokenizer:
        return len(offer.tokenizer.data)
    found = files.stamp(ledger.folder / record.file) or remote.find(record.file)
    return found.size if found else 0


def _plan(decision: _Decision) -> PullPlan:
    ledger, offered = decision.ledger, decision.offer.manifest
    shards = [offered.shards[number] for number in decision.numbers]
    num_bytes = sum(sizes.shard_cost(offered, shard.tokens, shard.documents or None) for shard in shards)
    return PullPlan(decision.offer.pulled.url, str(ledger.folder), len(shards), num_bytes, free_bytes_in(ledger.folder))


def _carry_out(decision: _Decision, remote: Remote, hold: Hold) -> Outcome:
    ledger, plan = decision.ledger, _plan(decision)
    files.check_can_rewrite(ledger.folder)
    if ledger.manifest.tokenizer and not (decision.before and decision.before.pulled):
        tokenizer_copy.check_place(ledger.folder, ledger.manifest.tokenizer)
    if decision.before:
        refuse_budget_under_readers(decision.before, ledger.max_disk)
    log.info("%s", plan)
    if plan.download_bytes > plan.free_bytes:
        log.warning("That will not fit in the %s that is free; add --max-disk or a limit.", units.size(plan.free_bytes))
    puller = Puller(hold, ledger, remote, decision.offer)
    if puller.room and decision.before:
        puller.room.confirm_if_too_full()

    def bytes_lacking() -> int:
        rest = _plan(replace(decision, numbers=decision.numbers[len(puller.brought) :]))
        return rest.download_bytes - rest.free_bytes

    with Saver(hold, ledger).running(bytes_lacking):
        puller.keep_tokenizer()
        puller.take_up_what_is_here()
        puller.fit_budget()
        puller.download([number for number in decision.numbers if _is_missing(ledger, number)])
    if not decision.offer.has_own_manifest:
        adopt.warn_of_oddities(ledger.manifest)
    return Outcome(ledger, plan, tuple(puller.brought))
