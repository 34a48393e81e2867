"""The operands that the attentions share, and the limits of their sizes."""

from collections.abc import Iterator
from typing import Annotated, Any

from heedful._core.arrays import Array
from heedful._core.checks import check_flag
from heedful._core.operands import KERNEL_FLOATS, LIKE_FIRST, Input, Output, outside
from heedful._core.operation import Wanted

LARGEST_HEAD = 1024
LONGEST_SEQUENCE = 2**30 - 1

Queries = Annotated[Array, Input(("heads", "queries", "dim"), KERNEL_FLOATS, (), main=True, differentiable=True)]
Keys = Annotated[Array, Input(("kv_heads", "keys", "dim"), LIKE_FIRST, (), main=True, differentiable=True)]
Values = Annotated[Array, Input(("kv_heads", "keys", "value_dim"), LIKE_FIRST, (), main=True, differentiable=True)]
KeyMask = Annotated[Array, Input((1, 1, "keys"), ("bool",))]

Out = Annotated[
    Array, Output(("heads", "queries", "value_dim"), LIKE_FIRST, main=True, differentiable=True, saved=True)
]
Lse = Annotated[Array, Output(("heads", "queries", 1), differentiable=True, on_request=True)]
Stats = Annotated[Array, Output(("heads", "queries", 2), saved=True, on_request=True)]  # each backend has its own


def size_problems(call: Any, largest_dim: int = LARGEST_HEAD) -> Iterator[str]:
    (heads, queries, dim), (kv_heads, keys, value_dim) = call.q.shape[-3:], call.v.shape[-3:]
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        yield f"the number of heads in k and v must be positive and divide that in q, got {kv_heads} and {heads}"
    yield from outside("q's head size", dim, 1, largest_dim)
    yield from outside("v's head size", value_dim, 1, LARGEST_HEAD)
    yield from outside("q's length", queries, 0, LONGEST_SEQUENCE)
    yield from outside("k's length", keys, 0, LONGEST_SEQUENCE)


def triton_size_refusal(call: Any) -> str | None:
    if call.q.shape[-3] // call.k.shape[-3] * call.q.shape[-2] > LONGEST_SEQUENCE:
        return f"the Triton kernels take at most {LONGEST_SEQUENCE:,} queries for each key head, over all its heads"
    return None


def lse_if(return_lse: Any) -> Wanted:
    return ("lse",) if check_flag("return_lse", return_lse) else ()
