"""`accelerate(attention="int8")`: the results stay close, and the cache is still Transformers' cache."""

import copy
import gc
import pickle

import pytest
import torch
import transformers as hf
from generating import pair, prompt_for
from models.test_generation_caches import IDS, USES, filled, in_place, next_logits
from tiny_models import ENCODERS, build

import heedful
from heedful._ops.attention.cpu.int8 import plan

pytestmark = pytest.mark.usefixtures("poisoned_memory", "without_gradients")


def assert_near(found, expected, tolerance=0.03):
    assert found.shape == expected.shape
    assert (found - expected).float().norm() < tolerance * expected.float().norm()


def is_in_int8(cache):
    return all(layer._room.buffers[0].dtype == torch.uint8 for layer in cache.layers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2-ragged", "gpt-oss"])
def test_generation_stays_close(name, dtype, kernels, always_fused):
    stock, fast = pair(name, attention="int8")
    prompt, options = prompt_for(stock, length=190), {"return_dict_in_generate": True, "output_logits": True}
    found = fast.to(dtype).generate(**prompt, min_new_tokens=9, max_new_tokens=9, **options)
    mask = torch.nn.functional.pad(prompt["attention_mask"], (0, 9), value=1)
    expected = stock(found.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert_near(torch.stack(found.logits, 1), expected[:, -10:-1], 0.08)
    assert plan.DECODE.name in kernels
    assert is_in_int8(found.past_key_values)
    assert "attention in int8" in str(heedful.acceleration_report(fast))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("use", [name for name in USES if name != "saved"])
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_what_a_cache_allows_works_and_it_passes_between_the_models(name, use):
    (stock, fast), (change, samples) = pair(name, attention="int8"), USES[use]
    expected = next_logits(stock, change(filled(stock, 200)), samples)
    for first, second in (fast, fast), (fast, stock), (stock, fast):
        cache = change(filled(first, 200))
        assert_near(next_logits(second, cache, samples), expected)
        assert second is stock or is_in_int8(cache)


@pytest.mark.parametrize("count", [-1, -12, -202, -999])
def test_cropping(count):
    stock, fast = pair("llama", attention="int8")
    assert_near(*(next_logits(model, in_place("crop", count)(filled(model, 200))) for model in (fast, stock)))


def test_a_copy_has_the_same_bits_and_reading_leaves_no_floats(tmp_path):
    stock, fast = pair("llama", attention="int8")
    cache, exact = filled(fast, 390), filled(stock, 390)
    assert_near(cache.layers[0].keys, exact.layers[0].keys, 0.015)
    assert cache.layers[0].values.dtype == torch.float32
    assert not [x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape == (2, 2, 393, 32)][6:]
    assert len(pickle.dumps(cache)) < 0.5 * len(pickle.dumps(exact))
    torch.save(cache, tmp_path / "cache.pt")
    twins = copy.deepcopy(cache), torch.load(tmp_path / "cache.pt", weights_only=False)
    assert all(map(is_in_int8, (cache, *twins)))
    expected = next_logits(fast, cache)
    assert all(torch.equal(next_logits(fast, twin), expected) for twin in twins)


def test_a_damaged_cache_is_refused():
    make, (*arguments, (shape, start, rows, segments)) = (
        filled(pair("llama", attention="int8")[1]).layers[0].__reduce_ex__(4)
    )
    with pytest.raises(ValueError, match="damaged"):
        make(*arguments, (shape, start, rows + 500, segments))


def test_an_encoder_uses_it_only_without_gradients_and_restore_ends_it(kernels):
    sizes = {"vocab_size": 99, "hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    stock = build(lambda: hf.BertModel(hf.BertConfig(**sizes, intermediate_size=64, max_position_embeddings=1200)))
    fast, ids = heedful.accelerate(copy.deepcopy(stock), attention="int8"), IDS.repeat(1, 3)
    assert_near(fast(ids)[0], expected := stock(ids)[0], 0.01)
    assert plan.FORWARD.name in kernels
    kernels.clear()
    with torch.enable_grad():
        assert_near(fast(ids)[0], expected, 1e-5)
    assert_near(heedful.accelerate(heedful.restore(fast))(ids)[0], expected, 1e-5)
    assert plan.FORWARD.name not in kernels


def test_another_precision_is_refused():
    with pytest.raises(ValueError, match="attention"):
        heedful.accelerate(build(ENCODERS["bert"]), attention="int4")
