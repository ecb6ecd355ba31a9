"""From a folder of shards to tokens, documents and batches. What a trainer imports from here needs numpy alone."""
