"""Linearize a pretrained decoder: fit it, measure what that has cost, and generate from a cache of fixed size.

The text is Python's own reference manual, which every installation has. The last tenth is held out.
"""

import argparse
import copy
import pickle
import random
import time
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import heedful

LENGTH, TRIALS = 512, 10


def perplexity(model: Any, rows: Tensor) -> float:
    return torch.stack([model(row, labels=row).loss for row in rows.split(1)]).mean().exp().item()


def recalled(model: Any, tokenizer: Any, text: Tensor, distance: int) -> int:
    """How often it repeats a number of five digits that it was told so many tokens ago."""
    draw, hits = random.Random(0), 0
    for _ in range(TRIALS):
        key, start = draw.randrange(10_000, 100_000), draw.randrange(len(text) - distance - 20)
        filler = [tokenizer.decode(part) for part in text[start : start + distance + 20].split([20, distance])]
        prompt = f"{filler[0]}\nThe secret number is {key}.\n{filler[1]}\nThe secret number is"
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        hits += str(key) in tokenizer.decode(tokens[0, -6:])
    return hits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--exact-layers", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    exact = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    rows = tokenizer("\n".join(paragraphs), return_tensors="pt", verbose=False).input_ids[0].unfold(0, LENGTH, LENGTH)
    training, held_out = rows[: -len(rows) // 10], rows[-len(rows) // 10 :]

    start = time.perf_counter()
    linear = heedful.linearize(
        copy.deepcopy(exact), data=[{"input_ids": training}], exact_layers=arguments.exact_layers
    )
    fitted = time.perf_counter()
    perplexity(exact, held_out[:3])
    passes = (fitted - start) / (time.perf_counter() - fitted) * 3
    print(f"fitted in {fitted - start:.0f} s, the time of {passes:.0f} forward passes")
    for name, note in heedful.acceleration_report(linear).notes.items():
        print(f"{name}: {note}")

    for title, model in ("softmax", heedful.accelerate(exact)), ("linearized", heedful.accelerate(linear)):
        print(f"\n{title}: perplexity {perplexity(model, held_out[::3]):.2f}")
        if model.config.max_position_embeddings >= 8 * LENGTH:
            print(f"at {8 * LENGTH} tokens: {perplexity(model, held_out[-8:].reshape(1, -1)):.2f}")
        for distance in 40, 400:
            hits = recalled(model, tokenizer, held_out.flatten(), distance)
            print(f"recalls {hits} of {TRIALS} numbers from {distance} tokens back")
        cache, options = DynamicCache(), {"max_new_tokens": 20, "pad_token_id": tokenizer.eos_token_id}
        tokens = model.generate(held_out[:1], cache=cache, do_sample=False, **options)
        print(f"goes on with {tokenizer.decode(tokens[0, LENGTH:])!r}, from {len(pickle.dumps(cache)) / 1e6:.1f} MB")
