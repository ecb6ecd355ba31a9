"""--shuffle, as far as it concerns reading: which documents make up each round.

spread.py orders slices of the source so that any start of that order is spread over all of it. rounds.py takes slices
in that order until a round is full. building/shuffling.py then permutes each round's documents.

All of it is a released format (docs/format.md). Changing a number here changes what every shuffled folder means.
"""
