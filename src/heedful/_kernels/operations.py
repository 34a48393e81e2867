"""Each fused operation, described once. Front ends derive their operators, derivatives and batching from this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from heedful._kernels.cpu.attention import plan as attention_plan
from heedful._kernels.cpu.launch import Launcher
from heedful._kernels.cpu.linear import plan as linear_plan
from heedful._kernels.cpu.neighborhood import plan as neighborhood_plan
from heedful._kernels.reference import attention as attention_reference
from heedful._kernels.reference import linear as linear_reference
from heedful._kernels.reference import neighborhood as neighborhood_reference
from heedful._spec import call as exact
from heedful._spec.arrays import Array, Arrays
from heedful._spec.declarations import EXACT_SIGNATURE, LINEAR_SIGNATURE, NEIGHBORHOOD_SIGNATURE
from heedful._spec.linear import LINEAR_ARRAYS, LINEAR_DIFFERENTIABLE, LinearCall
from heedful._spec.neighborhood import NEIGHBORHOOD_ARRAYS, NEIGHBORHOOD_DIFFERENTIABLE, NeighborhoodCall
from heedful._spec.signature import Signature

Shapes = Sequence[Sequence[int] | None]


@dataclass(frozen=True)
class Operation:
    """A call is a NamedTuple: q, k and v, its other differentiable arrays, the rest of its arrays, then scalars.

    Outputs are `out`, `lse`, any others, and last the `stats` that the backward pass needs. All but `out` are float32,
    and None if they were not asked for.
    """

    name: str
    call_type: Any
    signature: Signature
    differentiable_inputs: int
    array_inputs: int
    outputs: tuple[str, ...]
    differentiable_outputs: int
    saved_outputs: tuple[int, ...]  # those that the backward pass reads
    later_shapes: Callable[[Any], Shapes]  # of the outputs after `lse`
    absent_outputs: Callable[[Any], Sequence[str]]  # those that this call cannot have
    forward: Callable[[Any, Launcher, bool, bool], Sequence[Array]]  # (call, memory, with_lse, with_stats)
    # (arrays, call, memory, saved outputs then the outputs' gradients, which gradients after v's are wanted)
    backward: Callable[[Arrays, Any, Launcher, Sequence[Array], Sequence[bool]], list[Array]]
    reference: Callable[[Arrays, Any], Sequence[Array]]  # the outputs before `stats`
    quadratic_reference: bool
    backend: str = "cpu"  # whose kernels `forward` and `backward` launch


def _absent_state(call: LinearCall) -> Sequence[str]:
    if not call.with_state:
        return "new_values", "new_totals", "new_peaks"
    return () if call.feature_map == "favor" else ("new_peaks",)


EXACT = Operation(
    name="attention",
    call_type=exact.AttentionCall,
    signature=EXACT_SIGNATURE,
    differentiable_inputs=exact.DIFFERENTIABLE,
    array_inputs=exact.ARRAYS,
    outputs=("out", "lse", "stats"),
    differentiable_outputs=2,
    saved_outputs=(0, 2),
    later_shapes=lambda call: [(*call.q.shape[:-1], 2)],
    absent_outputs=lambda call: (),
    forward=attention_plan.forward,
    backward=lambda _, *arguments: attention_plan.backward(*arguments),
    reference=attention_reference.attend,
    quadratic_reference=True,
)
LINEAR = Operation(
    name="linear_attention",
    call_type=LinearCall,
    signature=LINEAR_SIGNATURE,
    differentiable_inputs=LINEAR_DIFFERENTIABLE,
    array_inputs=LINEAR_ARRAYS,
    outputs=("out", "lse", "new_values", "new_totals", "new_peaks", "stats"),
    differentiable_outputs=4,
    saved_outputs=(0, 4, 5),
    later_shapes=lambda call: [*(call.state_shapes if call.with_state else [None] * 3), (*call.q.shape[:-1], 2)],
    absent_outputs=_absent_state,
    forward=linear_plan.forward,
    backward=linear_plan.backward,
    reference=linear_reference.attend,
    quadratic_reference=False,
)
NEIGHBORHOOD = replace(
    EXACT,
    name="neighborhood_attention",
    call_type=NeighborhoodCall,
    signature=NEIGHBORHOOD_SIGNATURE,
    differentiable_inputs=NEIGHBORHOOD_DIFFERENTIABLE,
    array_inputs=NEIGHBORHOOD_ARRAYS,
    forward=neighborhood_plan.forward,
    backward=neighborhood_plan.backward,
    reference=neighborhood_reference.attend,
)
OPERATIONS = EXACT, LINEAR, NEIGHBORHOOD
