"""Train a small byte-level Performer on the source of Python's standard library, then generate with its state.

Run `python examples/performer_lm.py`. It downloads nothing.
"""

import argparse
import math
import sysconfig
import time
from pathlib import Path

import torch
from torch import Tensor, nn

from heedful.nn import PerformerAttention

State = dict[str, Tensor]


class Block(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        # Local heads spell words; the linear ones see all that came before.
        self.attention = PerformerAttention(
            dim, 4, causal=True, num_features=64, local_heads=2, window=(32, 0), rotary=True
        )
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim), nn.GELU(), nn.Linear(3 * dim, dim))

    def forward(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        attended, state = self.attention(self.norm(x), state=state, return_state=True)
        x = x + attended
        return x + self.mlp(x), state


class LanguageModel(nn.Module):
    def __init__(self, dim: int = 128, depth: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, dim)
        self.blocks = nn.ModuleList(Block(dim) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 256))

    def forward(self, tokens: Tensor, states: list[State] | None = None) -> tuple[Tensor, list[State]]:
        x, new_states = self.embedding(tokens), []
        for index, block in enumerate(self.blocks):
            x, state = block(x, states[index] if states else None)
            new_states.append(state)
        return self.head(x), new_states


def read_text() -> Tensor:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray(b"".join(source.read_bytes() for source in sources)), dtype=torch.uint8)


def train(model: LanguageModel, text: Tensor, steps: int, batch: int = 4, length: int = 512) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=steps, pct_start=0.15)
    start, losses = time.perf_counter(), []
    for step in range(1, steps + 1):
        tokens = text[torch.randint(len(text) - length, (batch, 1)) + torch.arange(length + 1)].long()
        loss = nn.functional.cross_entropy(model(tokens[:, :-1])[0].flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item() / math.log(2))
        if step == 1 or step % max(steps // 10, 1) == 0:
            print(f"step {step:5}  {sum(losses) / len(losses):.2f} bits per byte  {time.perf_counter() - start:4.0f} s")
            losses.clear()


@torch.no_grad()
def generate(model: LanguageModel, prompt: str, count: int, temperature: float = 0.7) -> str:
    model.eval()
    written, states = bytearray(prompt.encode()), None
    tokens = torch.tensor([list(written)])
    for _ in range(count):
        logits, states = model(tokens, states)  # after the prompt, one token at a time
        tokens = torch.multinomial((logits[:, -1] / temperature).softmax(-1), 1)
        written.append(int(tokens))
    return written.decode(errors="replace")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1200)
    torch.manual_seed(0)
    model = LanguageModel()
    train(model, read_text(), parser.parse_args().steps)
    print(generate(model, "    def read(self", 400))
