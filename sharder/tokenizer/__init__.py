"""Turn text into token ids.

A reference library defines the right ids. A fast engine produces them wherever it is known to agree with the reference.
"""
