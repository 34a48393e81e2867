"""Train a small neighborhood-attention model to name the noisy shape in a picture.

Run `python examples/neighborhood_classifier.py`. It draws its own pictures, and downloads nothing.
"""

import argparse
import math
import time

import torch
from torch import Tensor, nn

from heedful.nn import NeighborhoodAttention

SHAPES, SIDE = ("disc", "ring", "cross", "triangle"), 32


def draw_pictures(count: int) -> tuple[Tensor, Tensor]:
    """Shapes of any place, size and angle under noise, (count, 1, SIDE, SIDE), and their indices in SHAPES."""
    labels, (left, top, size, angle) = torch.randint(len(SHAPES), (count,)), torch.rand(4, count, 1, 1)
    pixels = torch.complex(torch.arange(SIDE) - 10 - 12 * left, torch.arange(SIDE)[:, None] - 10 - 12 * top)
    z = pixels * torch.polar(1 / (6 + 4 * size), 2 * math.pi * angle)
    disc, x, y = z.abs() < 1, z.real.abs(), z.imag
    shapes = disc, disc & (z.abs() > 0.6), disc & (x.minimum(y.abs()) < 0.25), (y > -0.6) & (y < 1.2 - math.sqrt(3) * x)
    return torch.stack(shapes)[labels, torch.arange(count), None] + 0.3 * torch.randn(count, 1, SIDE, SIDE), labels


class Block(nn.Module):
    def __init__(self, dim: int, dilation: int) -> None:
        super().__init__()
        attention = NeighborhoodAttention(dim, 2, kernel_size=(5, 5), dilation=dilation, rpb=True)
        self.attention = nn.Sequential(nn.LayerNorm(dim), attention)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.mlp(x)


class Classifier(nn.Module):
    def __init__(self, dim: int = 32) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, dim, 4, stride=2, padding=1)
        self.blocks = nn.Sequential(*(Block(dim, dilation) for dilation in (1, 2, 1)))
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, len(SHAPES)))

    def forward(self, pictures: Tensor) -> Tensor:
        features = self.blocks(self.patches(pictures).movedim(1, -1))  # (batch, height, width, dim)
        return self.head(features.amax((1, 2)))


def train(model: Classifier, steps: int) -> None:
    optimizer, held_out = torch.optim.AdamW(model.parameters()), draw_pictures(256)
    schedule, start = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps), time.perf_counter()
    for step in range(1, steps + 1):
        pictures, labels = draw_pictures(32)
        loss = nn.functional.cross_entropy(model(pictures), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(steps // 5, 1) == 0:
            with torch.no_grad():
                right = (model(held_out[0]).argmax(-1) == held_out[1]).float().mean()
            print(f"step {step:4}  loss {loss.item():.2f}  accuracy {right:.0%}  {time.perf_counter() - start:3.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    torch.manual_seed(0)
    train(Classifier(), parser.parse_args().steps)
