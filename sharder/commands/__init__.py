"""Implement the commands that check, inspect and convert data. `sharder.cli` parses their arguments and prints."""
