"""Which of a manifest's shards are on this disk: the budget, the loaders' leases, and eviction."""
