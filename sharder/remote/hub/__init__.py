"""Data sets on the Hugging Face Hub: which files they have, and those files' bytes."""
