"""The optional steps between a source and its shards."""
