"""Manage a shard folder on this disk: its state, its lock, its disk budget, its leases and its hash checks."""
