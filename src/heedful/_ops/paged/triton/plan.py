"""The host's side of paged attention. It never reads the table or the lengths."""

from typing import Any

import triton.language as tl
from torch import Tensor

from heedful._core.operation import Wanted
from heedful._gpu.operands import operand
from heedful._ops.attention.triton import plan as exact
from heedful._ops.attention.triton.job import Pages
from heedful._ops.paged.spec import SIGNATURE, PagedCall
from heedful._ops.paged.triton.samples import checked_sample as checked_sample


def _first_page(pages: Tensor, batch: tuple[int, ...]) -> Tensor:
    """As every sample's keys or values. Of an empty cache, nothing is read."""
    page = pages.narrow(-4, 0, 1) if pages.shape[-4] else pages.new_empty(pages.shape[-3:])
    return page.expand(*batch, -1, -1, -1).swapaxes(-2, -3)


def forward(call: PagedCall, wanted: Wanted) -> dict[str, Any]:
    batch, (total, page_size), caches = call.q.shape[:-3], call.k_pages.shape[-4:-2], (call.k_pages, call.v_pages)
    table, lengths = (
        operand(rows if call.q_bounds is None else rows.swapaxes(-2, -4), batch)
        for rows in (call.page_table, call.key_lengths)
    )
    pages = Pages(table, lengths, tl.constexpr(page_size), total, *(cache.stride(-4) for cache in caches))
    dense = call.as_attention(*(_first_page(cache, batch) for cache in caches))
    job = exact.job_for(dense)._replace(k_length=call.capacity, pages=pages)
    results = exact.run_forward(dense, job, wanted, call.capacity)
    return {name: results[name] for name in SIGNATURE.outputs}
