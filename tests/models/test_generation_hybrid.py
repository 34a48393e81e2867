"""Qwen3.5 on the decoder fast path: what its recurrent layers add."""

import copy

import pytest
import torch
import transformers as hf
from generating import assert_same_generation, cache_of, generated, pair, prompt_for
from tiny_models import HYBRID, WIDE, build

import heedful

pytestmark = pytest.mark.usefixtures("poisoned_memory", "always_fused")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def states_of(cache):
    layers = [layer for layer in cache.layers if hasattr(layer, "conv_states")]
    return [(x.conv_states, x.recurrent_states, x.cumulative_length_linear, x.has_previous_state) for x in layers]


@pytest.mark.parametrize("lengths", [(2, 1, 1), (30, 1, 7), (150, 70)])
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-ragged"])
@torch.no_grad()
def test_padding_anywhere_leaves_the_models_own_outputs_and_states(name, lengths, kernels):
    models, ids, end = pair(name), torch.randint(3, 98, (3, sum(lengths))), 0
    mask, caches = torch.rand(ids.shape) < 0.7, [None, None]
    mask[:, 0] = True
    for length in lengths:
        end += length
        given = {"input_ids": ids[:, end - length : end], "attention_mask": mask[:, :end].long()}
        stock, fast = (model(**given, past_key_values=cache) for model, cache in zip(models, caches, strict=True))
        caches = cache_of(stock), cache_of(fast)
        torch.testing.assert_close(fast.logits, stock.logits, **CLOSE)
        torch.testing.assert_close(states_of(caches[1]), states_of(caches[0]), **CLOSE)
    assert kernels.count("convolve") == 2 * len(lengths)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}, {"use_cache": False}],
)
def test_ways_to_generate(options):
    stock, fast = pair("qwen3.5")
    inputs = prompt_for(stock, 1 if "prompt_lookup_num_tokens" in options else 2)
    assert_same_generation(generated(fast, inputs, **options), generated(stock, inputs, **options))


@torch.no_grad()
def test_a_cache_passes_between_the_two_models_and_is_reset():
    (stock, fast), ids = pair("qwen3.5"), torch.randint(3, 98, (2, 12))
    expected, cache = stock(ids).logits, cache_of(fast(ids[:, :9]))
    for position, model in enumerate((stock, fast, stock), 9):
        cache = copy.deepcopy(cache)
        found = model(ids[:, position : position + 1], past_key_values=cache).logits
        torch.testing.assert_close(found[:, 0], expected[:, position], **CLOSE)
    cache.reset()
    torch.testing.assert_close(fast(ids, past_key_values=cache).logits, expected, **CLOSE)


@torch.no_grad()
def test_a_cache_of_another_batch_is_left_as_it_was():
    fast, ids = pair("qwen3.5")[1], torch.randint(3, 98, (2, 12))
    cache = cache_of(fast(ids))
    before = copy.deepcopy([each[:2] for each in states_of(cache)])
    with pytest.raises(RuntimeError):
        fast(ids[:1, :1], past_key_values=cache)
    torch.testing.assert_close([each[:2] for each in states_of(cache)], before, rtol=0, atol=0)


@pytest.mark.parametrize("length", [4, 80])
@torch.no_grad()
def test_int8_errs_about_as_much_as_rounding_the_weights_does(length, kernels):
    (stock, fast), ids = pair("qwen3.5", quantize="int8"), torch.randint(3, 98, (4, length))
    expected = stock(ids).logits
    for weight in (module.weight for module in stock.modules() if isinstance(module, torch.nn.Linear)):
        step = weight.abs().amax(1, keepdim=True) / 127
        weight.copy_((weight / step).round() * step)
    assert 0 < (fast(ids).logits - expected).norm() < 2.5 * (stock(ids).logits - expected).norm()
    assert kernels[-1].endswith("int8")
    assert "convolve" in kernels


def test_the_model_that_also_sees_pictures(kernels):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = hf.Qwen3_5Config(
        text_config=WIDE | HYBRID | {"head_dim": 128, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
        vision_config=vision | {"patch_size": 2, "num_position_embeddings": 16},
        image_token_id=98,
    )
    stock = build(lambda: hf.Qwen3_5ForConditionalGeneration(config))
    ids = torch.tensor([[5, 6, 98, 98, 98, 98, 7, 8]])
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == 98).int(), "pixel_values": torch.randn(16, 24)}
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    assert_same_generation(generated(heedful.accelerate(copy.deepcopy(stock)), inputs), generated(stock, inputs))
    assert kernels.count("convolve") == 2 * 14
