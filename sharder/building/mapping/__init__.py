"""What keeps a folder from being half one --map function and half another. sources/row_function.py runs the function.

function_check.py tries it on the first rows. fingerprints.py says what it is, with the files that opened_files.py sees
it read. given_functions.py keeps it for later runs, and says whether it has changed. If so, the builder makes all
recorded shards again on trial, and otherwise the last.
"""
