"""The token files of other trainers, which `export` writes and `adopt` reads."""
