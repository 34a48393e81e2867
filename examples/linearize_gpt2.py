"""Give distilgpt2 Performer attention, and print its perplexity before, after, and after a short fine-tuning.

The text is Python's own reference manual, which every installation has; the last tenth is held out.
"""

import argparse
import copy
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import heedful

NAME, LENGTH = "distilbert/distilgpt2", 256


@torch.no_grad()
def perplexity(model: Any, rows: Tensor) -> float:
    return torch.stack([model.eval()(row, labels=row).loss for row in rows.split(1)]).mean().exp().item()


def fine_tune(model: Any, rows: Tensor, steps: int) -> None:
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.transformer.h.parameters(), 2e-4, fused=True)
    model.transformer.wte.requires_grad_(False)  # also the output layer, and half of the weights
    for row in rows[torch.randperm(len(rows))].repeat(steps // len(rows) + 1, 1)[:steps].split(1):
        model.train()(row, labels=row, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    tokens = AutoTokenizer.from_pretrained(NAME)("\n".join(paragraphs), return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens.unfold(0, LENGTH, LENGTH)
    training, held_out = rows[: -len(rows) // 10], rows[-len(rows) // 10 :: 4]
    original = AutoModelForCausalLM.from_pretrained(NAME)
    for title, window in ("softmax", None), ("window 0", 0), ("window 32", 32):
        model = copy.deepcopy(original) if window is None else heedful.linearize(copy.deepcopy(original), window=window)
        print(f"{title:10} perplexity {perplexity(model, held_out):8.1f}", end="", flush=True)
        fine_tune(model, training, steps)
        print(f", after {steps} steps {perplexity(model, held_out):8.1f}")
