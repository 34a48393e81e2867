"""The "native" backend: cuDNN, for the calls in which its rules and ours agree."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp

from heedful._core.arrays import Array
from heedful._core.operation import Native, Wanted
from heedful._core.signature import Takes
from heedful._frameworks.jax import arrays
from heedful._frameworks.jax.derivatives import run_kernels
from heedful._ops.attention.paths import OWN_PATHS
from heedful._ops.attention.spec import SIGNATURE, AttentionCall

_LARGEST_HEAD = 128
_TAKES = Takes(SIGNATURE, "q_offset left right scale heads_last")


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


def _unserved(call: AttentionCall, wanted: Wanted) -> list[str]:
    (queries, dim), keys = call.q.shape[-2:], call.k.shape[-2]
    on_diagonal = queries == keys and not call.q_offset
    lacking = {
        arrays.dtype_name(call.q): call.q.dtype.itemsize != 2,
        f"head sizes {dim} and {call.v.shape[-1]}": dim % 8 or dim > _LARGEST_HEAD or dim != call.v.shape[-1],
        "return_lse": wanted,
        "a scale below zero": call.scalar_scale <= 0,
        "this window or alignment": (call.left, call.right) != (None, None) and not (call.right == 0 and on_diagonal),
        "empty inputs": call.q.size == 0 or call.k.size == 0,
    }
    return _TAKES.untaken(call) + [name for name, asked in lacking.items() if asked]


def native_refusal(call: AttentionCall, wanted: Wanted) -> str | None:
    if arrays.device_type(call.q) != "gpu" or not has_cudnn_attention():
        return "JAX fuses attention only with cuDNN, on NVIDIA GPUs from Ampere on"
    names = _unserved(call, wanted)
    return f"cuDNN cannot serve {' or '.join(names)}" if names else None


def attend_with(implementation: Literal["cudnn", "xla"], call: AttentionCall) -> Array:
    q, k, v = (
        x.swapaxes(-2, -3).reshape((-1, x.shape[-2], x.shape[-3], x.shape[-1])) for x in (call.q, call.k, call.v)
    )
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
        cuda=lambda: attend_with("cudnn", call), default=lambda: run_kernels("xla", OWN_PATHS, call, ()).out
    )


# It comes before "xla", and does not serve the CPU.
CUDNN_KERNEL = Native(native_refusal, lambda call, wanted, warn: (attend_natively(call, warn),))
