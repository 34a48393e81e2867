"""Neighborhood attention, tile by tile. The first axis bounds a tile's keys; the others skip tiles within that."""

import functools
import math
from collections.abc import Mapping

import jax.numpy as jnp

from heedful._core.arrays import Array
from heedful._core.operation import Wanted
from heedful._frameworks.jax import arrays
from heedful._ops.attention.xla import engine
from heedful._ops.attention.xla.passes import all_keys
from heedful._ops.attention.xla.tiles import KeySet
from heedful._ops.neighborhood.reference import attend, mask_and_bias
from heedful._ops.neighborhood.spec import NeighborhoodCall, key_range


def _key_sets(call: NeighborhoodCall) -> list[KeySet]:
    own, step = all_keys(call.dense._replace(bias=call.rpb)), math.prod(call.lengths[1:])
    first, last = key_range(jnp, call.windows[0], own.at.query // step)
    pairs = functools.partial(mask_and_bias, jnp, call.windows)
    sets = [own._replace(first=first * step, end=(last + 1) * step, pairs=pairs)]
    if call.extra_keys is not None:
        k, v = (jnp.broadcast_to(x, (*call.k.shape[:-2], *x.shape[-2:])) for x in (call.extra_keys, call.extra_values))
        extra = all_keys(call.dense._replace(k=k, v=v, key_mask=None))
        sets.append(extra._replace(at=extra.at._replace(key=extra.at.key + call.k.shape[-2])))
    return sets


formula = attend


def forward(call: NeighborhoodCall, wanted: Wanted) -> dict[str, Array]:
    return engine.forward(arrays, _key_sets(call))._asdict()


def backward(call: NeighborhoodCall, saved: Mapping[str, Array], wanted: Wanted) -> dict[str, Array]:
    (own_keys, *extra_keys), upstream = _key_sets(call), engine.upstream_of(arrays, saved)
    scales = ["scales"] if "scales" in wanted else []
    own = engine.backward(arrays, own_keys, upstream, ["bias", *scales] if "rpb" in wanted else scales)
    gradients = {"q": own.q, "k": own.k, "v": own.v, "rpb": own.bias, "scales": own.scales}
    if extra_keys:
        extra = engine.backward(arrays, extra_keys[0], upstream, scales)
        gradients |= {"q": own.q + extra.q, "extra_keys": extra.k, "extra_values": extra.v}
        gradients["scales"] = own.scales + extra.scales if "scales" in wanted else None
    return gradients
