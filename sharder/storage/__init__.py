"""Provide one interface to files on a local disk, at https URLs, on the Hub and in buckets.

To learn how this package works, start with interface.py.
"""
