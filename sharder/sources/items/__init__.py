"""Finding a benchmark's items in documents, for --decontaminate and `grep --file`.

files.py reads the items, letters.py takes case, spacing and punctuation out of a text, indexing.py makes an index of
the items, and index.py finds the runs of letters that a text shares with them.

The rule is a released format (docs/format.md): it decides a folder's bytes.
"""
