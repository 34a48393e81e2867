"""Train a small Flax transformer on 2,400-byte pieces of Python's standard library, with heedful as its attention.

Run `python examples/flax_transformer.py`; with `--stock`, it uses Flax's own attention. It downloads nothing.
"""

import argparse
import math
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import heedful.flax

LENGTH, DIM, HEADS = 2400, 64, 4


class Block(nnx.Module):
    def __init__(self, attention_fn: Callable[..., jax.Array], rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(DIM, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, DIM, attention_fn=attention_fn, decode=False, rngs=rngs)
        up, down = nnx.Linear(DIM, 4 * DIM, rngs=rngs), nnx.Linear(4 * DIM, DIM, rngs=rngs)
        self.mlp = nnx.Sequential(nnx.LayerNorm(DIM, rngs=rngs), up, nnx.gelu, down)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.norm(x), is_causal=True)
        return x + self.mlp(x)


def language_model(attention_fn: Callable[..., jax.Array], rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(
        nnx.Embed(256, DIM, rngs=rngs),
        nnx.Conv(DIM, DIM, 4, padding="CAUSAL", rngs=rngs),  # gives the tokens their order
        *(Block(attention_fn, rngs) for _ in range(2)),
        nnx.LayerNorm(DIM, rngs=rngs),
        nnx.Linear(DIM, 256, rngs=rngs),
    )


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    def loss_of(model: nnx.Module) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--stock", action="store_true")
    arguments, generator = parser.parse_args(), np.random.default_rng(0)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(source.read_bytes() for source in sources), np.uint8).astype(np.int32)
    model = language_model(nnx.dot_product_attention if arguments.stock else heedful.flax.attention_fn, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(optax.cosine_decay_schedule(1e-2, arguments.steps)), wrt=nnx.Param)
    losses, start = [], time.perf_counter()
    for step in range(1, arguments.steps + 1):
        pieces = text[generator.integers(len(text) - LENGTH, size=(2, 1)) + np.arange(LENGTH + 1)]
        losses.append(float(train_step(model, optimizer, pieces)) / math.log(2))
        if step == 1 or step % max(arguments.steps // 10, 1) == 0:
            pace = (time.perf_counter() - start) / len(losses)
            print(f"step {step:4}  {np.mean(losses):.2f} bits per byte  {pace:.2f} s a step")
            losses, start = [], time.perf_counter()
