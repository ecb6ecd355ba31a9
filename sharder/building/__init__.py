"""Fill a folder with shards, from a source or from a remote. Start reading at fill.py."""
