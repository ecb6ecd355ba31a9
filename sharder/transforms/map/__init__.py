"""What keeps a folder from being half one --map function and half another. sources/row_function.py runs the function.

function_check.py tries the function on the first rows. dependencies.py sees what it imports and opens in the workers.
given_functions.py keeps both for later runs, and says when the recorded shards must be made again and compared.
"""
