"""Rows with a common prefix compute and store it once, and nothing else shows it."""

import copy

import pytest
import torch
from generating import assert_same_generation, generated, pair

from heedful._models.running import stack

pytestmark = pytest.mark.usefixtures("poisoned_memory", "without_gradients")
IDS = torch.randint(3, 98, (3, 260), generator=torch.Generator().manual_seed(0))


def with_a_system_prompt():
    ids, starts = IDS.clone(), [0, 7, 20]
    for row, start in zip(ids, starts, strict=True):
        row[:start], row[start : start + 200] = 0, IDS[0, :200]
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


JOBS = {
    "samples": ({"input_ids": IDS[:1]}, {"do_sample": True, "num_return_sequences": 5}),
    "samples of two": ({"input_ids": IDS[:2]}, {"do_sample": True, "num_return_sequences": 3}),
    "beams": ({"input_ids": IDS[:1]}, {"num_beams": 4}),
    "system prompt": (with_a_system_prompt(), {}),
    "system prompt and beams": (with_a_system_prompt(), {"num_beams": 2}),
}


def stored_share(cache):
    """Of the bytes of a cache without sharing."""
    room = cache.layers[0]._room
    samples, heads, key_size, value_size, dtype = room.shape
    return sum(x.nbytes for x in room.buffers) / (samples * heads * room.end * (key_size + value_size) * dtype.itemsize)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("name", ["llama", "gpt2-ragged", "qwen3-moe"])
def test_the_tokens_and_the_cache_are_the_stock_models(name, job):
    (stock, fast), (inputs, options) = pair(name), JOBS[job]
    found, expected = generated(fast, inputs, **options), generated(stock, inputs, **options)
    assert_same_generation(found, expected)
    # A cache that is returned has the padding's keys too, and other padding moves a prefix to other rows.
    assert stored_share(found.past_key_values) < 0.9 or "system" in job
    for mine, theirs in zip(found.past_key_values.layers, expected.past_key_values.layers, strict=True):
        torch.testing.assert_close((mine.keys, mine.values), (theirs.keys, theirs.values), rtol=1e-4, atol=1e-4)
        assert type(mine) is type(theirs)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("name", ["gemma2", "qwen3.5", "t5"])
def test_windows_states_and_encoders_give_the_stock_tokens(name, job):
    (stock, fast), (inputs, options) = pair(name), JOBS[job]
    options = options | {"return_dict_in_generate": False}
    assert torch.equal(generated(fast, inputs, **options), generated(stock, inputs, **options))


def test_a_prompt_is_computed_once(monkeypatch):
    tokens, image_of = [], stack.stack_image
    monkeypatch.setattr(stack, "stack_image", lambda *given: (tokens.append(given[2].tokens), image_of(*given))[1])
    pair("llama")[1].model(IDS[:1].expand(8, -1))
    assert 260 <= max(tokens) < 2 * 260
    tokens.clear()
    pair("llama")[1].generate(**with_a_system_prompt(), max_new_tokens=2, pad_token_id=0)
    assert 260 <= max(tokens) < 2 * 260


@pytest.mark.parametrize("attention", [None, "int8"])
def test_each_row_goes_its_own_way(attention):
    (stock, fast), found = pair("llama", attention=attention), []
    for model in fast, stock:
        first = model(IDS[:1].expand(3, -1))
        cache, logits = first.past_key_values, [first.logits]
        for step, argument in (cache.crop, -1), (cache.crop, -70), (cache.reorder_cache, torch.tensor([2, 0, 0])):
            step(argument)
            logits += [model(ids, past_key_values=cache).logits for ids in (IDS[:, :1], IDS[:, 1:40])]
        logits.append(model(IDS[:, 5:6], past_key_values=copy.deepcopy(cache)).logits)
        found.append(logits)
    for mine, theirs in zip(*found, strict=True):
        assert (mine - theirs).norm() < (0.03 if attention else 1e-5) * theirs.norm()


def test_equal_tokens_at_other_positions_or_under_another_mask_are_not_shared():
    (stock, fast), ids = pair("llama"), IDS[:1].expand(2, -1)
    holes = torch.ones_like(ids).index_put_((torch.tensor(1), torch.tensor(30)), torch.tensor(0))
    for options in {"position_ids": torch.arange(260) * torch.tensor([[1], [2]])}, {"attention_mask": holes}:
        torch.testing.assert_close(fast(ids, **options).logits, stock(ids, **options).logits, rtol=1e-4, atol=1e-4)
