"""JAX arrays as the specification sees them."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from heedful._core.arrays import Array, in_native_order
from heedful._core.checks import type_name
from heedful._core.dropout import fold, mix
from heedful._core.functions.block_mask import BlockMask

NAME = "jax"
KIND = "a JAX array"
xp: Any = jnp
_NEVER_CONVERTED = "k", "v", "k_pages", "v_pages"  # that would copy them at each call


def is_array(value: object) -> bool:
    """NumPy arrays count, as they do throughout JAX: they are its constants."""
    return isinstance(value, jax.Array | np.ndarray)


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def dtype_name(array: Array) -> str:
    return array.dtype.name


def device_of(array: Array) -> None:
    return None


def has_int64() -> bool:
    return bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]


def _as_integers(seed: Array) -> Array:
    """A key's words, folded so that `jax.random.key(n)` equals the seed n. A legacy key is a uint32 pair."""
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    elif seed.shape != (2,) or seed.dtype != jnp.uint32:
        return seed
    return functools.reduce(lambda high, low: low ^ mix(high, np.uint32), jnp.unstack(seed, axis=-1))


def _is_too_wide(array: Array) -> bool:
    """JAX would drop the upper half of these NumPy integers."""
    return array.dtype.kind in "iu" and array.dtype.itemsize == 8 and not has_int64()


def as_jax(value: Any) -> Array:
    """`jnp.asarray`, but NumPy's arrays may have either byte order, and integers saturate where they would wrap."""
    if isinstance(value, np.ndarray):
        value = in_native_order(value)
        if _is_too_wide(value):
            limits = np.iinfo(f"{value.dtype.kind}4")
            value = np.clip(value, limits.min, limits.max)
    return jnp.asarray(value)


def adopt(name: str, array: Array) -> Array:
    if not isinstance(array, jax.Array):
        if name in _NEVER_CONVERTED or isinstance(array, np.ma.MaskedArray) or array.dtype.kind in "OSUMm":
            raise TypeError(f"{name} must be {KIND}, as q is, got {type_name(array)}; convert it first")
        if name == "seed" and _is_too_wide(array):
            return jnp.asarray(fold(array.astype(np.int64)[None])[0].astype(np.uint32))
        array = as_jax(array)
    return _as_integers(array) if name == "seed" else array


def from_numpy(array: Array, like: Array) -> Array:
    return as_jax(array)


def autocast(q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    return q, k, v


def device_type(array: Array) -> str:
    """A traced array is on no device yet. The default one is a guess, which each backend survives if it is wrong."""
    if not isinstance(array, jax.core.Tracer):
        return next(iter(array.devices())).platform
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(default, "platform", default) or jax.default_backend()


def has_values(array: Array) -> bool:
    # Under jit, even what is computed from constants is traced.
    return not isinstance(jnp.logical_not(array), jax.core.Tracer) and device_type(array) == "cpu"


def checked_when_run(result: Array, rule: str, name: str, values: Sequence[Array], sizes: Sequence[int]) -> Array:
    return result  # only a callback could raise, and a program that holds one is neither cached nor exported


def with_fixed_lengths(array: Array, axes: Sequence[int]) -> tuple[Array, tuple[int, ...]]:
    return array, tuple([array.shape[axis] for axis in axes])


def to_numpy(array: Array) -> Any:
    return np.asarray(array)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _constant(array: Array, message: str) -> Array:
    return array


@_constant.defjvp
def _refuse(message: str, primals: Any, tangents: Any) -> Any:
    raise ValueError(message.replace("detach it", "use jax.lax.stop_gradient"))


def refuse_gradient(array: Array, message: str) -> Array:
    return _constant(array, message)


def stop_gradient(array: Array) -> Array:
    return jax.lax.stop_gradient(array)


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """JAX's strict modes guard the caller's code. Ours is shared with other frameworks, and promotes on purpose."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@contextlib.contextmanager
def exact_arithmetic(like: Array) -> Iterator[None]:
    with jax.default_matmul_precision("highest"), usual_promotion():
        yield


def is_compiling() -> bool:
    return False  # a trace runs ordinary Python, and may warn


def labelled(name: str, facts: Callable[[], Any] | None = None) -> contextlib.AbstractContextManager[Any]:
    return jax.named_scope(f"heedful_{name}")


def random_seed(like: Array) -> Array:
    raise ValueError(
        "dropout needs a seed in JAX, which has no global generator, got None; pass seed=jax.random.key(0)"
    )


def contiguous(array: Array) -> Array:
    return array


def from_numbers(numbers: list[Any], dtype: Any, device: Any) -> Array:
    return as_jax(np.asarray(numbers)).astype(dtype)


def erf(array: Array) -> Array:
    return jax.lax.erf(array)


def erfc(array: Array) -> Array:
    return jax.lax.erfc(array)


def stack_over(function: Callable[[Any], Array], count: int) -> Array:
    return jax.lax.map(function, jnp.arange(count))


jax.tree_util.register_dataclass(
    BlockMask, ["_blocks", "_floats", "_integers"], ["_text", "_block_shape", "q_length", "k_length"], ["_origin"]
)
