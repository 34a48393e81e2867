"""Attention over chosen keys."""

from typing import Any

from heedful._core.arrays import Array, Arrays
from heedful._core.checks import INTEGERS, broadcasts_to, check_array, check_dtype, check_layout, with_rank
from heedful._core.inputs import check_inputs
from heedful._core.qkv import lse_if
from heedful._core.values import checked, value_rule
from heedful._frameworks import framework_of
from heedful._ops.attention.options import as_indices, with_score_options
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.dispatch import compute
from heedful._ops.sparse.operation import SPARSE
from heedful._ops.sparse.spec import INDEX_DTYPES, SparseCall


@value_rule
def keys_or_unused(arrays: Arrays, name: str, indices: Array, keys: int) -> None:
    values = arrays.to_numpy(indices)
    for value in values.min(initial=-1), values.max(initial=-1):
        if not -1 <= value < keys:
            raise ValueError(f"{name} must be below the number of keys, {keys}, or -1 in an unused place, got {value}")


def _check_indices(arrays: Arrays, indices: Any, q: Array, k: Array) -> Array:
    indices = check_array(arrays, "indices", indices, q)
    check_dtype(arrays, "indices", indices, INTEGERS, "an array of integers", "for a bool mask, call attention")
    shape, target = tuple(indices.shape), (*k.shape[:-2], q.shape[-2])
    has_its_axes = len(shape) == q.ndim or (len(shape) >= 2 and all(size == 1 for size in shape[:-2]))
    if not (has_its_axes and shape[-2] == target[-1] and broadcasts_to(shape[:-1], target)):
        raise ValueError(
            f"indices must have shape (*batch, Hkv or 1, Lq, n), with (*batch, Hkv, Lq) = {target}, got {shape}; "
            "it is heads-first whatever the layout, and indices[:, None] has one for all heads"
        )
    indices = indices if arrays.dtype_name(indices) in INDEX_DTYPES else as_indices(arrays, indices)
    return with_rank(checked(arrays, indices, keys_or_unused, "indices", indices, sizes=(k.shape[-2],)), q.ndim)


def sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    indices: Array,
    *,
    scale: float | Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    layout: str = "bhld",
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`attention` in which each query sees only the keys that it lists. Its time does not depend on Lk.

    The chosen rows are read in place, once for all the heads that share them, and no other row is read. A query that
    lists none gives zeros. The other arguments are `attention`'s.

    Args:
        indices: integers, (*batch, Hkv or 1, Lq, n), heads-first whatever the layout. -1 marks an unused place, and a
            key that is listed twice counts twice.
    """
    framework, heads_last = framework_of(q), check_layout(layout)
    q, k, v = check_inputs(framework, q, k, v, heads_last)
    scores = with_score_options(framework, AttentionCall(q, k, v), scale, softcap, None, sinks, 0.0, None)
    options = scores.scales, scores.sinks, scores.scale, scores.softcap, heads_last
    call = SparseCall(q, k, v, _check_indices(framework, indices, q, k), *options)
    out, lse, _ = compute(framework, SPARSE, call, lse_if(return_lse), backend)
    return (out, lse[..., 0]) if return_lse else out
