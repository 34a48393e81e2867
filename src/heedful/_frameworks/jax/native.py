"""The "native" backend: cuDNN, for the calls in which its rules and ours agree."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp

from heedful._frameworks.jax import arrays
from heedful._frameworks.jax.derivatives import run_kernels
from heedful._kernels.operations import EXACT
from heedful._spec.arrays import Array
from heedful._spec.call import ARRAYS, AttentionCall

_LARGEST_HEAD = 128


@functools.cache
def has_cudnn_attention() -> bool:
    """JAX checks the library's version and the GPU's generation while it traces."""
    if jax.default_backend() != "gpu":
        return False
    rows = jax.ShapeDtypeStruct((1, 64, 1, 64), jnp.float16)
    try:
        jax.jit(functools.partial(jax.nn.dot_product_attention, implementation="cudnn")).lower(rows, rows, rows)
    except (RuntimeError, NotImplementedError, ValueError):
        return False
    return float(getattr(jax.devices()[0], "compute_capability", 0)) >= 8


def _unserved(call: AttentionCall, with_lse: bool) -> list[str]:
    (queries, dim), keys = call.q.shape[-2:], call.k.shape[-2]
    on_diagonal = queries == keys and not call.q_offset
    lacking = {
        arrays.dtype_name(call.q): call.q.dtype.itemsize != 2,
        f"head sizes {dim} and {call.v.shape[-1]}": dim % 8 or dim > _LARGEST_HEAD or dim != call.v.shape[-1],
        "return_lse": with_lse,
        "softcap": call.softcap is not None,
        "dropout": call.dropout,
        "a scale below zero": call.scalar_scale <= 0,
        "this window or alignment": (call.left, call.right) != (None, None) and not (call.right == 0 and on_diagonal),
        "empty inputs": call.q.size == 0 or call.k.size == 0,
        "masks, biases or other arrays": any(array is not None for array in call[3:ARRAYS]),
    }
    return [name for name, asked in lacking.items() if asked]


def native_is_faster(call: AttentionCall) -> bool:
    return False  # it comes before "xla" in any case, and does not serve the CPU


def native_refusal(call: AttentionCall, with_lse: bool) -> str | None:
    if arrays.device_type(call.q) != "gpu" or not has_cudnn_attention():
        return "JAX fuses attention only with cuDNN, on NVIDIA GPUs from Ampere on"
    names = _unserved(call, with_lse)
    return f"cuDNN cannot serve {' or '.join(names)}" if names else None


def attend_with(implementation: Literal["cudnn", "xla"], call: AttentionCall) -> Array:
    q, k, v = (x.swapaxes(-2, -3).reshape((-1, x.shape[-2], x.shape[-3], x.shape[-1])) for x in call[:3])
    out = jax.nn.dot_product_attention(
        q,
        k,
        v,
        scale=call.scalar_scale,
        is_causal=call.right == 0,
        local_window_size=None if call.left is None or call.left >= k.shape[1] else (call.left, 0),
        implementation=implementation,
    )
    return out.reshape((*call.q.shape[:-3], *out.shape[1:])).swapaxes(-2, -3)


def attend_natively(call: AttentionCall, warn: bool) -> Array:
    # A traced call may yet be compiled for another device than the default one.
    return jax.lax.platform_dependent(
        cuda=lambda: attend_with("cudnn", call), default=lambda: run_kernels("xla", EXACT, call, False)[0]
    )
