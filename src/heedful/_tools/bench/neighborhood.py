"""The cases of neighborhood attention."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from heedful._frameworks.torch import arrays
from heedful._ops.neighborhood import neighborhood_attention
from heedful._ops.neighborhood.reference import neighbor_pairs
from heedful._ops.neighborhood.spec import Window
from heedful._tools.bench.case import Case, Contender, Workload, imported, normal_tensors, with_gradients
from heedful._tools.diagnose.checks import TOLERANCES
from heedful.compat.natten import _products
from heedful.compat.natten.functional import na2d_av, na2d_qk

_MOST_TOKENS_WITH_PEERS = 8192  # each of them forms something of the square's size


@dataclass(frozen=True)
class NeighborhoodCase:
    shape: tuple[int, ...]  # batch, *spatial, heads, head size
    kernel: int
    dilation: int = 1
    rpb: bool = False
    train: bool = False

    @property
    def description(self) -> str:
        details = [f"kernel {self.kernel}", self.dilation > 1 and f"dilation {self.dilation}", self.rpb and "rpb"]
        details.append("forward + backward" if self.train else "forward")
        return f"({','.join(map(str, self.shape))}) " + ", ".join(detail for detail in details if detail)

    def _flattened_peer(
        self, attend: Callable[..., Tensor], inputs: list[Tensor], rpb: list[Tensor], d_out: Tensor
    ) -> Contender:
        """A peer that gets its own copies of the inputs, as (batch, heads, tokens, dim)."""
        *rows, upstream = (x.detach().flatten(1, -3).transpose(1, 2).contiguous() for x in (*inputs, d_out))
        trained = [x.requires_grad_(self.train) for x in rows] + rpb

        def run() -> Any:
            return with_gradients(attend(*rows), trained, upstream)

        return Contender(
            run, lambda: [x.transpose(1, 2).reshape(self.shape) if i < 4 else x for i, x in enumerate(run())]
        )

    def _masked_sdpa(self, rpb: list[Tensor]) -> Callable[..., Tensor]:
        windows = [Window(length, self.kernel, self.dilation, 1, 0) for length in self.shape[1:-2]]
        tokens = torch.arange(math.prod(self.shape[1:-2]))
        visible, entries = neighbor_pairs(arrays.xp, windows, tokens[:, None], tokens, with_entries=self.rpb)
        additive = torch.zeros(visible.shape).masked_fill(~visible, -math.inf)  # or SDPA would make it in each call

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return sdpa(q, k, v, additive + rpb[0].flatten(1)[None, :, entries] if rpb else additive)

        return attend

    def _flex(self) -> Callable[..., Tensor]:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        lengths, kernel = self.shape[1:-2], self.kernel

        def visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            inside = query >= 0
            for length in reversed(lengths):
                offset = key % length - (query % length - kernel // 2).clamp(0, length - kernel)
                inside, query, key = inside & (offset >= 0) & (offset < kernel), query // length, key // length
            return inside

        blocks = create_block_mask(visible, None, None, math.prod(lengths), math.prod(lengths), device="cpu")
        compiled: Any = torch.compile(flex_attention, dynamic=False)
        return lambda q, k, v: compiled(q, k, v, block_mask=blocks)

    def _natten(self, inputs: list[Tensor]) -> Contender:
        attend = getattr(imported("natten"), f"na{len(self.shape) - 3}d")
        return Contender(lambda: (attend(*inputs, self.kernel, dilation=self.dilation),))

    def prepare(self, quick: bool) -> Workload:
        batch, *lengths, heads, dim = self.shape
        normal = normal_tensors("float32", self.train)
        q, k, v = inputs = [normal(*self.shape) for _ in range(3)]
        rpb, d_out = [normal(heads, *[2 * self.kernel - 1] * len(lengths))] * self.rpb, normal(*self.shape).detach()

        def ours(dilation: int, rpb: list[Tensor], same_function: bool) -> Contender:
            options: dict[str, Any] = {"dilation": dilation, "rpb": rpb[0] if rpb else None}
            return Contender(
                lambda: with_gradients(neighborhood_attention(q, k, v, self.kernel, **options), inputs + rpb, d_out),
                same_function=same_function,
            )

        contenders = {"heedful": lambda: ours(self.dilation, rpb, True)}
        if math.prod(lengths) <= _MOST_TOKENS_WITH_PEERS:
            contenders["sdpa"] = lambda: self._flattened_peer(self._masked_sdpa(rpb), inputs, rpb, d_out)
            if self.dilation > 1 or self.rpb:
                contenders["heedful-plain"] = lambda: ours(1, [], False)
            elif not (quick or self.train):  # neither trains on a CPU
                contenders["flex"] = lambda: self._flattened_peer(self._flex(), inputs, [], d_out)
                contenders["natten"] = lambda: self._natten(inputs)
        pairs = batch * heads * math.prod(lengths) * self.kernel ** len(lengths)
        return Workload(contenders, (6 if self.train else 2) * 2 * dim * pairs, TOLERANCES["float32"])


@dataclass(frozen=True)
class UnfusedCase:
    """NATTEN's two products without the softmax between them, beside the banded form that other devices run."""

    shape: tuple[int, ...]
    kernel: int
    train: bool = False

    @property
    def description(self) -> str:
        passes = "forward + backward" if self.train else "forward"
        return f"({','.join(map(str, self.shape))}) kernel {self.kernel}, na2d_qk and na2d_av, {passes}"

    def prepare(self, quick: bool) -> Workload:
        normal = normal_tensors("float32", self.train)
        inputs, d_out = [normal(*self.shape) for _ in range(3)], normal(*self.shape).detach().movedim(-2, 1)

        def run() -> Any:
            q, k, v = (x.movedim(-2, 1) for x in inputs)
            return with_gradients(na2d_av(na2d_qk(q, k, self.kernel), v, self.kernel), inputs, d_out)

        def by_bands() -> Any:
            with mock.patch.object(_products, "_fits_kernels", return_value=False):
                return run()

        flops = (6 if self.train else 2) * 2 * math.prod(self.shape) * self.kernel**2
        contenders = {"heedful": lambda: Contender(run), "pytorch": lambda: Contender(by_bands)}
        return Workload(contenders, flops, TOLERANCES["float32"])


_LINE, _MAP, _VOLUME = (1, 4096, 8, 64), (4, 56, 56, 4, 32), (1, 8, 24, 24, 4, 32)
CASES: dict[str, Case] = {
    "na1d": NeighborhoodCase(_LINE, 255),
    "na1d-train": NeighborhoodCase(_LINE, 255, train=True),
    "na2d": NeighborhoodCase(_MAP, 7),
    "na2d-train": NeighborhoodCase(_MAP, 7, train=True),
    "na2d-dilated": NeighborhoodCase(_MAP, 7, dilation=4),
    "na2d-dilated-train": NeighborhoodCase(_MAP, 7, dilation=4, train=True),
    "na2d-rpb": NeighborhoodCase(_MAP, 7, rpb=True),
    "na2d-rpb-train": NeighborhoodCase(_MAP, 7, rpb=True, train=True),
    "na2d-wide-train": NeighborhoodCase(_MAP, 31, train=True),
    "na2d-512": NeighborhoodCase((1, 512, 512, 4, 32), 7),
    "na2d-unfused": UnfusedCase(_MAP, 7),
    "na2d-unfused-train": UnfusedCase(_MAP, 7, train=True),
    "na3d": NeighborhoodCase(_VOLUME, 5),
    "na3d-train": NeighborhoodCase(_VOLUME, 5, train=True),
}
