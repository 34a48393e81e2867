"""However indirectly a layer's code reaches a value, a change to that value takes effect at the next call."""

import builtins
import collections
import functools
import sys
import types

import pytest
import torch
from own_models import Block
from tiny_models import build

import heedful

pytestmark = pytest.mark.usefixtures("poisoned_memory", "always_fused", "without_gradients")


def through(view):
    """Each case gives a function that reads 1, and another that makes it read 2."""

    def case(patch):
        table = {"gain": 1.0}
        return view(table), lambda: table.update(gain=2.0)

    return case


def attribute_of(make, is_computed=False):
    def case(patch):
        holder, number = make(), 7
        holder.gain_7 = 1.0
        read = (lambda: getattr(holder, f"gain_{number}")) if is_computed else (lambda: holder.gain_7)
        return read, lambda: setattr(holder, "gain_7", 2.0)

    return case


def cached(size):
    def case(patch):
        gains = [1.0]
        read = functools.lru_cache(size)(lambda: {"gain": gains[0]})
        read()
        return lambda: read()["gain"], lambda: (gains.insert(0, 2.0), read.cache_clear())

    return case


def reordered(patch):
    gains = collections.OrderedDict(first=1.0, second=2.0)
    return lambda: next(iter(gains.values())), lambda: gains.move_to_end("first")


def of_a_metaclass(patch):
    kind = (meta := type("Meta", (type,), {"gain": 1.0}))("Kind", (), {})
    return lambda: kind.gain, lambda: setattr(meta, "gain", 2.0)


def of_a_class_with_slots(patch):
    holder = type("Kind", (), {"__slots__": ("other",), "gain": 1.0})()
    return lambda: holder.gain, lambda: setattr(type(holder), "gain", 2.0)


def built_in(patch):
    patch.setattr(builtins, "GAIN", 1.0, raising=False)
    return lambda: GAIN, lambda: patch.setattr(builtins, "GAIN", 2.0)  # noqa: F821


def imported(patch):
    def read():
        import own_settings

        return own_settings.gain

    patch.setitem(sys.modules, "own_settings", module := types.ModuleType("own_settings"))
    module.gain = 1.0
    return read, lambda: setattr(module, "gain", 2.0)


READS = {
    "a read-only view": through(lambda table: lambda view=types.MappingProxyType(table): view["gain"]),
    "a dict's values": through(lambda table: functools.partial(sum, table.values())),
    "a bound method": through(lambda table: functools.partial(table.get, "gain")),
    "a slot's wrapper": through(lambda table: functools.partial(types.MappingProxyType(table).__getitem__, "gain")),
    "a tensor's attribute": attribute_of(lambda: torch.ones(2)),
    "a dict's attribute": attribute_of(type("Table", (dict,), {})),
    "a number's attribute": attribute_of(type("Number", (float,), {})),
    "a computed name in a class": attribute_of(lambda: type("Settings", (), {}), is_computed=True),
    "a computed name in a module": attribute_of(lambda: types.ModuleType("settings"), is_computed=True),
    "a cache": cached(None),
    "a bounded cache": cached(4),
    **{case.__name__: case for case in (reordered, of_a_metaclass, of_a_class_with_slots, built_in, imported)},
}


def pair_with(activation):
    blocks = build(Block), build(Block)
    blocks[1].load_state_dict(blocks[0].state_dict())
    for block in blocks:
        del block.activation
        block.activation = activation
    return blocks[0], heedful.accelerate(blocks[1]), torch.randn(2, 9, 64)


@pytest.mark.parametrize("case", READS)
def test_a_value(case, monkeypatch, recordings):
    read, change = READS[case](monkeypatch)
    stock, fast, x = pair_with(lambda x: x * read())
    before = fast(x)
    fast(x)
    assert len(recordings) == 1
    change()
    found = fast(x)
    assert not torch.allclose(found, before, atol=1e-3)
    torch.testing.assert_close(found, stock(x), rtol=1e-4, atol=1e-4)
    assert heedful.acceleration_report(fast).fused_share == 1


@pytest.mark.parametrize(
    ("question", "setting"),
    [
        (lambda: torch.is_inference_mode_enabled(), torch.inference_mode),
        (lambda: not torch.backends.mkldnn.enabled, lambda: torch.backends.mkldnn.flags(False, allow_tf32=None)),
    ],
)
def test_a_setting_of_pytorchs(question, setting):
    stock, fast, x = pair_with(lambda x: x * 2 if question() else x)
    before = fast(x)
    with setting():
        torch.testing.assert_close(fast(x), stock(x), rtol=1e-4, atol=1e-4)
        assert not torch.allclose(fast(x), before, atol=1e-3)
