"""The cases of paged attention."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from heedful._core.strides import ceil_div
from heedful._ops.attention import attention
from heedful._ops.paged import paged_attention
from heedful._tools.bench.case import Case, Contender, Workload, normal_tensors
from heedful._tools.diagnose.checks import TOLERANCES


@dataclass(frozen=True)
class PagedDecodeCase:
    """One new token for each sample, against a cache whose pages are shuffled."""

    shape: tuple[int, int, int, int]  # batch, heads, one query, head size
    keys: int
    kv_heads: int
    page_size: int = 16
    dtype: str = "float32"

    @property
    def description(self) -> str:
        details = f"{self.keys} keys in pages of {self.page_size}, {self.kv_heads} key heads"
        return f"({','.join(map(str, self.shape))}) {details}, forward"

    def prepare(self, quick: bool) -> Workload:
        (batch, heads, _, dim), normal = self.shape, normal_tensors(self.dtype, trained=False)
        q, total = normal(batch, 1, heads, dim), batch * ceil_div(self.keys, self.page_size)
        k, v = (normal(total, self.page_size, self.kv_heads, dim) for _ in range(2))
        order = torch.randperm(total, generator=torch.Generator(q.device).manual_seed(0), dtype=torch.int32)
        table, lengths = order.view(batch, -1), torch.full((batch,), self.keys, dtype=torch.int32)

        def gathered(pages: Tensor) -> Tensor:
            return pages.index_select(0, order).view(batch, -1, self.kv_heads, dim)[:, : self.keys].transpose(1, 2)

        def by_sdpa() -> list[Tensor]:
            """A group's heads stand in for queries, which is SDPA's fastest form."""
            return [sdpa(q.view(batch, self.kv_heads, -1, dim), gathered(k), gathered(v)).reshape(q.shape)]

        def contiguous() -> Contender:
            inputs = q.transpose(1, 2), gathered(k).contiguous(), gathered(v).contiguous()
            return Contender(lambda: [attention(*inputs)], lambda: [attention(*inputs).transpose(1, 2)])

        contenders: dict[str, Callable[[], Contender]] = {
            "heedful": lambda: Contender(lambda: [paged_attention(q, k, v, table, lengths)]),
            "gather+sdpa": lambda: Contender(by_sdpa),
            "heedful-contiguous": contiguous,
        }
        return Workload(contenders, 4 * dim * heads * batch * self.keys, TOLERANCES[self.dtype], (k, v))


CASES: dict[str, Case] = {
    "paged-decode": PagedDecodeCase((4, 32, 1, 128), keys=2048, kv_heads=8),
}
