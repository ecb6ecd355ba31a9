"""accelerated.py FOLDER WORK WAY FIRST_STEP LAST_STEP"""

import json
import sys
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, default_collate

import sharder
from tests.loader.jobs import end_job


def data_loader(loader, way):
    if way == "prepared":
        return DataLoader(loader.as_dataset(), batch_size=None)
    return DataLoader(loader.as_dataset(format="hf"), batch_size=2, collate_fn=inputs_and_labels, num_workers=1)


def inputs_and_labels(rows):
    batch = default_collate(rows)
    return batch["input_ids"], batch["labels"]


def train(folder, work, way, steps):
    configuration = DataLoaderConfiguration(dispatch_batches=way == "prepared")
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    model = torch.nn.Embedding(200, 200)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    batches = loader = sharder.Loader(folder, 2, 8, device=accelerator.device)
    if way == "registered":
        accelerator.register_for_checkpointing(loader)
    else:
        batches = accelerator.skip_first_batches(accelerator.prepare(data_loader(loader, way)), steps.start)
    if steps.start:
        accelerator.load_state(work / "checkpoint")
    with (work / f"rows{accelerator.process_index}").open("a") as rows:
        for x, y in islice(batches, len(steps)):
            accelerator.backward(torch.nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten()))
            optimizer.step()
            optimizer.zero_grad()
            print(json.dumps(x.tolist()), file=rows)
    accelerator.save_state(work / "checkpoint")
    end_job(accelerator)


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]), sys.argv[3], range(int(sys.argv[4]), int(sys.argv[5])))
