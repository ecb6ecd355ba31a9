"""Going on with a folder whose first shards were read under rules that have changed (folder/migration.py)."""

from dataclasses import replace

from sharder.folder.manifest import Manifest
from sharder.folder.recipe import Cursor
from sharder.sources.origins import Origin
from sharder.sources.readers.columns import DoubtfulColumnError


def record_guessed_column(manifest: Manifest, origin: Origin) -> None:
    """Turn that guess into --column. It was not recorded, so each local file is asked, or else the first."""
    earlier, recipe = manifest.earlier_rules, manifest.own_recipe
    if earlier is None or "column" not in earlier.rules:
        return
    usual, guessed = [], []
    with origin.open_for_text(recipe.reading.for_recorded_rows()) as feed:
        for file in range(1 if origin.is_remote else len(recipe.source.files)):
            try:
                if (chunk := next(feed.chunks(Cursor(file)), None)) and chunk.column:
                    usual.append(chunk.column.name)
            except DoubtfulColumnError as error:
                guessed.append(error.column)
    if guessed:
        column = tuple(dict.fromkeys(usual + guessed))
        manifest.recipe = replace(recipe, reading=replace(recipe.reading, column=column), guessed_column=column)
    rules = tuple(rule for rule in earlier.rules if rule != "column")
    manifest.earlier_rules = replace(earlier, rules=rules) if rules else None
