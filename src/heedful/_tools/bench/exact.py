"""The cases of exact attention."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from heedful._cpu.products.choice import product_for
from heedful._ops.attention import attention
from heedful._tools.bench import peers
from heedful._tools.bench.case import Case, Contender, Workload, normal_tensors, with_gradients
from heedful._tools.diagnose.checks import INT8_TOLERANCE, TOLERANCES


@dataclass(frozen=True)
class ExactCase:
    shape: tuple[int, int, int, int]  # batch, heads, queries, head size
    keys: int | None = None
    kv_heads: int | None = None
    dtype: str = "float32"
    train: bool = False
    causal: bool = False
    window: int | None = None  # keys up to the query's own, that one included
    padded: bool = False  # each sample has from 8 to all of its keys
    dropout: float = 0.0
    bias: bool = False
    only_sdpa: bool = False
    precision: str | None = None

    @property
    def description(self) -> str:
        details = [
            self.keys and f"{self.keys} keys",
            self.kv_heads and f"{self.kv_heads} key heads",
            self.dtype != "float32" and self.dtype,
            self.causal and "causal",
            self.window and f"window {self.window}",
            self.padded and "padded keys",
            self.dropout and f"dropout {self.dropout}",
            self.bias and "trained bias",
            self.precision and f"products in {self.precision}",
            "forward + backward" if self.train else "forward",
        ]
        return f"({','.join(map(str, self.shape))}) " + ", ".join(str(detail) for detail in details if detail)

    def _key_ranges(self, keys: int) -> tuple[Tensor, Tensor]:
        """Each query's first visible key, and the one after its last."""
        position = torch.arange(keys - self.shape[2], keys)
        end = (position + 1).clamp(min=0) if self.causal else torch.full_like(position, keys)
        return (end - self.window).clamp(min=0) if self.window else torch.zeros_like(end), end

    def _contender(self, attend: Callable[[float], Tensor], trained: Sequence[Tensor], d_out: Tensor) -> Contender:
        def run(dropout: float) -> Sequence[Tensor]:
            return with_gradients(attend(dropout), trained, d_out)

        return Contender(functools.partial(run, self.dropout), functools.partial(run, 0.0))

    def prepare(self, quick: bool) -> Workload:
        batch, heads, queries, dim = self.shape
        keys, kv_heads, generator = self.keys or queries, self.kv_heads or heads, torch.Generator().manual_seed(0)

        normal = normal_tensors(self.dtype, self.train)
        q, k, v = normal(*self.shape), normal(batch, kv_heads, keys, dim), normal(batch, kv_heads, keys, dim)
        bias, d_out = normal(1, heads, queries, keys) if self.bias else None, normal(*self.shape).detach()
        first, end = self._key_ranges(keys)
        lengths = torch.randint(8, keys + 1, (batch, 1), generator=generator) if self.padded else None
        key_mask = None if lengths is None else torch.arange(keys) < lengths
        ours: dict[str, Any] = {"causal": self.causal, "key_mask": key_mask, "bias": bias}
        ours["window"] = (self.window - 1, 0) if self.window else None

        # SDPA gets the cheapest form that it has for each.
        theirs: dict[str, Any] = {"enable_gqa": kv_heads != heads, "attn_mask": bias}
        if key_mask is not None:
            theirs["attn_mask"] = key_mask[:, None, None]
        elif self.window or (self.causal and 1 < queries != keys):
            theirs["attn_mask"] = (torch.arange(keys) >= first[:, None]) & (torch.arange(keys) < end[:, None])
        else:
            theirs["is_causal"] = self.causal and queries > 1

        precision: dict[str, Any] = {"precision": self.precision} if self.precision else {}
        trained = [x for x in (q, k, v, bias) if x is not None]
        contenders: dict[str, Callable[[], Contender]] = {
            "heedful": lambda: self._contender(
                lambda p: attention(q, k, v, dropout=p, **ours, **precision), trained, d_out
            ),
            "sdpa": lambda: self._contender(lambda p: sdpa(q, k, v, dropout_p=p, **theirs), trained, d_out),
        }
        if (self.dtype == "bfloat16" or self.precision) and not (self.only_sdpa or self.bias) and q.is_cpu:
            wide = [x.detach().float().requires_grad_(self.train) for x in (q, k, v)]
            contenders["heedful-float32"] = lambda: self._contender(
                lambda p: attention(*wide, dropout=p, **ours), wide, d_out.float()
            )
        inference = not (self.train or self.dropout or self.bias or self.padded or self.only_sdpa)
        if inference and queries == 1 and kv_heads != heads and not self.window:
            contenders["sdpa-folded"] = lambda: peers.sdpa_with_heads_as_queries(q, k, v)
        if inference and self.window and not quick:
            contenders["flex"] = lambda: peers.flex_window(q, k, v, self.window or 0)
        if inference and q.shape == k.shape and self.dtype == "float32" and not self.window:
            contenders["onnxruntime"] = lambda: peers.onnx_runtime(q, k, v, self.causal)
            contenders["openvino"] = lambda: peers.openvino(q, k, v, self.causal)

        pairs = batch * int((end - first).sum()) if lengths is None else queries * int(lengths.sum())
        products = 6 if self.train else 2  # recomputing the scores in the backward pass is not useful work
        streamed = (k, v) if queries == 1 and not self.train else ()
        tolerance = INT8_TOLERANCE if self.precision else TOLERANCES[self.dtype]
        return Workload(
            contenders,
            products * 2 * dim * heads * pairs,
            tolerance,
            streamed,
            self.precision or product_for(self.dtype),
        )


