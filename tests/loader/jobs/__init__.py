"""Training scripts for torchrun. Each rank adds the batches that it has trained on to a file of its own."""

import time


def end_job(accelerator):
    accelerator.wait_for_everyone()
    accelerator.end_training()
    # A thread of Gloo aborts the process if it frees a tensor while Python is shutting down. Let it finish first.
    time.sleep(0.5)
