"""Training a byte-level BPE tokenizer on a source, with rustbpe."""
