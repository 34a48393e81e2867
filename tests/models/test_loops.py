"""However a model's loop is written, an output is computed before anything can read it."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from generating import cache_of, pair
from own_models import Stack
from tiny_models import build
from torch.utils.flop_counter import FlopCounterMode

import heedful
from heedful._cpu.runtime import launch

pytestmark = pytest.mark.usefixtures("poisoned_memory", "always_fused", "without_gradients")


def plain(blocks, x):
    for block in blocks[:3]:
        x = block(x)
        assert (x.shape[-1], x.dtype) == (64, torch.float32)
    return x


def keeping_each(blocks, x):
    states = [x]
    for block in blocks:
        states.append(block(states[-1]))
    return torch.stack(states)


def left_by_break(blocks, x):
    for index, block in enumerate(blocks):
        x = block(x)
        if index == 1:
            break
    return x


def left_by_an_exception(blocks, x):
    with contextlib.suppress(IndexError):
        for index, block in enumerate(blocks):
            x = [block, block][index](x)
    return x


def with_the_last_again(blocks, x):
    for block in blocks:
        x = block(x)
    return block(x)


def with_each_twice(blocks, x):
    for block in blocks:
        x = block(block(x))
    return x


def side_by_side(blocks, x):
    return sum([block(x) for block in blocks])


def by_index(blocks, x):
    for index in range(len(blocks)):
        x = blocks[index](x)
    return x


def clearing_each_input(blocks, x):
    for block in blocks:
        x, given = block(x), x
        given.zero_()
    return x


def editing_each_weight_after_its_use(blocks, x):
    for block in blocks:
        x = block(x)
        block.up.weight.data.neg_()
    return x


def giving_each_weight_other_data(blocks, x):
    other = torch.ones(256, 64)
    for block in blocks:
        x = block(x)
        block.up.weight.data = other
    return x


def through_numpy(blocks, x):
    for block in blocks:
        x = torch.from_numpy(block(x).numpy() * 0.5)
    return x


def through_a_pickle(blocks, x):
    for block in blocks:
        x = pickle.loads(pickle.dumps(block(x)))
    return x


def read_by_another_thread(blocks, x):
    with ThreadPoolExecutor(1) as pool:
        for block in blocks:
            x = pool.submit(torch.tanh, block(x)).result()
    return x


def through_torchscript(blocks, x):
    scripted = torch.jit.CompilationUnit("def halve(x):\n    return x / 2\n").halve
    for block in blocks:
        x = scripted(block(x))
    return x


def with_one_counted(blocks, x):
    for index, block in enumerate(blocks):
        with FlopCounterMode(display=False) if index == 1 else contextlib.nullcontext():
            x = block(x)
    return x


def with_an_iterator_that_is_kept(blocks, x):
    with_an_iterator_that_is_kept.members = members = iter(blocks)
    x = next(members)(x)
    return next(members)(x).clone()


LAUNCHES = {
    **dict.fromkeys((plain, keeping_each, left_by_break, left_by_an_exception, giving_each_weight_other_data), 1),
    with_an_iterator_that_is_kept: 1,
    **dict.fromkeys((with_the_last_again, with_one_counted), 2),
    **dict.fromkeys((with_each_twice, side_by_side, by_index, clearing_each_input), 3),
    **dict.fromkeys((editing_each_weight_after_its_use, through_numpy, through_a_pickle), 3),
    **dict.fromkeys((read_by_another_thread, through_torchscript), 3),
}


@pytest.mark.parametrize("loop", LAUNCHES)
def test_a_loop(loop, launches):
    stock, x = build(Stack), torch.randn(2, 9, 64)
    found = loop(heedful.accelerate(copy.deepcopy(stock)).blocks, x.clone())
    assert (type(found), vars(found), torch._C._len_torch_dispatch_stack()) == (torch.Tensor, {}, 0)
    torch.testing.assert_close(found, loop(stock.blocks, x), rtol=1e-4, atol=1e-4)
    assert len(launches) == LAUNCHES[loop]


def test_an_output_whose_launch_was_interrupted_cannot_be_read(monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    blocks, states = heedful.accelerate(build(Stack)).blocks, [torch.randn(2, 9, 64)]
    plain(blocks, states[0])
    monkeypatch.setattr(launch, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        states.extend(block(states[-1]) for block in blocks)
    with pytest.raises(RuntimeError, match="never computed"):
        states[-1].sum()


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_cache_may_be_read_between_layers(name):
    ids, results = torch.randint(3, 98, (2, 12)), []
    for model in pair(name):
        cache, seen = cache_of(model(ids)), []
        x = model.model.embed_tokens(ids[:, :1])
        rotary = model.model.rotary_emb(x, torch.tensor([[12]]))
        for index, layer in enumerate(model.model.layers):
            x = layer(x, position_embeddings=rotary, past_key_values=cache)
            seen.append(cache.layers[index].keys if index % 2 else torch.tensor(cache.get_seq_length(index)))
        results.append((x, seen))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
