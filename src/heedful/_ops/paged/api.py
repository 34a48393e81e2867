"""Exact attention over a paged cache."""

from collections.abc import Mapping
from typing import Any

from heedful._core.arrays import Array, Arrays, indices
from heedful._core.qkv import lse_if
from heedful._cpu.runtime.plans import length_class
from heedful._frameworks import Framework, framework_of
from heedful._frameworks.entry import bound
from heedful._ops.attention import Window
from heedful._ops.dispatch import always_runs_on_cpu, compute
from heedful._ops.paged.cpu.plan import shares_pages
from heedful._ops.paged.operation import PAGED
from heedful._ops.paged.options import check_values, paged_call
from heedful._ops.paged.spec import INDEX_DTYPES, PagedCall


def _call_to_bind(framework: Framework, q: Array, *, return_lse: Any, backend: Any, **options: Any) -> PagedCall | None:
    call = paged_call(framework, q, **options)
    return call if always_runs_on_cpu(framework, PAGED, call, backend) else None


def _values_key(arrays: Arrays, given: Mapping[str, Array]) -> int | None:
    """The class of the longest length, once the table and the lengths have passed their check."""
    pages, table, lengths = given.get("k_pages"), given.get("page_table"), given.get("key_lengths")
    if pages is None or table is None or lengths is None or "cu_seqlens_q" in given:
        return None
    if arrays.dtype_name(table) not in INDEX_DTYPES or arrays.dtype_name(lengths) not in INDEX_DTYPES:
        return None
    shape, table, lengths = pages.shape, arrays.to_numpy(table), arrays.to_numpy(lengths)
    if len(shape) != 4 or shape[1] == 0 or table.ndim != 2 or lengths.shape != table.shape[:1]:
        return None
    longest = check_values(table, lengths, shape[0], shape[1])
    return None if shares_pages(table, lengths, shape[1]) else length_class(longest)


@bound(
    PAGED,
    _call_to_bind,
    takes="k_pages v_pages page_table key_lengths cu_seqlens_q "
    "causal window scale softcap alibi sinks return_lse backend",
    values_key=_values_key,
)
def _attend(q: Array, *, return_lse: Any, backend: Any, **options: Any) -> Any:
    framework = framework_of(q)
    call = paged_call(framework, q, **options)
    is_step = (
        call.q_bounds is None
        and q.shape[1] == 1
        and all(map(framework.has_values, (call.page_table, call.key_lengths)))
    )
    if is_step and shares_pages(
        framework.to_numpy(call.page_table)[:, 0, 0],
        framework.to_numpy(call.key_lengths).ravel(),
        call.k_pages.shape[1],
    ):
        # Packed, the queries of several samples can make one tile.
        options["cu_seqlens_q"] = indices(framework, len(q) + 1, q)
        found = _attend(q[:, 0], return_lse=return_lse, backend=backend, **options)
        return (found[0][:, None], found[1].T[..., None]) if return_lse else found[:, None]
    out, lse = compute(framework, PAGED, call, lse_if(return_lse), backend)
    if call.q_bounds is None:
        return (out, lse[..., 0]) if return_lse else out
    return (out[0], lse[0, ..., 0]) if return_lse else out[0]


def paged_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    page_table: Array,
    key_lengths: Array,
    *,
    cu_seqlens_q: Array | None = None,
    causal: bool = True,
    window: Window | None = None,
    scale: float | Array | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`attention` over keys and values that lie in the pages of a cache, and are read in place. It has no gradients.

    Key j of sample b is `k_pages[page_table[b, j // page_size], j % page_size]`, for j below `key_lengths[b]`. Nothing
    past that length is read, in the pages or in the table. A sample's queries are its last positions, so write their
    own keys and values into the cache first. The options that are not listed here are `attention`'s.

    Args:
        q: (B, Lq, H, D), or (total, H, D) with `cu_seqlens_q`.
        k_pages: (pages, page_size, Hkv, D), with any page size and any strides.
        v_pages: (pages, page_size, Hkv, Dv).
        page_table: integers, (B, most pages). Samples may share pages; in decoding, neighbours then read those once.
        key_lengths: integers, (B,). A sample with no keys gives zeros.
        cu_seqlens_q: integers, (B + 1,). Sample b has the rows cu_seqlens_q[b] to cu_seqlens_q[b + 1] of q.
        alibi: slopes, (H,) or (B, H).

    Returns:
        The output, shaped like q but for Dv; with `return_lse`, also `lse`, (B, H, Lq) or (H, total).
    """
    return _attend(
        q,
        k_pages=k_pages,
        v_pages=v_pages,
        page_table=page_table,
        key_lengths=key_lengths,
        cu_seqlens_q=cu_seqlens_q,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        alibi=alibi,
        sinks=sinks,
        return_lse=return_lse,
        backend=backend,
    )
