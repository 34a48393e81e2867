"""Running `generate` on a stock model and on its accelerated copy."""

import copy

import torch
from tiny_models import DECODERS, MIXTURES, build, inputs_for

import heedful

NEW_TOKENS = 14


def pair(name, dtype=torch.float32, implementation=None, **options):
    stock = build((DECODERS | MIXTURES)[name]).to(dtype)
    if implementation:
        stock.set_attn_implementation(implementation)
    return stock, heedful.accelerate(copy.deepcopy(stock), **options)


def prompt_for(model, batch=3, length=20, padded=True):
    padding = "none" if not padded else "right" if model.config.is_encoder_decoder else "left"
    inputs = inputs_for(model, padding, batch, length)
    return {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def generated(model, inputs, **options):
    counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    torch.manual_seed(1)
    return model.generate(**inputs, **counts | {"return_dict_in_generate": True, "output_logits": True} | options)


def assert_same_generation(found, expected):
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)


def cache_of(outputs):
    return outputs["cache"] if "cache" in outputs else outputs["past_key_values"]
