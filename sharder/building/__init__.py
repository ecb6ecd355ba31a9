"""From a source to a folder of shards. pipeline.py is the place to start reading."""
