"""A whole trainer to copy from: a tiny GPT on the CPU, on any number of ranks, that resumes on any other.

It packs documents, validates in bits per byte, moves to better data for a last phase, saves a checkpoint and prints a
sample. Run it again with more steps, and it goes on where it was.

    python scripts/train_example.py fineweb10B --steps 100
    torchrun --nproc-per-node 2 scripts/train_example.py fineweb10B --steps 200 --better edu --better-from 150
"""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import sharder

SEQ_LEN = 64
ROWS_PER_STEP = 8  # over all ranks
WIDTH = 32
NUM_HEADS = 2
IGNORED = -100  # the target of padding, in validation


class TinyGPT(nn.Module):
    """One layer, in which a token attends only to its own document."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, WIDTH)
        self.places = nn.Embedding(SEQ_LEN, WIDTH)
        self.block = nn.TransformerEncoderLayer(
            WIDTH, NUM_HEADS, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True
        )
        self.head = nn.Linear(WIDTH, vocab_size)

    def forward(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        columns = torch.arange(x.shape[1])
        distances = columns[:, None] - columns[None, :]
        is_hidden = (distances < 0) | (distances > positions[:, :, None])  # later, or before the document began
        mask = is_hidden.repeat_interleave(NUM_HEADS, dim=0)
        return self.head(self.block(self.tokens(x) + self.places(positions), mask))


def summed_over_ranks(values: torch.Tensor) -> torch.Tensor:
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


def train_step(model, optimizer, loader: sharder.Loader) -> str:
    x, y = next(loader)
    loss = nn.functional.cross_entropy(model(x, loader.positions(x)).flatten(0, 1), y.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    # The checksum depends on the step's rows alone, so it is the same on any number of ranks.
    totals = summed_over_ranks(torch.tensor([loss.item() * len(x) / ROWS_PER_STEP, x.sum()], dtype=torch.float64))
    return f"loss {totals[0]:.3f} checksum {totals[1]:.0f}"


@torch.no_grad()
def bits_per_byte(model: TinyGPT, loader: sharder.Loader, tokenizer, max_tokens: str) -> float:
    """It is the same at any batch size and on any number of ranks, and can be compared between tokenizers."""
    token_bytes = torch.from_numpy(tokenizer.token_bytes)
    totals = torch.zeros(2, dtype=torch.float64)
    for x, y in loader.once(max_tokens, ignore_index=IGNORED):
        is_target = y != IGNORED
        targets = y[is_target]
        losses = nn.functional.cross_entropy(model(x, loader.positions(x))[is_target], targets, reduction="none")
        num_bytes = token_bytes[targets]
        totals[0] += losses[num_bytes > 0].double().sum()  # a delimiter is no text
        totals[1] += num_bytes.sum()
    nats, num_bytes = summed_over_ranks(totals).tolist()
    return nats / math.log(2) / num_bytes


@torch.no_grad()
def sample(model: TinyGPT, loader: sharder.Loader, tokenizer, prompt: str, num_tokens: int = 12) -> str:
    ids = [tokenizer.delimiter, *tokenizer.encode(prompt)]
    for _ in range(num_tokens):
        x = torch.tensor([ids[-SEQ_LEN:]])
        chances = model(x, loader.positions(x))[0, -1].softmax(-1)
        ids.append(torch.multinomial(chances, 1).item())
    return tokenizer.decode(ids[1:])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--better", help="a second folder, which gets 70%% of the last phase")
    parser.add_argument("--better-from", type=int, default=0, help="the first step of that phase")
    parser.add_argument("--val-tokens", default="10k")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    return parser.parse_args()


def main() -> None:
    given = parse_arguments()
    rank = int(os.environ.get("RANK", 0))
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if ROWS_PER_STEP % world_size:
        raise SystemExit(f"{ROWS_PER_STEP} rows cannot be shared among {world_size} ranks.")

    def report(line: str) -> None:
        if rank == 0:
            print(line, flush=True)

    # A folder that comes in later is opened with the weight 0.
    mix = {given.folder: 1, given.better: 0} if given.better else given.folder
    loader = sharder.Loader(mix, ROWS_PER_STEP // world_size, SEQ_LEN, pack=True, device="cpu")
    val_loader = sharder.Loader(given.folder, ROWS_PER_STEP // world_size, SEQ_LEN, "val", pack=True, device="cpu")
    tokenizer = sharder.load_tokenizer(given.folder)

    torch.manual_seed(0)
    model = TinyGPT(loader.vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    first_step = 0
    if given.checkpoint.exists():
        saved = torch.load(given.checkpoint)
        first_step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    trained = model
    if world_size > 1:
        dist.init_process_group("gloo")
        trained = nn.parallel.DistributedDataParallel(model)
    for step in range(first_step, given.steps):
        if given.better and step >= given.better_from:  # the same weights again change nothing
            loader.set_weights({given.folder: 0.3, given.better: 0.7})
        report(f"step {step} {train_step(trained, optimizer, loader)}")

    if rank == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"step": max(first_step, given.steps)}, given.checkpoint)
    report(f"validation {bits_per_byte(model, val_loader, tokenizer, given.val_tokens):.4f} bits per byte")
    report("epochs " + ", ".join(f"{passes:.4f} of {folder}" for folder, passes in loader.epochs.items()))
    report(f"sample {sample(model, loader, tokenizer, 'The')!a}")
    if world_size > 1:
        del trained  # if it outlived the process group, freeing it could deadlock with Gloo's threads
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
