"""What the recurrent operations share, when they run as a scan over chunks of tokens."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from heedful._core.arrays import Array, Arrays
from heedful._core.operation import Wanted
from heedful._core.signature import Signature, own_name
from heedful._frameworks.jax import arrays


def in_chunks(x: Array, most: int, padding: float = 0.0) -> Array:
    """With a first axis that runs over chunks of the rows."""
    length = x.shape[-2]
    size, count = min(most, length), -(-length // most)
    x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, count * size - length), (0, 0)], constant_values=padding)
    return jnp.moveaxis(x.reshape((*x.shape[:-2], count, size, x.shape[-1])), -3, 0)


def joined(x: Array, length: int) -> Array:
    return jnp.moveaxis(x, 0, -3).reshape((*x.shape[1:-2], x.shape[0] * x.shape[-2], x.shape[-1]))[..., :length, :]


def gradients_of_formula(
    formula: Callable[[Arrays, Any], Any], signature: Signature, call: Any, saved: Mapping[str, Array], wanted: Wanted
) -> dict[str, Array]:
    upstream = {name: saved[name] for name in signature.upstream if name in saved}

    def outputs(inputs: dict[str, Array]) -> dict[str, Array]:
        found = formula(arrays, call._replace(**inputs))
        return {name: getattr(found, own_name(name)) for name in upstream}

    return jax.vjp(outputs, {name: getattr(call, name) for name in (*signature.main, *wanted)})[1](upstream)[0]
