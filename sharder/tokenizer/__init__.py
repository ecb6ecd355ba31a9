"""Convert text into token ids.

The reference tokenizer (tiktoken or tokenizers) defines the correct ids. The fast tokenizer (gigatoken) does the work
wherever it is known to give the same ids as the reference tokenizer.
"""
