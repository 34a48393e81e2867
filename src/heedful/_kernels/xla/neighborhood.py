"""Neighborhood attention, tile by tile. The first axis bounds a tile's keys; the others skip tiles within that."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp

from heedful._kernels.reference.neighborhood import mask_and_bias
from heedful._kernels.xla import engine
from heedful._kernels.xla.attention import all_keys
from heedful._kernels.xla.tiles import KeySet
from heedful._spec.arrays import Array, Arrays
from heedful._spec.neighborhood import NeighborhoodCall, key_range


def _key_sets(arrays: Arrays, call: NeighborhoodCall) -> list[KeySet]:
    own, step = all_keys(arrays, call.dense._replace(bias=call.rpb)), math.prod(call.lengths[1:])
    first, last = key_range(jnp, call.windows[0], own.at.query // step)
    pairs = functools.partial(mask_and_bias, jnp, call.windows)
    sets = [own._replace(first=first * step, end=(last + 1) * step, pairs=pairs)]
    if call.extra_keys is not None:
        k, v = (jnp.broadcast_to(x, (*call.k.shape[:-2], *x.shape[-2:])) for x in (call.extra_keys, call.extra_values))
        extra = all_keys(arrays, call.dense._replace(k=k, v=v, key_mask=None))
        sets.append(extra._replace(at=extra.at._replace(key=extra.at.key + call.k.shape[-2])))
    return sets


def forward(arrays: Arrays, call: NeighborhoodCall) -> tuple[Array, Array, Array]:
    return engine.forward(arrays, _key_sets(arrays, call))


def backward(arrays: Arrays, call: NeighborhoodCall, saved: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
    (own_keys, *extra_keys), upstream = _key_sets(arrays, call), engine.upstream_of(arrays, saved)
    own = engine.backward(arrays, own_keys, upstream, *wanted[:2])
    if not extra_keys:
        return [*own, None, None]
    extra = engine.backward(arrays, extra_keys[0], upstream, False, wanted[1])
    own = own._replace(q=own.q + extra.q, scales=own.scales + extra.scales if wanted[1] else None)
    return [*own, extra.k, extra.v]
