"""Processes that can be killed at any moment. Nothing here knows what work they do."""
