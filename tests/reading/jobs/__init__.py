"""Training scripts for torchrun. Each rank adds the batches that it has trained on to a file of its own."""
