"""The cases of the delta rule and of Mamba-2, beside Transformers' own code."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from heedful._frameworks.transformers import function_behind
from heedful._models.transformers.recurrences import mamba2_scan
from heedful._ops.delta import delta_attention
from heedful._tools.bench.case import Case, Contender, Workload, imported, normal_tensors, with_gradients
from heedful._tools.diagnose.checks import TOLERANCES

_MAMBA_STATE, _MAMBA_CHUNK = 128, 256
_MOST_TOKENS_WITH_PEER = 8192  # it needs over 100 MB for each thousand


def _theirs(model: str, name: str) -> Callable[..., Any]:
    """Without the wrapper that looks for other kernels."""
    return inspect.unwrap(function_behind(getattr(imported(f"transformers.models.{model}.modeling_{model}"), name)))


@dataclass(frozen=True)
class DeltaCase:
    shape: tuple[int, int, int, int]  # batch, heads, tokens, head size
    channels: bool = False
    train: bool = False
    harshness: float = 0.1

    @property
    def description(self) -> str:
        decay = f"a decay of up to e^-{self.harshness:g} for each {'channel' if self.channels else 'token'}"
        return f"({','.join(map(str, self.shape))}) {decay}, {'forward + backward' if self.train else 'forward'}"

    def prepare(self, quick: bool) -> Workload:
        (batch, heads, length, dim), normal = self.shape, normal_tensors("float32", self.train)
        q, k, v, d_out = (normal(batch, length, heads, dim) for _ in range(4))
        beta = normal(batch, length, heads).detach().sigmoid().requires_grad_(self.train)
        g = normal(batch, length, heads, *[dim] * self.channels).detach().sigmoid() * -self.harshness
        trained, state = (q, k, v, beta, g.requires_grad_(self.train)), normal(batch, heads, dim, dim).detach()

        def ours() -> Tensor:
            options: dict[str, Any] = {"channel_log_decay" if self.channels else "log_decay": g.transpose(1, 2)}
            options |= {"state": {"delta_values": state}, "return_state": True, "normalize_qk": True}
            return delta_attention(q, k, v, beta.mT, **options, layout="blhd")[0]

        def theirs() -> Contender:
            form = "chunk" if length > 1 else "recurrent"
            names = ("kimi_linear", f"{form}_kimi_delta_attention"), ("qwen3_5", f"torch_{form}_gated_delta_rule")
            run = _theirs(*names[not self.channels])
            options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
            return Contender(lambda: with_gradients(run(q, k, v, g, beta, **options)[0], trained, d_out.detach()))

        contenders = {"heedful": lambda: Contender(lambda: with_gradients(ours(), trained, d_out.detach()))}
        contenders |= {"transformers": theirs} if length <= _MOST_TOKENS_WITH_PEER else {}
        return Workload(contenders, (18 if self.train else 6) * math.prod(self.shape) * dim, TOLERANCES["float32"])


@dataclass(frozen=True)
class MambaCase:
    shape: tuple[int, int, int, int]

    @property
    def description(self) -> str:
        return f"({','.join(map(str, self.shape))}) Mamba-2's scan as accelerate runs it, a state of {_MAMBA_STATE}"

    def prepare(self, quick: bool) -> Workload:
        (batch, heads, length, dim), normal = self.shape, normal_tensors("float32", trained=False)
        inputs, rates = normal(2, batch, length, 1, _MAMBA_STATE), -normal(heads).exp()
        arguments: Any = normal(batch, length, heads, dim), normal(batch, length, heads), rates, *inputs, _MAMBA_CHUNK
        arguments += normal(heads), normal(heads) - 4, None, True, (0.0, math.inf), True

        def theirs() -> Contender:
            run = _theirs("mamba2", "mamba2_chunk_scan")
            return Contender(lambda: run(*arguments))

        contenders = {"heedful": lambda: Contender(lambda: mamba2_scan(*arguments)), "transformers": theirs}
        return Workload(contenders, 4 * math.prod(self.shape) * _MAMBA_STATE, TOLERANCES["float32"])


CASES: dict[str, Case] = {
    "delta": DeltaCase((1, 16, 2048, 128)),
    "delta-harsh": DeltaCase((1, 16, 2048, 128), harshness=40),
    "delta-train": DeltaCase((1, 16, 2048, 128), train=True),
    "delta-32k": DeltaCase((1, 16, 32768, 128)),
    "delta-step": DeltaCase((1, 16, 1, 128)),
    "kimi-delta": DeltaCase((1, 16, 512, 128), channels=True),
    "mamba2-scan": MambaCase((1, 24, 2048, 64)),
}