@dataclass(frozen=True)
class GrowingCacheCase:
    """Generation, whose every call has a length that no earlier one had."""

    heads: int
    kv_heads: int
    dim: int
    lengths: range

    @property
    def description(self) -> str:
        keys = f"{self.lengths[0]} to {self.lengths[-1]} keys"
        return f"(1,{self.heads},1,{self.dim}) {self.kv_heads} key heads, one call for each of {keys}"

    def prepare(self, quick: bool) -> Workload:
        normal = normal_tensors("float32", trained=False)
        q, cache = normal(1, self.heads, 1, self.dim), normal(2, 1, self.kv_heads, self.lengths[-1], self.dim)
        # Each length is a tensor of its own, with other strides, as after Transformers' concatenation.
        steps = [cache[..., :length, :].contiguous().unbind() for length in self.lengths]

        def generating(attend: Callable[..., Tensor]) -> Callable[[], Contender]:
            return lambda: Contender(lambda: [attend(q, k, v) for k, v in steps])

        contenders = {"heedful": generating(attention), "sdpa": generating(functools.partial(sdpa, enable_gqa=True))}
        return Workload(contenders, 4 * self.dim * self.heads * sum(self.lengths), TOLERANCES["float32"])


_VISION, _ENCODER, _LONG, _LONGER = (8, 16, 257, 64), (32, 12, 128, 64), (1, 8, 4096, 64), (1, 8, 16384, 64)
CASES: dict[str, Case] = {
    "vision": ExactCase(_VISION),
    "encoder": ExactCase(_ENCODER),
    "long": ExactCase(_LONG),
    "causal": ExactCase(_LONG, causal=True),
    "long-int8": ExactCase(_LONG, precision="int8"),
    "causal-int8": ExactCase(_LONG, causal=True, precision="int8"),
    "vision-train": ExactCase(_VISION, train=True),
    "encoder-train": ExactCase(_ENCODER, train=True),
    "long-train": ExactCase(_LONG, train=True),
    "causal-train": ExactCase(_LONG, train=True, causal=True),
    "wide-heads-train": ExactCase((1, 4, 2048, 256), train=True, causal=True),
    "padded": ExactCase(_ENCODER, padded=True),
    "dropout-train": ExactCase(_LONG, train=True, dropout=0.1),
    "bias-train": ExactCase(_LONG, train=True, bias=True),
    "bfloat16-train": ExactCase((1, 8, 1024, 64), train=True, dtype="bfloat16"),
    **{
        f"{name}-bfloat16{'-train' * train}": ExactCase(shape, train=train, dtype="bfloat16")
        for name, shape in (("encoder", _ENCODER), ("long", _LONG))
        for train in (False, True)
    },
    "window": ExactCase(_LONG, causal=True, window=256),
    "decode": ExactCase((1, 32, 1, 128), keys=8192, kv_heads=8),
    "growing-cache": GrowingCacheCase(heads=9, kv_heads=3, dim=64, lengths=range(100, 401)),
    "16k-train": ExactCase(_LONGER, train=True),
    "tiny": ExactCase((1, 2, 8, 16)),
    "tiny-train": ExactCase((1, 2, 8, 16), train=True),
}


def random_case(seed: int) -> ExactCase:
    """Any shape of up to a few GFLOP, with at most one option beside the dtype and the heads."""
    draw = random.Random(seed)

    def between(least: int, most: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))))

    while True:
        batch, kv_heads, group = between(1, 64), between(1, 16), draw.choice((1, 1, 1, 2, 4))
        dim, keys = draw.choice((8, 16, 24, 32, 40, 64, 64, 80, 96, 128, 256)), between(8, 8192)
        queries = draw.choice((keys, keys, keys, 1, between(1, keys)))
        if batch * kv_heads * group * keys * dim * max(queries, 32) < 1e9:
            break
    choices: list[dict[str, Any]] = [{}, {}, {"causal": True}, {"padded": True}, {"dropout": 0.1}, {"bias": True}]
    options = draw.choice([*choices, {"causal": True, "window": between(2, keys)}])
    options |= {"dtype": draw.choice(("float32", "float32", "bfloat16", "float16")), "train": draw.random() < 0.4}
    return ExactCase((batch, kv_heads * group, queries, dim), keys, kv_heads, only_sdpa=True, **options)
