"""The two runs that take everything from the folder: a repair, and the background builder of a budget."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from sharder.building import background as demand
from sharder.building import drafters, earlier_rules
from sharder.building.builder import Builder, source_files_of
from sharder.doubts import refuse
from sharder.errors import SharderError
from sharder.folder import document_hashes, files, layout
from sharder.folder.ledger import Ledger
from sharder.folder.local import RunOptions
from sharder.folder.lock import Hold
from sharder.safe_text import get_logger
from sharder.sources.origins import Origin, origin_of
from sharder.tokenizing import loading
from sharder.tokenizing.for_transformers import keep_copy
from sharder.tokenizing.tokenizer import Tokenizer, as_in_folder, load_folder_tokenizer
from sharder.transforms import decontaminate as decontamination
from sharder.transforms.map import given_functions
from sharder.transforms.map.row_function import RowFunction

log = get_logger(__name__)


def repair(hold: Hold, ledger: Ledger, numbers: list[int], function: RowFunction | None) -> None:
    """Make those shards and their indexes again, and the tokenizer's copy if it needs it. `function` is --map."""
    if not numbers:
        _restore_tokenizer(ledger)
        return
    _refuse_if_unrepairable(ledger)
    files.check_can_rewrite(ledger.folder)
    manifest = ledger.manifest
    if not (function and manifest.own_recipe.map):
        function = given_functions.recall(ledger)
    lost = document_hashes.first_lost(ledger.folder, manifest, range(numbers[-1]))
    to_hash = () if lost is None else range(lost, layout.num_hashed_shards(manifest, numbers[-1]))
    needed = source_files_of(manifest, [*to_hash, *numbers])
    origin = origin_of(manifest.own_recipe.source).confirm(needed, trust_ends=True)
    _restore_tokenizer(ledger)
    options = RunOptions(allow=ledger.last_run.options.allow)
    with _open_builder(hold, ledger, origin, options, function, is_in_background=False) as builder:
        builder.repair(numbers)
    if function and manifest.own_recipe.map and function.fingerprint == manifest.own_recipe.map.fingerprint:
        given_functions.remember(ledger, function)


def build_for_loaders(hold: Hold, ledger: Ledger, watch: Future[None]) -> None:
    _refuse_if_unrepairable(ledger)
    origin, options = _confirm_source(ledger), ledger.last_run.options
    if not ledger.is_finished:
        refuse(origin.recorded_doubts(ledger.manifest.own_recipe.reading), options.allow)
    function = given_functions.recall(ledger)
    while True:
        try:
            with _open_builder(hold, ledger, origin, options, function, is_in_background=True) as builder:
                return demand.serve_loaders(ledger, builder, watch)
        except SharderError:
            # Reading stops at a file that has a new time. If its hash shows that it was only touched, go on.
            hold.check()
            before, origin = origin, _confirm_source(ledger)
            if origin.source == before.source:
                raise


def _confirm_source(ledger: Ledger) -> Origin:
    source = ledger.manifest.own_recipe.source
    return origin_of(source).confirm(range(len(source.files)), "touched-source" in ledger.last_run.options.allow)


@contextmanager
def _open_builder(
    hold: Hold,
    ledger: Ledger,
    origin: Origin,
    options: RunOptions,
    function: RowFunction | None,
    is_in_background: bool,
) -> Iterator[Builder]:
    earlier_rules.record_guessed_column(ledger.manifest, origin)
    reading = replace(
        ledger.manifest.own_recipe.reading, on_error=options.on_error, allow=options.allow, function=function
    )
    load_tokenizer = partial(load_folder_tokenizer, ledger)
    items = decontamination.confirmed_sources(ledger.manifest.item_files)
    with drafters.on_this_machine(origin, reading, items, load_tokenizer, options.workers, is_in_background) as drafter:
        builder = Builder(hold, ledger, origin, drafter)
        if builder.room:
            builder.try_doubtful_shards()
            ledger.save()
        yield builder


def _refuse_if_unrepairable(ledger: Ledger) -> None:
    ledger.refuse_if_distrusted()
    if not ledger.manifest.can_be_made_again:
        advice = " If it was a Dataset, delete the damaged shards and call sharder.build again."
        raise SharderError(
            f"{ledger.folder} cannot be repaired. {ledger.remedy}{advice if ledger.manifest.recipe else ''}"
        )


def _restore_tokenizer(ledger: Ledger) -> None:
    record = ledger.manifest.tokenizer
    assert record
    if not files.has_hash(ledger.folder / record.file, record.sha256):
        keep_copy(ledger.folder, load_tokenizer_again(ledger), over_damage=True)


def load_tokenizer_again(ledger: Ledger, load: Callable[[], Tokenizer] | None = None) -> Tokenizer:
    """When the folder's copy is gone: by `load`, or else from where it came. It must be the very same."""
    folder, manifest, record = ledger.folder, ledger.manifest, ledger.manifest.tokenizer
    assert record
    bring = f"Copy {record.file} from where the folder was built to {folder / record.file}."
    if load is None and manifest.recipe and manifest.recipe.source.is_detached:  # so a stranger has chosen its name
        raise SharderError(f"{folder} lacks its tokenizer, {record.name}. {bring}")
    load = load or partial(loading.load, record.name, str(manifest.delimiter))
    try:
        tokenizer = load()
    except SharderError as error:
        raise SharderError(f"{folder} lacks its tokenizer, {record.name}, which cannot be loaded. {bring}") from error
    if (tokenizer.record().sha256, tokenizer.pattern) != (record.sha256, record.pattern):
        raise SharderError(f"The tokenizer {tokenizer.name} has changed since {folder} was built. {bring}")
    return as_in_folder(manifest, tokenizer.data)
