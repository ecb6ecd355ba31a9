"""The on-disk format: the recipe, the manifest, names and headers, the index, and the rules for writing them."""
