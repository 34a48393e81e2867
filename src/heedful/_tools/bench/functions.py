"""The cases of score and mask functions."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from heedful._core.strides import ceil_div
from heedful._ops.attention import attention, varlen_attention
from heedful._ops.attention.block_masks import block_mask
from heedful._tools.bench.case import Case, Contender, Workload, normal_tensors, with_gradients
from heedful._tools.diagnose.checks import TOLERANCES

_DOCUMENTS, _SPARSE_BLOCK, _DENSITY, _SOFTCAP = 8, 128, 0.13, 30.0


def _compiled_flex(q: Tensor, k: Tensor, v: Tensor, score_mod: Any = None, mask_mod: Any = None) -> Contender:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()  # or earlier cases' functions would count towards its limit of variants
    blocks = mask_mod and create_block_mask(mask_mod, None, None, q.shape[-2], k.shape[-2], device=q.device)
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return Contender(lambda: (compiled(q, k, v, score_mod, blocks),))


@dataclass(frozen=True)
class MaskCase:
    """Every contender's mask is made beforehand."""

    shape: tuple[int, int, int, int]
    pattern: str

    @property
    def description(self) -> str:
        return f"({','.join(map(str, self.shape))}) {self.pattern} mask function, forward"

    def prepare(self, quick: bool) -> Workload:
        (batch, heads, length, dim), generator = self.shape, torch.Generator(torch.get_default_device()).manual_seed(0)
        q, k, v = normal_tensors("float32", trained=False)(3, *self.shape)
        cuts = torch.randperm(length - 1, generator=generator)[: _DOCUMENTS - 1].sort().values + 1
        tokens, blocks = torch.arange(length), ceil_div(length, _SPARSE_BLOCK)
        documents = torch.searchsorted(cuts, tokens, right=True)
        layout = torch.rand(blocks, blocks, generator=generator) < _DENSITY - 1 / blocks
        layout |= torch.eye(blocks, dtype=torch.bool)
        mask_mod: Callable[..., Tensor] = {
            "causal document": lambda b, h, i, j: (documents[i] == documents[j]) & (j <= i),
            "prefix-LM": lambda b, h, i, j: (j < length // 4) | (j <= i),
            "block-sparse": lambda b, h, i, j: layout[i // _SPARSE_BLOCK, j // _SPARSE_BLOCK],
        }[self.pattern]
        mask, dense = block_mask(mask_mod, None, None, length, length), mask_mod(0, 0, tokens[:, None], tokens)

        def packed() -> Contender:
            rows = [x[0].transpose(0, 1).contiguous() for x in (q, k, v)]
            bounds = torch.cat([tokens[:1], cuts, tokens[-1:] + 1])
            run = functools.partial(varlen_attention, rows[0], rows[1], rows[2], bounds, causal=True)
            return Contender(lambda: (run(),), lambda: (run().transpose(0, 1)[None],))

        contenders: dict[str, Callable[[], Contender]] = {
            "heedful": lambda: Contender(lambda: (attention(q, k, v, mask=mask),)),
            "flex": lambda: _compiled_flex(q, k, v, mask_mod=mask_mod),
            "heedful-dense": lambda: Contender(lambda: (attention(q, k, v, mask=dense),)),
        }
        if quick:
            del contenders["flex"]
        if self.pattern == "causal document":
            contenders["heedful-varlen"] = packed
        return Workload(contenders, 4 * dim * batch * heads * int(dense.sum()), TOLERANCES["float32"])


@dataclass(frozen=True)
class ScoreCase:
    shape: tuple[int, int, int, int]
    function: str
    train: bool = False

    @property
    def description(self) -> str:
        passes = "forward + backward" if self.train else "forward"
        return f"({','.join(map(str, self.shape))}) {self.function} as a score function, {passes}"

    def prepare(self, quick: bool) -> Workload:
        (batch, heads, length, dim), normal = self.shape, normal_tensors("float32", self.train)
        q, k, v, d_out = normal(*self.shape), normal(*self.shape), normal(*self.shape), normal(*self.shape).detach()
        table, slopes = normal(heads, 2 * length - 1), 2 ** -torch.linspace(8 / heads, 8, heads)
        score_mod: Callable[..., Tensor] = {
            "ALiBi": lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
            "softcap": lambda s, b, h, i, j: _SOFTCAP * torch.tanh(s / _SOFTCAP),
            "relative table": lambda s, b, h, i, j: s + table[h, i - j + length - 1],
        }[self.function]
        trained: Sequence[Tensor] = (q, k, v, table) if self.function == "relative table" else (q, k, v)

        def contender(attend: Callable[[], Tensor]) -> Callable[[], Contender]:
            return lambda: Contender(lambda: with_gradients(attend(), trained, d_out))

        contenders = {"heedful": contender(lambda: attention(q, k, v, score_mod=score_mod))}
        if self.function == "relative table":
            # A view and one copy. Indexing makes the same bias, and its gradient, several times more slowly.
            contenders["sdpa"] = contender(lambda: sdpa(q, k, v, table.unfold(1, length, 1).flip(-1)[None]))
        else:
            option: dict[str, Any] = {"alibi": slopes} if self.function == "ALiBi" else {"softcap": _SOFTCAP}
            contenders["heedful-option"] = contender(lambda: attention(q, k, v, **option))
        if not (quick or self.train):  # it does not train on a CPU
            contenders["flex"] = lambda: _compiled_flex(q, k, v, score_mod)
        flops = (6 if self.train else 2) * 2 * dim * batch * heads * length**2
        return Workload(contenders, flops, TOLERANCES["float32"])


_LONG, _MEDIUM = (1, 8, 4096, 64), (1, 8, 2048, 64)
CASES: dict[str, Case] = {
    "documents": MaskCase(_LONG, "causal document"),
    "prefix-lm": MaskCase(_LONG, "prefix-LM"),
    "block-sparse": MaskCase(_LONG, "block-sparse"),
    "alibi-function": ScoreCase(_MEDIUM, "ALiBi"),
    "alibi-function-train": ScoreCase(_MEDIUM, "ALiBi", train=True),
    "softcap-function": ScoreCase(_MEDIUM, "softcap"),
    "softcap-function-train": ScoreCase(_MEDIUM, "softcap", train=True),
    "relative-table-train": ScoreCase(_MEDIUM, "relative table", train=True),
}
