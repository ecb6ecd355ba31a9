"""Define the on-disk format: the recipe, the manifest, shard and index files, and migration from older versions."""
