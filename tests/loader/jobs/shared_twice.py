"""shared_twice.py FOLDER: prints the refusals of data sets in which a Loader has shared the rows out already."""

import sys
from concurrent.futures import ThreadPoolExecutor

from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, IterableDataset

import sharder
from tests.loader.jobs import end_job


class Calling(IterableDataset):
    def __init__(self, take):
        self.take = take

    def __iter__(self):
        while True:
            yield self.take()


def refusal_of(use):
    try:
        use()
    except sharder.UsageError as error:
        return f"{error}\n"
    return "no refusal\n"


def main(folder):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    loader = sharder.Loader(folder, 2, 8)
    one_pass, thread = loader.once(), ThreadPoolExecutor(1)
    ways = [loader.__next__, one_pass.__next__, lambda: loader.batch(0), lambda: thread.submit(next, loader).result()]
    next(loader)  # a look at the data, in a plain loop
    ways.append(lambda: thread.submit(next, iter(loader.as_dataset())).result())
    for take in ways:
        refusal = refusal_of(iter(accelerator.prepare(DataLoader(Calling(take)))).__next__)
        accelerator.print(refusal, flush=True)

    accelerator = Accelerator(cpu=True)  # whose first process reads for both
    next(iter(accelerator.prepare(DataLoader(loader.as_dataset(), batch_size=None))))
    print(refusal_of(loader.state_dict), flush=True)
    end_job(accelerator)


if __name__ == "__main__":
    main(sys.argv[1])
