"""A script that times one first call, in a fresh process, and prints its seconds.

It uses only heedful's public names, so it runs on any version. Imports and inputs are not timed.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import heedful

Call = Callable[[], Any]


def _attention(**options: Any) -> Call:
    q, k, v = torch.randn(3, 1, 8, 256, 64)
    heedful.explain(q, k, v)  # which registers PyTorch's operators
    return lambda: heedful.attention(q, k, v, causal=True, backend="cpu", **options)


def forward() -> Call:
    return _attention()


def train() -> Call:
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 1, 8, 256, 64))
    heedful.explain(q, k, v)
    q.sum().backward()  # which starts autograd's engine
    return lambda: heedful.attention(q, k, v, causal=True, backend="cpu").sum().backward()


def tokens() -> Call:
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 2, "vocab_size": 1000}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(1000, (1, 100))
    options = {"max_new_tokens": 4, "eos_token_id": None, "do_sample": False}
    model.generate(prompt, **options)  # Transformers has first-call costs of its own
    return lambda: heedful.accelerate(model, quantize="int8").generate(prompt, **options)


def recording() -> Call:
    import transformers

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 1000}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3)
    model, token = transformers.LlamaModel(config).eval().requires_grad_(False), torch.ones(1, 1, dtype=torch.long)
    model(token)
    return torch.no_grad()(lambda: heedful.accelerate(model)(token))


def function() -> Call:
    _attention(score_mod=lambda score, b, h, i, j: 2 * score)()
    return _attention(score_mod=lambda score, b, h, i, j: 30 * torch.tanh(score / 30) - 0.1 * (h + 1) * (i - j))


if __name__ == "__main__":
    call = globals()[sys.argv[1]]()
    start = time.perf_counter()
    call()
    print(time.perf_counter() - start)
