"""Manage a shard folder on this disk: its state, its lock, its disk budget, leases, and which files are verified."""
