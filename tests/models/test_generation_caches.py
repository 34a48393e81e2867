"""A cache that the kernels have extended is still Transformers' cache."""

import copy
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from generating import cache_of, pair
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import heedful

pytestmark = pytest.mark.usefixtures("poisoned_memory")
IDS = torch.randint(3, 98, (2, 400), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def filled(model, prompt=12, steps=3):
    cache = cache_of(model(IDS[:, :prompt]))
    for position in range(prompt, prompt + steps):
        model(IDS[:, position : position + 1], past_key_values=cache)
    return cache


def next_logits(model, cache, samples=2):
    return model(IDS[:1, -2:].expand(samples, 2), past_key_values=cache).logits


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def saved_and_loaded(cache):
    torch.save(cache, file := io.BytesIO())
    assert b"heedful" not in file.getvalue()
    with torch.serialization.safe_globals([hf.DynamicCache, DynamicLayer, DynamicSlidingWindowLayer]):
        return torch.load(io.BytesIO(file.getvalue()))


def in_place(method, *arguments):
    return lambda cache: (getattr(cache, method)(*arguments), cache)[1]


def with_a_head_silenced(cache):
    cache.layers[1].values[:, 0] = 0
    return cache


def with_other_keys(cache):
    cache.layers[1].keys = cache.layers[1].keys * 2
    return cache


USES = {
    "passed back": (lambda cache: cache, 2),
    "copied": (copy.deepcopy, 2),
    "pickled": (lambda cache: pickle.loads(pickle.dumps(cache)), 2),
    "saved": (saved_and_loaded, 2),
    "reordered": (in_place("reorder_cache", torch.tensor([1, 1, 0])), 3),
    "repeated": (in_place("batch_repeat_interleave", 2), 4),
    "selected": (in_place("batch_select_indices", torch.tensor([1])), 1),
    "reset": (in_place("reset"), 2),
    "edited": (with_a_head_silenced, 2),
    "assigned to": (with_other_keys, 2),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_what_a_cache_allows_works_and_it_passes_between_the_models(name, use):
    (stock, fast), (change, samples) = pair(name), USES[use]
    expected = next_logits(stock, change(filled(stock)), samples)
    for first, second in (fast, fast), (fast, stock), (stock, fast):
        assert_close(next_logits(second, change(filled(first)), samples), expected)


@pytest.mark.parametrize("count", [-1, -4, -15, -99, 0])
def test_cropping(count):
    stock, fast = pair("llama")
    found, expected = (next_logits(model, in_place("crop", count)(filled(model))) for model in (fast, stock))
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_it_holds_the_same_tensors_after_growing_several_times(name):
    stock, fast = pair(name)
    found, expected = filled(fast, 5, 200), filled(stock, 5, 200)
    assert found.get_seq_length() == 205
    for mine, theirs in zip(found.layers, expected.layers, strict=True):
        assert_close((mine.keys, mine.values), (theirs.keys, theirs.values))
        assert type(mine) is type(theirs)
        assert vars(mine).keys() == vars(theirs).keys()
        assert mine.keys.is_contiguous()


def test_a_tensor_that_was_read_never_changes_and_a_copy_goes_its_own_way():
    _, fast = pair("llama")
    cache = filled(fast)
    twin, keys = copy.deepcopy(cache), cache.layers[0].keys
    before = keys.clone()
    cache.crop(-5)
    next_logits(fast, cache)
    assert torch.equal(keys, before)
    assert torch.equal(twin.layers[0].keys, before)
    assert not torch.equal(cache.layers[0].keys[:, :, 10], before[:, :, 10])


def test_it_grows_in_place_and_a_sliding_layer_keeps_only_its_window():
    _, fast = pair("gemma3")
    cache = filled(fast, 300, 1)
    sliding, full = (layer._room.buffers[0] for layer in cache.layers[:2])
    next_logits(fast, cache)
    assert cache.layers[1]._room.buffers[0] is full
    assert sliding.shape[2] < 100
    buffer = weakref.ref(full)
    del cache, full
    assert buffer() is None, "it must not wait for the garbage collector"


def test_a_cache_from_inference_mode_continues_outside_it():
    stock, fast = pair("llama")
    with torch.inference_mode():
        cache = filled(fast)
    cache.reorder_cache(torch.tensor([0, 1]))
    assert_close(next_logits(fast, cache), next_logits(stock, filled(stock)))


@pytest.mark.parametrize("made_by", ["stock", "accelerated"])
@pytest.mark.parametrize("fault", ["batch", "heads", "token", "position"])
def test_bad_input_raises_and_leaves_the_cache_as_it_was(fault, made_by, kernels):
    stock, fast = pair("gpt2" if fault == "position" else "llama")
    maker = pair("qwen2")[made_by != "stock"] if fault == "heads" else stock if made_by == "stock" else fast
    cache = filled(maker)
    before, ids = copy.deepcopy(cache), IDS[:1, :1] if fault == "batch" else IDS[:, :1] + 99 * (fault == "token")
    kernels.clear()
    with pytest.raises((IndexError, RuntimeError)):
        fast(ids, past_key_values=cache, position_ids=torch.tensor([[5000 if fault == "position" else 15]]))
    assert not any("attention" in name for name in kernels)
    for mine, theirs in zip(cache.layers, before.layers, strict=True):
        assert torch.equal(mine.keys, theirs.keys)
        assert torch.equal(mine.values, theirs.values)


def test_a_full_static_cache_raises_as_it_did():
    _, fast = pair("llama")
    cache = hf.StaticCache(config=fast.config, max_cache_len=13)
    fast(IDS[:, :12], past_key_values=cache)
    with pytest.raises((IndexError, RuntimeError)):
        next_logits(fast, cache)


def test_a_users_own_kind_of_cache_is_asked_to_update():
    class Halving(hf.DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, values / 2, *args, **kwargs)

    stock, fast = pair("llama")
    assert_close(next_logits(fast, Halving()), next_logits(stock, Halving()))


def test_code_that_walks_a_layers_attributes_finds_plain_tensors():
    found, expected = (vars(filled(model).layers[0]) for model in reversed(pair("llama")))
    assert {name: type(x) for name, x in found.items()} == {name: type(x) for name, x in expected.items()}
    assert_close(found["keys"], expected["keys"])


def test_several_threads_may_read_one_cache():
    (_, fast), barrier = pair("llama"), threading.Barrier(4)

    def read(cache):
        barrier.wait()
        return [(layer.get_seq_length(), id(layer.keys)) for layer in cache.layers]

    with ThreadPoolExecutor(4) as pool:
        for _ in range(100):
            first, *others = pool.map(read, [filled(fast, 5, 0)] * 4)
            assert others == [first] * 3


@pytest.mark.parametrize("shortened", [None, 0, 1, 2])
def test_each_layer_reads_its_own_keys_of_the_encoder(shortened):
    """Layers of one kind share a binding, but only while their caches have the same rows."""
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 3}
    stock = hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=99, init_std=0.3, **sizes)).eval()

    def second_step(model):
        first = model(IDS[:, :20], decoder_input_ids=IDS[:, :1])
        cache, encoded = cache_of(first), (first.encoder_last_hidden_state,)
        if shortened is not None:
            layer = cache.cross_attention_cache.layers[shortened]
            layer.keys, layer.values = layer.keys[:, :, :7].clone(), layer.values[:, :, :7].clone()
        return model(encoder_outputs=encoded, decoder_input_ids=IDS[:, 1:2], past_key_values=cache).logits

    fast = heedful.accelerate(copy.deepcopy(stock))
    assert_close(second_step(fast), second_step(stock))
    assert not heedful.acceleration_report(fast).left
