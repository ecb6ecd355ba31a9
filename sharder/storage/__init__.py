"""One interface to files on this disk, at https addresses, on the Hub and in buckets. Start with interface.py."""
