"""The cases in JAX, jitted: beside its own attention, and beside the same call on tensors."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heedful._ops.attention import attention, varlen_attention
from heedful._ops.cosine import cosine_attention
from heedful._ops.linear import linear_attention, random_projection
from heedful._ops.neighborhood import neighborhood_attention
from heedful._tools.bench.case import Contender, Workload, imported, normal_tensors, with_gradients
from heedful._tools.diagnose.checks import TOLERANCES


def _jitted(attend: Callable[..., Any], rows: Sequence[Tensor], train: bool, heads_last: bool = False) -> Contender:
    """`rows` are q, k, v and the output's gradient. With `heads_last`, it gets copies in that layout."""
    jax = imported("jax")

    def laid_out(x: Tensor) -> Tensor:
        return x.swapaxes(1, 2) if heads_last else x

    def step(q: Any, k: Any, v: Any, d_out: Any) -> Sequence[Any]:
        if not train:
            return (attend(q, k, v),)
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(d_out)

    compiled, device = jax.jit(step), jax.devices("cpu" if rows[0].is_cpu else "gpu")[0]
    arrays = [jax.device_put(laid_out(x.detach()).cpu().contiguous().numpy(), device) for x in rows]

    def run() -> Sequence[Any]:
        return jax.block_until_ready(compiled(*arrays))

    return Contender(
        run, lambda: [laid_out(torch.tensor(np.asarray(x), device=rows[0].device)) for x in run()], not rows[0].is_cpu
    )


def _flash_attention_jax(rows: Sequence[Tensor], train: bool, causal: bool) -> Contender:
    peer, real = imported("flash_attention_jax"), np.ones((len(rows[1]), rows[1].shape[-2]), bool)
    return _jitted(
        peer.causal_flash_attention if causal else lambda *qkv: peer.flash_attention(*qkv, real), rows, train
    )


@dataclass(frozen=True)
class JaxCase:
    function: Callable[..., Any]
    shape: tuple[int, ...]
    details: str
    pairs: float  # of each query; for linear attention, twice its features
    options: dict[str, Any] = field(default_factory=dict)
    train: bool = False
    dtype: str = "float32"

    @property
    def description(self) -> str:
        mode = "forward + backward" if self.train else "forward"
        return f"({','.join(map(str, self.shape))}) " + ", ".join(filter(None, (self.details, mode)))

    def prepare(self, quick: bool) -> Workload:
        normal, causal = normal_tensors(self.dtype, self.train), self.options.get("causal", False)
        *qkv, d_out = rows = [normal(*self.shape) for _ in range(4)]
        tensors = {name: torch.tensor(x) if isinstance(x, np.ndarray) else x for name, x in self.options.items()}

        def own_attention(q: Any, k: Any, v: Any) -> Any:
            return imported("jax").nn.dot_product_attention(q, k, v, is_causal=causal)

        contenders = {"heedful": lambda: _jitted(lambda *qkv: self.function(*qkv, **self.options), rows, self.train)}
        if self.function is attention:
            contenders["jax.nn"] = lambda: _jitted(own_attention, rows, self.train, heads_last=True)
            contenders["flash-attention-jax"] = lambda: _flash_attention_jax(rows, self.train, causal)
        contenders["heedful-torch"] = lambda: Contender(
            lambda: with_gradients(self.function(*qkv, **tensors), qkv, d_out.detach())
        )
        products = 2 if not self.train else 5 if self.function is linear_attention else 6
        return Workload(contenders, int(products * 2 * math.prod(self.shape) * self.pairs), TOLERANCES[self.dtype])


_LONG, _FAVOR = (1, 8, 4096, 64), {"feature_map": "favor", "projection": random_projection(256, 64), "causal": True}
_CALLS: dict[str, tuple[Any, ...]] = {
    "vision": (attention, (8, 16, 257, 64), "", 257),
    "long": (attention, _LONG, "", 4096),
    "causal": (attention, _LONG, "causal", 4097 / 2, {"causal": True}),
    "varlen": (varlen_attention, (8192, 8, 64), "64 packed sequences", 128, {"cu_seqlens_q": np.arange(65) * 128}),
    "cosine": (cosine_attention, (8, 16, 257, 64), "cosine", 257),
    "linear": (linear_attention, _LONG, "256 features, causal", 512, _FAVOR),
    "na2d": (neighborhood_attention, (4, 56, 56, 4, 32), "kernel 7", 49, {"kernel_size": 7}),
}
CASES = {
    f"jax-{name}{'-train' * train}": JaxCase(*call, train=train)  # type: ignore[misc]
    for name, call in (_CALLS.items() if importlib.util.find_spec("jax") else ())
    for train in (False, True)
}
