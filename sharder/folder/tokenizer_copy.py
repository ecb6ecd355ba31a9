"""The copy of its tokenizer that a folder keeps, from its first shard on.

Users keep their own tokenizer in `OUT/tokenizer/`, which is just where the copy goes, and the copy may be the only one
of a trained tokenizer. So none is ever deleted, and only a repair replaces one, if a receipt shows it to be ours.
"""

from pathlib import Path

from sharder.folder import files
from sharder.folder.recipe import TokenizerRecord

_WRITTEN = b"written"


def check_place(folder: Path, record: TokenizerRecord) -> None:
    """Refuse if another file lies where this copy would go."""
    if not files.has_hash(folder / record.file, record.sha256):
        files.check_replaceable(folder / record.file, record.sha256)


def keep(folder: Path, record: TokenizerRecord, data: bytes, over_damage: bool = False) -> None:
    """A file with the same bytes that is there already serves as the copy."""
    if files.has_hash(folder / record.file, record.sha256):
        return
    receipt = f"{files.PRIVATE}/{Path(record.file).name}.receipt"
    has_receipt = (folder / receipt).exists() and (folder / receipt).read_bytes().startswith(_WRITTEN)
    is_ours = has_receipt or record.pattern is not None  # no user keeps a list of ranks there
    if not (over_damage and is_ours):
        check_place(folder, record)
    files.write_whole(folder, receipt, _WRITTEN)
    files.write_whole(folder, record.file, data)
