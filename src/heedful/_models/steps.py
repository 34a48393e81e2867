"""Running a described layer: fused if the kernels serve it and are faster. Otherwise an encoder's runs unfused."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from heedful._cpu.products.choice import product_for
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.verdicts import ours_is_faster, size_class
from heedful._cpu.target import PANEL, TARGET
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.memory import TENSORS
from heedful._models.binding import BoundLayer
from heedful._models.fused import FusedCall, run_fused, takes
from heedful._models.int8 import wants_int8
from heedful._models.layer import Layer, Projection, Undescribed
from heedful._models.packing import Context, Packing
from heedful._models.unfused import by_heads, run_unfused
from heedful._models.vetting import Vetted, weights_refusal
from heedful._ops import stand_in
from heedful._ops.transformer.cpu.plan import FEW_TOKENS

STEP_OF = "_heedful_step"  # a patched class's function from a call's arguments to its Step
_FEWEST_TOKENS = 16


class Step(NamedTuple):
    """One call of a layer that heedful understands."""

    state: Vetted
    layer: Layer
    x: Tensor  # (batch, length, dim)
    context: Context
    training: bool
    is_length_first: bool = False  # in what the layer takes and returns
    extras: tuple[Any, ...] | None = None  # it returns a tuple, with these after the output

    def new_output(self) -> Tensor:
        """Shaped as x, and laid out so that `returned` copies nothing."""
        has_gaps = self.context.packing.kept is not None
        return TENSORS.allocate(result(self.x.shape, arrays.dtype_name(self.x), self.is_length_first, has_gaps))[0]

    def returned(self, out: Tensor) -> Any:
        out = out.transpose(0, 1).contiguous() if self.is_length_first else out
        return out if self.extras is None else (out, *self.extras)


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
    runs = lambda: run_fused([call], x, torch.empty_like(x)), lambda: run_unfused(layer, x, context, False)
    with torch.autocast("cpu", enabled=False):
        return ours_is_faster(f"encoder-{name}-{threads}-threads-{tokens}-tokens-{torch.__version__}", runs)


def prefers_kernels(dtype: torch.dtype, packing: Packing, is_decoder: bool) -> bool:
    threads = TENSORS.threads()
    if packing.tokens >= PANEL * threads:
        return kernels_are_faster(dtype, threads, 8 * _FEWEST_TOKENS * threads)
    if TARGET.is_apple_silicon and packing.tokens > FEW_TOKENS and packing.length > 1:
        return kernels_are_faster(dtype, threads, size_class(packing.tokens))
    # A decoder's ordinary path also copies its cache, so without a matrix unit only a long prompt can be faster there.
    return is_decoder or kernels_are_faster(dtype, threads, _FEWEST_TOKENS)


def fused_call(step: Step) -> FusedCall | str:
    """Or the reason why the kernels do not run it. It still lacks its caches."""
    state, layer, x, context, training = step[:5]
    if (training and any(layer.dropouts)) or (
        torch.is_grad_enabled() and (x.requires_grad or layer.mlp[2].weight.requires_grad)
    ):
        return "it was training, or gradients were enabled"
    is_int8, is_autocasting = wants_int8(layer.qkvo[0].module), arrays.is_autocasting(x)
    if isinstance(bound := bound_layer(state, layer, is_int8), str):
        return bound
    if not takes(bound, x, context):
        return "its inputs need gradients, or do not fit the kernels"
    if is_autocasting and layer.is_decoder:
        return "it ran under autocast, which decides its cache's dtypes"
    is_few = layer.is_decoder and x.shape[0] * x.shape[1] <= FEW_TOKENS
    if is_int8:
        return FusedCall(bound, "int8", context, is_few)
    dtype = torch.get_autocast_dtype("cpu") if is_autocasting else x.dtype
    if prefers_kernels(dtype, context.packing, layer.is_decoder):
        return FusedCall(bound, product_for(arrays.DTYPE_NAMES[dtype]), context, is_few)
    return "PyTorch multiplies so many tokens faster on this processor"


def with_caches(call: FusedCall, layer: Layer) -> FusedCall | str:
    """With room for the layer's new keys, and with the encoder's; or the reason why it cannot have them."""
    bound, product, context, is_few, cache, cross, _ = call
    attend = context.attend and functools.partial(context.attend, layer.attention)
    if context.past is None and context.encoded is None:
        return call._replace(attend=attend) if attend else call
    if context.past and layer.recurrent:
        slot = _module("states").reserve(context.past.cache, layer.attention.layer_idx, bound, context.packing.batch)
        return slot if isinstance(slot, str) else call._replace(cache=slot)
    caches, packing, sizes = _module("caches"), context.packing, bound.kind.spec.sizes
    shape = caches.KeysShape(packing.batch, sizes.kv_heads, sizes.head_dim, bound.dtype)
    if past := context.past:
        cache = caches.reserve(past.cache, layer.attention.layer_idx, shape, packing.length, packing.kept is not None)
        if isinstance(cache, str):
            return cache
        if cache.end - cache.start != past.rows:
            return "its mask was made for a cache of another length"
    if (encoded := context.encoded) and layer.cross:
        _, k, v, _ = layer.cross.qkvo
        keys, values = caches.cross_keys(
            encoded.cache,
            layer.cross.attention.layer_idx,
            lambda: [by_heads(each, encoded.states, sizes.head_dim).contiguous() for each in (k, v)],
        )
        if not shape._replace(heads=sizes.heads).fits(keys, values) or keys.shape[2] != encoded.states.shape[1]:
            return caches.MISFIT
        cross = caches.slot_of(keys, values, keys.shape[2])
    return FusedCall(bound, product, context, is_few, cache, cross, attend)


@functools.cache
def _module(name: str) -> Any:
    """Only a model of Transformers has a cache, and only then may that library be imported."""
    return importlib.import_module(f"heedful._models.{name}")


def run_step(step: Step) -> Any:
    """The layer's result, or the reason why this call needs the ordinary path after all."""
    with arrays.labelled("layer" if step.context.packing.kept is None else "packed_layer"):
        call = fused_call(step)
        call = call if isinstance(call, str) else with_caches(call, step.layer)
        if not isinstance(call, str):
            return step.returned(run_fused([call], step.x, step.new_output()))
        if step.layer.is_decoder or step.context.past or step.context.attend:
            return call
        return weights_refusal(step.layer) or step.returned(
            run_unfused(step.layer, step.x, step.context, step.training)
        )


def with_fast_path(base: Any, step_of: Callable[..., Step | str]) -> dict[str, Any]:
    """The patch of a layer. `step_of` takes the arguments of its `forward`."""

    @functools.wraps(base.forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        step = step_of(module, *args, **kwargs)
        found = step if isinstance(step, str) else run_step(step)
        stand_in.note_call(module, found if isinstance(found, str) else None)
        return base.forward(module, *args, **kwargs) if isinstance(found, str) else found

    return {"forward": forward, STEP_OF: staticmethod(step_of)}
