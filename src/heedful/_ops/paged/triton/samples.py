"""The call on which a new variant of paged attention is checked."""

import math

from heedful._core.strides import ceil_div
from heedful._gpu import samples
from heedful._ops.attention.triton.samples import few_queries, with_mild_options
from heedful._ops.paged.spec import SIGNATURE, PagedCall


def checked_sample(call: PagedCall, infers: bool) -> PagedCall:
    page_size, kv_heads = call.k_pages.shape[-3:-1]
    few = few_queries(call, kv_heads)
    queries, keys = few or 150, 608 if few else 304
    entries = ceil_div(keys, page_size)
    lengths = samples.head_counts(call.q.shape[-3], kv_heads) | {"queries": queries, "entries": entries}
    lengths |= {"pages": entries + 1, "sequences": samples.SEQUENCES, "boundaries": samples.SEQUENCES + 1}
    lengths["samples"] = min(call.q.shape[-4], 2) if call.q_bounds is None else samples.SEQUENCES
    sample = samples.resized(SIGNATURE, call, lengths)
    table = sample.page_table
    sample = sample._replace(
        page_table=table.new_tensor(range(math.prod(table.shape), 0, -1)).view(table.shape) % lengths["pages"],
        key_lengths=keys - sample.key_lengths,
        q_bounds=None if call.q_bounds is None else samples.boundaries(sample.q_bounds, queries),
    )
    return with_mild_options(sample, left=keys - 60, right=call.right and 20)
