"""The cases for a GPU. They are made with it as the default device."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from heedful._ops.attention import attention, varlen_attention
from heedful._ops.neighborhood import neighborhood_attention
from heedful._tools.bench.case import Case, Contender, Workload, normal_tensors, with_gradients
from heedful._tools.bench.in_jax import JaxCase
from heedful._tools.bench.linear import LinearCase
from heedful._tools.bench.models import ModelCase
from heedful._tools.diagnose.checks import TOLERANCES

_SDPA_KERNELS = {
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_SOFTCAP = 30.0


@dataclass(frozen=True)
class GpuCase:
    """Exact attention with one option, beside each of SDPA's kernels and compiled FlexAttention."""

    shape: tuple[int, int, int, int]
    option: str = "dense"  # or "causal", "window", "packed", "softcap", "bias", "padded", "neighborhood", "map"
    span: int = 0  # the keys in a window, a packed sequence or a neighborhood; or along each side of a square map's
    dtype: str = "bfloat16"
    train: bool = False
    decodes: bool = False  # one query for each head

    @property
    def description(self) -> str:
        option, mode = f"{self.option} {self.span or ''}".strip(), "forward + backward" if self.train else "forward"
        mode = "one new token" if self.decodes else mode
        return f"({','.join(map(str, self.shape))}) {self.dtype}, {option}, {mode}"

    def _keys(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """The first that each query sees, and the one after its last."""
        length, span = self.shape[2], self.span
        if self.option == "causal":
            return query * 0, query + 1
        if self.option == "window":
            return (query + 1 - span).clamp(min=0), query + 1
        if not span:
            return query * 0, query * 0 + (length * 3 // 4 if self.option == "padded" else length)
        first = query // span * span if self.option == "packed" else (query - span // 2).clamp(0, length - span)
        return first, first + span

    def _is_visible(self, query: Tensor, key: Tensor) -> Tensor:
        if self.option == "map":
            side = math.isqrt(self.shape[2])
            line = GpuCase((1, 1, side, 1), "neighborhood", self.span)
            return line._is_visible(query // side, key // side) & line._is_visible(query % side, key % side)
        first, end = self._keys(query)
        return (key >= first) & (key < end)

    def _key_mask(self) -> Tensor | None:
        batch, _, length, _ = self.shape
        return (torch.arange(length) < length * 3 // 4).repeat(batch, 1) if self.option == "padded" else None

    def _pairs_for_each_head(self, queries: int) -> int:
        if self.option == "map":
            return queries * self.span**2
        first, end = self._keys(torch.arange(queries))
        return int((end - first).sum())

    def _ours(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, backend: str | None) -> Callable[[], Tensor]:
        rows = [x.transpose(1, 2) for x in (q, k, v)]
        if self.option == "neighborhood":
            return lambda: neighborhood_attention(rows[0], rows[1], rows[2], self.span, backend=backend).transpose(1, 2)
        if self.option == "map":
            maps = [x.unflatten(1, (math.isqrt(self.shape[2]), -1)) for x in rows]
            return lambda: (
                neighborhood_attention(maps[0], maps[1], maps[2], self.span, backend=backend)
                .flatten(1, 2)
                .transpose(1, 2)
            )
        if self.option == "packed":  # each sample's heads are more heads of one packed batch
            packed, bounds = (
                [x.flatten(0, 1).transpose(0, 1) for x in (q, k, v)],
                torch.arange(0, self.shape[2] + 1, self.span),
            )
            return lambda: (
                varlen_attention(packed[0], packed[1], packed[2], bounds, backend=backend)
                .transpose(0, 1)
                .unflatten(0, q.shape[:2])
            )
        options: dict[str, Any] = {"causal": self.option == "causal", "bias": bias, "backend": backend}
        options["key_mask"] = self._key_mask()
        options["window"] = (self.span - 1, 0) if self.option == "window" else None
        options["softcap"] = _SOFTCAP if self.option == "softcap" else None
        return lambda: attention(q, k, v, **options)

    def _flex(self, q: Tensor, k: Tensor, v: Tensor, bias: Any) -> Callable[[], Tensor]:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        def visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return self._is_visible(query, key)

        changes = {
            "softcap": lambda score, *_: _SOFTCAP * torch.tanh(score / _SOFTCAP),
            "bias": lambda score, sample, head, query, key: score + bias[0, head, query, key],
        }
        lengths, hides = (q.shape[2], k.shape[2]), self.span or self.option in ("causal", "padded")
        torch.compiler.reset()  # or after a few cases it would stop compiling
        blocks = torch.compile(create_block_mask)(visible, None, None, *lengths, q.device) if hides else None
        compiled: Any = torch.compile(flex_attention, dynamic=False)
        return lambda: compiled(q, k, v, changes.get(self.option), blocks)

    def prepare(self, quick: bool) -> Workload:
        (batch, heads, length, dim), normal = self.shape, normal_tensors(self.dtype, self.train)
        queries, real = 1 if self.decodes else length, self._key_mask()
        q, k, v, d_out = (normal(batch, heads, rows, dim) for rows in (queries, length, length, queries))
        bias = normal(1, heads, length, length) if self.option == "bias" else None
        mask = bias if real is None else real[:, None, None]
        trained, is_plain = [x for x in (q, k, v, bias) if x is not None], self.option in ("dense", "causal")

        def contender(attend: Callable[[], Tensor], same_function: bool = True) -> Contender:
            return Contender(lambda: with_gradients(attend(), trained, d_out.detach()), same_function=same_function)

        def with_kernel(kernel: SDPBackend) -> Contender:
            """Where SDPA lacks the option, it attends to everything."""
            attend = sdpa_kernel(kernel)(lambda: sdpa(q, k, v, mask, is_causal=self.option == "causal"))
            return contender(attend, is_plain or mask is not None)

        contenders = {"heedful": lambda: contender(self._ours(q, k, v, bias, None))}
        if is_plain or (real is not None and self.dtype == "float32"):  # where heedful itself picks SDPA
            contenders["heedful-triton"] = lambda: contender(self._ours(q, k, v, bias, "triton"))
        contenders |= {name: functools.partial(with_kernel, kernel) for name, kernel in _SDPA_KERNELS.items()}
        if not quick:
            contenders["flex"] = lambda: contender(self._flex(q, k, v, bias))
        pairs = batch * heads * self._pairs_for_each_head(queries)
        return Workload(contenders, (6 if self.train else 2) * 2 * dim * pairs, TOLERANCES[self.dtype])


_LONG = 4, 16, 16384, 128
CASES: dict[str, Case] = {
    "dense": GpuCase(_LONG),
    "causal": GpuCase(_LONG, "causal"),
    "causal-train": GpuCase(_LONG, "causal", train=True),
    "window": GpuCase(_LONG, "window", 1024),
    "packed": GpuCase(_LONG, "packed", 2048),
    "softcap": GpuCase(_LONG, "softcap"),
    "bias-train": GpuCase((4, 16, 4096, 128), "bias", train=True),
    "neighborhood": GpuCase((4, 16, 32768, 128), "neighborhood", 2048),
    "neighborhood-2d": GpuCase((32, 8, 64 * 64, 32), "map", 7),
    "decode": GpuCase((8, 32, 8192, 128), "padded", decodes=True),
    "decode-short": GpuCase((1, 32, 512, 128), "padded", decodes=True),
    "float32-window": GpuCase((4, 16, 4096, 64), "window", 1024, "float32"),
    "float32-padded": GpuCase((32, 12, 512, 64), "padded", dtype="float32"),
    "head-256": GpuCase((4, 8, 8192, 256), "softcap"),
    "head-256-train": GpuCase((4, 8, 8192, 256), "window", 4096, train=True),
    "linear-few-heads": LinearCase((1, 8, 16384, 64), dtype="bfloat16", causal=True),
    "linear-4k": LinearCase((4, 16, 4096, 64), dtype="bfloat16", causal=True),
    "linear-16k": LinearCase((4, 16, 16384, 64), dtype="bfloat16", causal=True),
    "bert-padded": ModelCase("bert-base", 128, 128, padded=True, dtype="float16"),
    "jax": JaxCase(attention, (8, 64, 2000, 64), "float16", 2000, dtype="float16"),
}
