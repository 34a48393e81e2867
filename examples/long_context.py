"""Train a small byte-level language model on sequences that are split over the ranks.

torchrun --standalone --nproc-per-node 2 examples/long_context.py

Each rank holds the whole model and a slice of every sequence. It uses a GPU for each rank if there are any.
"""

import argparse
import os
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from heedful.distributed import ring_attention, split_sequence


class Block(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim)), nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))
        self.register_buffer("slopes", 4.0 ** -torch.arange(heads))  # ALiBi counts positions in the whole sequence

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, len(self.slopes), -1)).unbind(-3)
        attended = ring_attention(q, k, v, causal=True, alibi=self.slopes, layout="blhd", split="zigzag")
        x = x + self.out(attended.flatten(-2))
        return x + self.mlp(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, sources))), dtype=torch.uint8)
    torch.manual_seed(0)  # the ranks must pick the same text
    model = nn.Sequential(nn.Embedding(256, 128), Block(128, 4), Block(128, 4), nn.LayerNorm(128), nn.Linear(128, 256))
    model = nn.parallel.DistributedDataParallel(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(1, arguments.steps + 1):
        start = int(torch.randint(len(text) - arguments.length, ()))
        tokens = text[None, start : start + arguments.length + 1].long().to(device)
        inputs, targets = (split_sequence(x, 1, split="zigzag") for x in (tokens[:, :-1], tokens[:, 1:]))
        share = nn.functional.cross_entropy(model(inputs)[0], targets[0], reduction="sum") / arguments.length
        (share * dist.get_world_size()).backward()  # DDP averages the ranks' gradients, and we want their sum
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := share.detach())
        if dist.get_rank() == 0 and (step == 1 or step % 5 == 0):
            print(f"step {step:3}  {loss / 0.693147:.3f} bits per byte", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
