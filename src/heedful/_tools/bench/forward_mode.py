"""The cases of forward mode and second derivatives. SDPA's fused kernels have neither, so it runs its formula."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from heedful._ops.attention import attention
from heedful._ops.linear import linear_attention, random_projection
from heedful._ops.neighborhood import neighborhood_attention
from heedful._tools.bench.case import Case, Contender, Workload, normal_tensors
from heedful._tools.diagnose.checks import TOLERANCES

Attend = Callable[..., Tensor]
_FEATURES = 128


def _formula(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(q, k, v)


@dataclass(frozen=True)
class DerivativeCase:
    """q, k and v all have tangents; or the penalty is the squared norm of all their gradients."""

    shape: tuple[int, ...]
    operation: str = "exact"
    penalty: bool = False
    kernel: int = 7  # of a neighborhood

    @property
    def description(self) -> str:
        task = "gradient penalty" if self.penalty else "forward mode"
        return f"({','.join(map(str, self.shape))}) {self.operation}, {task}"

    def prepare(self, quick: bool) -> Workload:
        normal, dim = normal_tensors("float32", self.penalty), self.shape[-1]
        inputs, tangents = (tuple(normal(*self.shape) for _ in range(3)) for _ in range(2))
        projection = torch.as_tensor(random_projection(_FEATURES, dim))
        operations: dict[str, tuple[Attend, int]] = {  # with the columns that a query meets
            "exact": (attention, self.shape[-2]),
            "neighborhood": (functools.partial(neighborhood_attention, kernel_size=self.kernel), self.kernel**2),
            "causal FAVOR+": (
                functools.partial(linear_attention, feature_map="favor", projection=projection, causal=True),
                2 * _FEATURES,
            ),
        }
        ours, columns = operations[self.operation]

        def run(attend: Attend) -> Sequence[Tensor]:
            if not self.penalty:
                return torch.func.jvp(attend, inputs, tangents)
            gradients = torch.autograd.grad(attend(*inputs), inputs, tangents[0].detach(), create_graph=True)
            return torch.autograd.grad(torch.stack([x.square().sum() for x in gradients]).sum(), inputs)

        contenders: dict[str, Callable[[], Contender]] = {"heedful": lambda: Contender(lambda: run(ours))}
        if self.operation == "exact":
            contenders["sdpa"] = lambda: Contender(lambda: run(_formula))
        elif self.operation != "neighborhood":
            contenders["reference"] = lambda: Contender(lambda: run(functools.partial(ours, backend="reference")))
        if not self.penalty:
            contenders["heedful-forward"] = lambda: Contender(lambda: (ours(*inputs),), same_function=False)
        products = 16 if self.penalty else 6  # those of the formula, which repeats none
        return Workload(contenders, products * 2 * math.prod(self.shape) * columns, TOLERANCES["float32"])


CASES: dict[str, Case] = {
    "jvp": DerivativeCase((1, 8, 2048, 64)),
    "gradient-penalty": DerivativeCase((1, 8, 2048, 64), penalty=True),
    "na2d-jvp": DerivativeCase((4, 56, 56, 4, 32), "neighborhood"),
    "linear-jvp": DerivativeCase((1, 8, 2048, 64), "causal FAVOR+"),
}
