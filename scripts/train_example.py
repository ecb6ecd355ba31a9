"""Train a tiny GPT on the CPU from a folder of GPT-2 shards, on any number of ranks, and resume on any other.

torchrun --nproc-per-node 2 scripts/train_example.py fineweb10B --steps 20
python scripts/train_example.py fineweb10B --steps 40
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import sharder

VOCAB_SIZE, SEQ_LEN, WIDTH, WINDOWS_PER_STEP = 50257, 32, 32, 8


class TinyGPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCAB_SIZE, WIDTH), nn.Embedding(SEQ_LEN, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, VOCAB_SIZE)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(SEQ_LEN)
        return self.head(self.block(self.tokens(x) + self.places.weight, mask, is_causal=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    given = parser.parse_args()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    torch.manual_seed(0)
    model = TinyGPT()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    loader = sharder.Loader(given.folder, WINDOWS_PER_STEP // world_size, SEQ_LEN, device="cpu")
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    saved = torch.load(given.checkpoint) if given.checkpoint.exists() else {"step": 0}
    for name in parts.keys() & saved.keys():
        parts[name].load_state_dict(saved[name])
    if world_size > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)

    for step in range(saved["step"], given.steps):
        x, y = next(loader)
        loss = nn.functional.cross_entropy(model(x).view(-1, VOCAB_SIZE), y.view(-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        totals = torch.stack([loss.detach().double() / world_size, x.sum().double()])
        if world_size > 1:
            dist.all_reduce(totals)
        if rank == 0:  # the checksum depends on the step's windows alone
            print(f"step {step} loss {totals[0]:.3f} checksum {totals[1]:.0f}", flush=True)

    if rank == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"step": max(saved["step"], given.steps)}, given.checkpoint)
    if world_size > 1:
        del model  # if it outlived the process group, freeing it could deadlock with Gloo's threads
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
