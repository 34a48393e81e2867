"""Running a described encoder layer: fused if the kernels serve it and are faster, and otherwise unfused."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from heedful._cpu.products.choice import product_for
from heedful._cpu.runtime.verdicts import ours_is_faster
from heedful._cpu.target import PANEL
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.memory import TENSORS
from heedful._models.fused import BoundLayer, FusedCall, run_fused
from heedful._models.int8 import wants_int8
from heedful._models.layer import Layer, Projection, Undescribed
from heedful._models.packing import Context, Packing
from heedful._models.unfused import run_unfused
from heedful._models.vetting import Vetted, weights_refusal
from heedful._ops import stand_in

STEP_OF = "_heedful_step"  # a patched class's function from a call's arguments to its Step
_FEWEST_TOKENS = 16


def _as_it_is(out: Tensor) -> Any:
    return out


class Step(NamedTuple):
    """One call of a layer that heedful understands."""

    state: Vetted
    layer: Layer
    x: Tensor  # (batch, length, dim)
    context: Context
    training: bool
    finish: Callable[[Tensor], Any] = _as_it_is  # turns the output into what the layer returns
    keep_keys: Callable[[Tensor, Tensor], Any] | None = None  # gives them to a cache, with the values


def bound_layer(state: Vetted, layer: Layer, is_int8: bool) -> BoundLayer | str:
    """Or the reason why the kernels do not serve it."""
    bound = state.fused.get(is_int8)
    if bound is None or not bound.is_current():
        state.fused.pop(is_int8, None)
        if reason := weights_refusal(layer):
            return reason
        try:
            bound = state.fused[is_int8] = BoundLayer(layer, is_int8)
        except Undescribed as lack:
            return str(lack)
    return bound


@functools.cache
def kernels_are_faster(dtype: torch.dtype, threads: int, tokens: int) -> bool:
    """For a small layer. Which library multiplies faster depends on the processor, and on whether tokens are few."""

    def linear(rows: int, columns: int) -> Projection:
        module = nn.Linear(columns, rows, bias=False, device="meta")
        module.weight = nn.Parameter(torch.full((rows, columns), 0.01, dtype=dtype, device="cpu"), requires_grad=False)
        return Projection(module)

    square, norm = linear(384, 384), nn.LayerNorm(384, elementwise_affine=False)
    mlp = linear(768, 384), functional.gelu, linear(384, 768)
    layer = Layer(None, (square,) * 4, 64, 1.0, mlp, (norm, norm), (0, 0, 0, 0))
    x = torch.ones(tokens // _FEWEST_TOKENS, _FEWEST_TOKENS, 384, dtype=dtype, device="cpu")
    name, context = arrays.dtype_name(x), Context(Packing(len(x), _FEWEST_TOKENS, None, False))
    call = FusedCall(BoundLayer(layer, is_int8=False), product_for(name), context)
    runs = lambda: run_fused([call], x), lambda: run_unfused(layer, x, context, False)
    with torch.autocast("cpu", enabled=False):
        return ours_is_faster(f"encoder-{name}-{threads}-threads-{tokens}-tokens-{torch.__version__}", runs)


def fused_call(step: Step) -> FusedCall | None:
    """None if it must run unfused."""
    state, layer, x, context, training = step[:5]
    if (training and any(layer.dropouts)) or (
        torch.is_grad_enabled() and (x.requires_grad or layer.mlp[2].weight.requires_grad)
    ):
        return None
    is_int8 = wants_int8(layer.qkvo[0].module)
    bound = bound_layer(state, layer, is_int8)
    if isinstance(bound, str) or not bound.takes(x, context):
        return None
    if is_int8:
        return FusedCall(bound, "int8", context)
    dtype, threads = torch.get_autocast_dtype("cpu") if arrays.is_autocasting(x) else x.dtype, TENSORS.threads()
    timed_tokens = _FEWEST_TOKENS * (8 * threads if context.packing.tokens >= PANEL * threads else 1)
    is_faster = kernels_are_faster(dtype, threads, timed_tokens)
    return FusedCall(bound, product_for(arrays.DTYPE_NAMES[dtype]), context) if is_faster else None


def run_step(step: Step) -> Any:
    """The layer's result, or the reason why this call needs the ordinary path after all."""
    with arrays.labelled("layer" if step.context.packing.kept is None else "packed_layer"):
        if call := fused_call(step):
            keys_and_values: Any = step.keep_keys and []
            out = run_fused([call], step.x, keys_and_values)
            if step.keep_keys:
                step.keep_keys(*keys_and_values)
            return step.finish(out)
        if reason := weights_refusal(step.layer) or (step.keep_keys and "it fills a cache, which only the kernels do"):
            return reason
        return step.finish(run_unfused(step.layer, step.x, step.context, step.training))


def with_fast_path(base: Any, step_of: Callable[..., Step | str]) -> dict[str, Any]:
    """The patch of a layer. `step_of` takes the arguments of its `forward`."""

    @functools.wraps(base.forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        step = step_of(module, *args, **kwargs)
        found = step if isinstance(step, str) else run_step(step)
        stand_in.note_call(module, found if isinstance(found, str) else None)
        return base.forward(module, *args, **kwargs) if isinstance(found, str) else found

    return {"forward": forward, STEP_OF: staticmethod(step_of)}
