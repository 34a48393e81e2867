"""Linearize T5's encoder for long inputs: fit it, and then fine-tune it briefly.

The task is T5's own, to restore spans that were cut from a text. The text is Python's reference manual.
"""

import argparse
import copy
import random
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import heedful

NAME, LENGTH, SPANS, SPAN_TOKENS = "google-t5/t5-small", 1024, 30, 3


def with_spans_cut(row: Tensor, tokenizer: Any, draw: random.Random) -> dict[str, Tensor]:
    tokens, kept, cut, end = row.tolist(), list[int](), list[int](), 0
    for index, start in enumerate(sorted(draw.sample(range(0, LENGTH - SPAN_TOKENS, 2 * SPAN_TOKENS), SPANS))):
        marker = tokenizer.convert_tokens_to_ids(f"<extra_id_{index}>")
        kept, end = [*kept, *tokens[end:start], marker], start + SPAN_TOKENS
        cut += [marker, *tokens[start:end]]
    sequences = {"input_ids": kept + tokens[end:], "labels": cut}
    return {name: torch.tensor([[*ids, tokenizer.eos_token_id]]) for name, ids in sequences.items()}


@torch.no_grad()
def loss_on(model: Any, batches: list[dict[str, Tensor]]) -> float:
    return sum(model.eval()(**batch).loss.item() for batch in batches) / len(batches)


def fine_tune(model: Any, batches: list[dict[str, Tensor]]) -> None:
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.encoder.block.parameters(), 3e-4, fused=True)
    for batch in batches:
        model.train()(**batch).loss.backward()
        optimizer.step()
        model.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    steps, draw = parser.parse_args().steps, random.Random(0)
    tokenizer, exact = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    rows = tokenizer(" ".join(paragraphs), return_tensors="pt", verbose=False).input_ids[0].unfold(0, LENGTH, LENGTH)
    batches = [with_spans_cut(row, tokenizer, draw) for row in rows]
    training, held_out = batches[:-6], batches[-6:]

    linear = heedful.linearize(copy.deepcopy(exact), data=training)
    for title, model in ("softmax", exact), ("linearized", linear):
        before = loss_on(heedful.accelerate(model), held_out)
        fine_tune(model, training[:steps])
        print(f"{title:10} loss {before:.3f}, and after {steps} steps {loss_on(model, held_out):.3f}")
