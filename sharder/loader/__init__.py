"""Read tokens, documents and batches from a shard folder. This package needs only numpy to read a finished folder."""
