"""Time and memory against length, for each kind of attention beside SDPA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from heedful._ops.attention import attention
from heedful._ops.linear import linear_attention, random_projection
from heedful._ops.neighborhood import neighborhood_attention
from heedful._tools.bench.case import Run, normal_tensors, with_gradients
from heedful._tools.bench.measure import extra_memory
from heedful._tools.diagnose.timing import crossing, interleaved

REACH = 127  # keys on each side of a query, in a window or a neighborhood
_LONGEST_MASKED = 8192  # beyond it, SDPA's mask takes gigabytes
RIVALS = ("exact", "sdpa"), ("window", "exact"), ("neighborhood", "exact"), ("linear", "sdpa"), ("linear", "exact")


def lengths_up_to(longest: int) -> list[int]:
    return [*(1 << power for power in range(7, (longest - 1).bit_length())), longest]


@dataclass(frozen=True)
class Sweep:
    shape: tuple[int, int, int, int]  # batch, heads, the longest length, head size
    features: int = 256
    dtype: str = "float32"
    causal: bool = False
    train: bool = False

    @property
    def description(self) -> str:
        batch, heads, _, dim = self.shape
        mode = f"{'causal, ' * self.causal}{'forward + backward' if self.train else 'forward'}"
        kinds = f"windows reach {REACH} keys, linear has {self.features} features"
        return f"({batch},{heads},L,{dim}) {self.dtype}, {mode}; {kinds}"

    def _runs(self, length: int) -> dict[str, Run]:
        (batch, heads, _, dim), causal = self.shape, self.causal
        normal, projection = (
            normal_tensors(self.dtype, self.train),
            torch.from_numpy(random_projection(self.features, dim)),
        )
        *qkv, d_out = (normal(batch, heads, length, dim) for _ in range(4))
        q, k, v = qkv
        kernel = min(REACH + 1 if causal else 2 * REACH + 1, length)

        def masked() -> Tensor:
            return sdpa(
                q, k, v, torch.ones(length, length, dtype=torch.bool).triu_(-REACH).tril_(0 if causal else REACH)
            )

        def neighborhood() -> Tensor:
            return neighborhood_attention(
                q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), kernel, causal=causal
            ).transpose(1, 2)

        kinds: dict[str, Callable[[], Tensor]] = {
            "sdpa": lambda: sdpa(q, k, v, is_causal=causal),
            **({"sdpa-window": masked} if length <= _LONGEST_MASKED else {}),
            "exact": lambda: attention(q, k, v, causal=causal),
            "window": lambda: attention(q, k, v, causal=causal, window=(REACH, REACH)),
            "neighborhood": neighborhood,
            "linear": lambda: linear_attention(q, k, v, feature_map="favor", projection=projection, causal=causal),
        }

        def run_of(attend: Callable[[], Tensor]) -> Run:
            return lambda: with_gradients(attend(), qkv, d_out.detach())

        return {name: run_of(attend) for name, attend in kinds.items()}

    def point(self, length: int, rounds: int, advance: Callable[[], None]) -> dict[str, Any]:
        runs, memory = self._runs(length), {}
        for name, run in runs.items():
            results = sum(result.nbytes for result in run())
            extra = extra_memory(run)
            memory[name] = None if extra is None else results + extra
        seconds = interleaved(runs, rounds, advance)
        kinds = {
            name: {"seconds": median(seconds[name]), "samples": seconds[name], "memory_bytes": memory[name]}
            for name in runs
        }
        return {"length": length, "kinds": kinds}


def break_evens(points: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """From which length each kind is faster than its rival; None if it is not at the longest."""

    def gain(kinds: dict[str, Any], kind: str, rival: str) -> float:
        return median(a / b for a, b in zip(kinds[rival]["samples"], kinds[kind]["samples"], strict=True))

    lengths = [point["length"] for point in points]
    return [
        {
            "kind": kind,
            "rival": rival,
            "length": crossing(lengths, [gain(point["kinds"], kind, rival) for point in points]),
        }
        for kind, rival in RIVALS
    ]
