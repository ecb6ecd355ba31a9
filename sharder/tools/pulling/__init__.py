"""A pull is a build whose shards are downloaded. pull.py has its course."""
