"""The declaration of paged attention. It has no differentiable operand."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from heedful._core.arrays import Array
from heedful._core.operands import KERNEL_FLOATS, LIKE_FIRST, ArrayType, Input, Output, Within, outside
from heedful._core.qkv import LONGEST_SEQUENCE, size_problems
from heedful._core.signature import Signature
from heedful._ops.attention.spec import FARTHEST, SOFTCAP_RANGE, AttentionCall, Distance, Scale

INDEX_DTYPES = "int32", "int64"
_CACHE = "k_pages", "v_pages", "page_table", "key_lengths"
_PerHead = Annotated[Array, Input(("heads", 1, 1), broadcasts=("batch", "heads"))]


class PagedCall(NamedTuple):
    """A checked call. The queries' last batch axis runs over the samples, or has length one if they are packed.

    The pages keep the user's order of axes, since JAX would copy the whole cache to exchange two.
    """

    q: Annotated[Array, Input(("heads", "queries", "dim"), KERNEL_FLOATS, (), main=True, needs=_CACHE)]
    k_pages: Annotated[Array, Input(("page_size", "kv_heads", "dim"), LIKE_FIRST, own_axis="pages")]
    v_pages: Annotated[Array, Input(("page_size", "kv_heads", "value_dim"), LIKE_FIRST, own_axis="pages")]
    page_table: Annotated[Array, Input((1, 1, "entries"), INDEX_DTYPES, own_axis="samples")]
    key_lengths: Annotated[Array, Input((1, 1, 1), INDEX_DTYPES, own_axis="samples")]
    q_bounds: Annotated[Array, Input((1, 1, "boundaries"), ("int64",), label="packed sequences")] = None
    scales: _PerHead = None  # replaces `scale`
    sinks: _PerHead = None
    alibi: Annotated[Array, Input(("heads", "sequences", 1), broadcasts=("batch", "heads", "sequences"))] = None
    left: Distance = None
    right: Distance = None
    scale: Scale = None
    softcap: Annotated[float | None, Within(*SOFTCAP_RANGE)] = None
    heads_last: bool = True

    @property
    def sequences(self) -> int:
        return 1 if self.q_bounds is None else self.q_bounds.shape[-1] - 1

    @property
    def capacity(self) -> int:
        """The most keys that a sample can have."""
        pages, page_size = self.k_pages.shape[-4:-2]
        return min(self.page_table.shape[-1] * page_size, LONGEST_SEQUENCE) if pages else 0

    def as_attention(self, k: Array, v: Array, **others: Any) -> AttentionCall:
        """Exact attention with this call's queries and options."""
        return AttentionCall(k=k, v=v, **{name: getattr(self, name) for name in SHARED_FIELDS}, **others)

    def with_contiguous_types(self) -> AttentionCall:
        """For planning: as if each sample's keys filled its row of the table, and lay side by side."""
        k, v = (
            ArrayType(self.q.dtype, (*self.q.shape[:-3], pages.shape[-2], self.capacity, pages.shape[-1]))
            for pages in (self.k_pages, self.v_pages)
        )
        return self.as_attention(k, v)


SHARED_FIELDS = tuple(name for name in PagedCall._fields if name not in _CACHE)


class PagedOutputs(NamedTuple):
    out: Annotated[Array, Output(("heads", "queries", "value_dim"), LIKE_FIRST, main=True)]
    lse: Annotated[Array, Output(("heads", "queries", 1), on_request=True)] = None


def _implied_lengths(call: PagedCall) -> dict[str, int]:
    return {"sequences": call.sequences, "samples": call.q.shape[-4] if call.q_bounds is None else call.sequences}


def _problems(call: PagedCall) -> Iterator[str]:
    yield from size_problems(call.with_contiguous_types())
    yield from outside("the page size", call.k_pages.shape[-3], 1, LONGEST_SEQUENCE)
    if call.q_bounds is not None:
        yield from outside("the number of sequences", call.sequences, 0, FARTHEST)
        yield from outside("the last batch axis of packed queries", call.q.shape[-4], 1, 1)


SIGNATURE = Signature(PagedCall, PagedOutputs, _implied_lengths, _problems)
