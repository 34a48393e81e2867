"""Patches for PyTorch's own attention modules, and for modules that call its SDPA."""

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.private import SDPA
from heedful._frameworks.torch.storage import PLAIN_TYPES
from heedful._gpu import devices
from heedful._models import linears
from heedful._models.layer import NOT_PLAIN, Layer
from heedful._models.packing import CAUSAL, WHOLE, Context, Packing
from heedful._models.padding import kept_positions
from heedful._models.steps import Step, run_step, with_fast_path
from heedful._models.vetting import capture_refusal, input_refusal, vetted
from heedful._ops import stand_in
from heedful._ops.attention import attention

_SDPA_NAMES = frozenset({"scaled_dot_product_attention", "dispatch_attention_fn"})  # the second is diffusers' way to it
_UNUSUAL_MASKS = "its masks are not of the documented kinds and shapes, or belie `is_causal`"


def _may_take_shortcut(module: Any, attention: Any) -> bool:
    """PyTorch's own modules have a shortcut for inference, which departs from their documentation."""
    trains = module.training or (torch.is_grad_enabled() and attention.out_proj.weight.requires_grad)
    return attention.batch_first and not trains


def _obeys_hint(mask: Any, padding: Any, may_take_shortcut: bool) -> bool | None:
    """Whether causality may stand for a mask that came with `is_causal`; None if that cannot be told.

    PyTorch trusts the hint, except beside padding and in its shortcut.
    """
    if type(mask) not in PLAIN_TYPES or mask.ndim < 2:
        return None
    if padding is None and not may_take_shortcut:
        return True
    if devices.can_read(mask) and not mask.requires_grad:
        causal = mask.new_full(mask.shape[-2:], -math.inf if mask.is_floating_point() else 1).triu_(1)
        if torch.equal(mask, causal.expand_as(mask)):
            return True
    return None if padding is None else False


def _visibility(
    like: Tensor, keys: int, heads: int, mask: Tensor | None, padding: Tensor | None
) -> dict[str, Any] | None:
    """`key_mask` and `bias` from PyTorch's masks, where True means *drop*. None if one of them is bad."""
    batch, queries, _ = like.shape
    for given, shapes in (mask, ((queries, keys), (batch * heads, queries, keys))), (padding, ((batch, keys),)):
        if given is not None and (
            type(given) not in PLAIN_TYPES
            or given.shape not in shapes
            or not (given.dtype == torch.bool or given.is_floating_point())
        ):
            return None
    key_mask, bias = None, None
    if mask is not None:
        bias = mask if mask.is_floating_point() else like.new_zeros(mask.shape).masked_fill(mask, -math.inf)
        bias = bias.unflatten(0, (batch, heads)) if bias.ndim == 3 else bias
    if padding is not None:
        key_mask = padding != -math.inf if padding.is_floating_point() else ~padding
        if padding.is_floating_point():  # containers turn a bool mask into zeros and -inf
            unknown = padding.requires_grad or not devices.can_read(padding)
            if unknown or padding.masked_fill(~key_mask, 0).any():
                bias = padding[:, None, None] if bias is None else bias + padding[:, None, None]
    return {"key_mask": key_mask, "bias": bias}


def multihead_refusal(module: Any) -> str | None:
    if module.bias_k is not None or module.add_zero_attn:
        return "it has add_bias_kv or add_zero_attn"
    return stand_in.head_refusal(module.head_dim) or stand_in.dropout_refusal(module.dropout)


def _project_inputs(module: Any, inputs: list[Tensor], is_one_input: bool) -> Sequence[Tensor]:
    biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    if not private.has_packed_projections(module):
        return [
            linears.project(module, f"{name}_proj_weight", x, bias)
            for name, x, bias in zip("qkv", inputs, biases, strict=True)
        ]
    if is_one_input:
        return linears.project(module, "in_proj_weight", inputs[0], module.in_proj_bias).chunk(3, -1)
    return [functional.linear(*part) for part in zip(inputs, module.in_proj_weight.chunk(3), biases, strict=True)]


def _attend_heads(module: Any, inputs: list[Tensor], mask: Any, padding: Any, is_causal: bool) -> Tensor | str:
    """The output, or the reason why PyTorch's code must run."""
    if reason := stand_in.observer_refusal() or multihead_refusal(module) or stand_in.tensor_refusal(*inputs):
        return reason
    if any(x.ndim != inputs[0].ndim or x.ndim not in (2, 3) for x in inputs):
        return "its inputs are not all sequences, or all batches of them"
    separate = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    stored = [module.in_proj_weight] if private.has_packed_projections(module) else separate
    if not all(stand_in.is_plain_weight(weight) for weight in (*stored, module.out_proj.weight)):
        return NOT_PLAIN
    batched, is_one_input = inputs[0].ndim == 3, inputs[0] is inputs[1] is inputs[2]
    inputs = [x[None] if not batched else x if module.batch_first else x.transpose(0, 1) for x in inputs]
    padding = padding if batched or padding is None else padding[None]
    is_bool = isinstance(mask, Tensor) and not mask.is_floating_point()  # its shortcut takes no other
    causal = _obeys_hint(mask, padding, is_bool and _may_take_shortcut(module, module)) if is_causal else False
    options = _visibility(inputs[0], inputs[1].shape[1], module.num_heads, None if causal else mask, padding)
    if options is None or causal is None or any(len(x) != len(inputs[0]) for x in inputs):
        return _UNUSUAL_MASKS
    q, k, v = (x.unflatten(-1, (module.num_heads, -1)) for x in _project_inputs(module, inputs, is_one_input))
    dropout = module.dropout if module.training else 0.0
    out = attention(q, k, v, causal=causal, q_offset=0, dropout=dropout, layout="blhd", **options).flatten(2)
    out = out[0] if not batched else out if module.batch_first else out.transpose(0, 1)
    return linears.project(module.out_proj, "weight", out, module.out_proj.bias).contiguous()


def multihead(base: Any) -> dict[str, Any]:
    def forward(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        found: Tensor | str = "need_weights was True, as it is by default"
        if not need_weights:
            found = _attend_heads(module, [query, key, value], attn_mask, key_padding_mask, is_causal)
        stand_in.note_call(module, found if isinstance(found, str) else None)
        options = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        return base.forward(module, query, key, value, *options) if isinstance(found, str) else (found, None)

    return {"forward": forward, **linears.outdating_on_load(base)}


def _ordinary(twin: Any, layer: Layer, x: Tensor, context: Context) -> Tensor:
    batch_axis = 0 if getattr(layer.attention, "batch_first", True) else 1
    return twin.forward(x.movedim(0, batch_axis)).movedim(batch_axis, 0)


def described(module: nn.Module) -> Layer | str:
    """The layer's description, or the reason why it takes the ordinary path whatever its input."""
    return vetted(module).layer(_ordinary, False)


def _does_more_than_hide(bias: Tensor | None) -> bool:
    return bias is not None and bool(bias.nan_to_num(1.0, neginf=0.0).any())


def _step(
    module: Any, src: Tensor, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
) -> Step | str:
    """Or the reason why this call needs the ordinary path."""
    if reason := input_refusal(src) or capture_refusal(src, src_mask, src_key_padding_mask):
        return reason
    state = vetted(module)
    if isinstance(layer := state.layer(_ordinary, False), str):
        return layer
    x = src if layer.attention.batch_first else src.transpose(0, 1)
    may_take_shortcut = _may_take_shortcut(module, layer.attention)
    causal = _obeys_hint(src_mask, src_key_padding_mask, may_take_shortcut) if is_causal else False
    mask = None if causal else src_mask
    options = _visibility(x, x.shape[1], layer.attention.num_heads, mask, src_key_padding_mask)
    if options is None or causal is None:
        return _UNUSUAL_MASKS
    if may_take_shortcut and _does_more_than_hide(options["bias"]):
        return "PyTorch's inference shortcut may take its float mask for a bool one"
    if may_take_shortcut and x.is_cpu and arrays.is_autocasting(x):
        return "under autocast, PyTorch's inference shortcut may choose the result's dtype"
    real = options["key_mask"]
    packing = Packing(len(x), x.shape[1], real, causal, kept_positions(module, real, None, is_decoder=False))
    stand_in.note_call(layer.attention, None)
    step = Step(state, layer, x, Context(packing, CAUSAL if causal else WHOLE, options["bias"]), module.training)
    return step._replace(is_length_first=not layer.attention.batch_first)


def _on_nested(module: Any, src: Tensor) -> Tensor | str:
    """In inference, PyTorch's encoder hands its layers only the real tokens, and puts zeros at the padding itself."""
    x, lengths = src.to_padded_tensor(0.0), [len(sample) for sample in src.unbind()]
    if isinstance(step := _step(module, x), str):
        return step
    real = torch.arange(x.shape[1], device=x.device) < torch.tensor(lengths, device=x.device)[:, None]
    context = Context(Packing(len(x), x.shape[1], real, False))
    if isinstance(out := run_step(step._replace(context=context)), str):
        return out
    return torch.nested.as_nested_tensor([sample[:length] for sample, length in zip(out, lengths, strict=True)])


def fast_layer(base: Any) -> dict[str, Any]:
    patch = with_fast_path(base, _step)

    @functools.wraps(base.forward)
    def forward(
        module: Any, src: Any, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
    ) -> Any:
        is_nested = type(src) is Tensor and src.is_nested and src.dim() == 3 and devices.can_read(src)
        is_unmasked = src_mask is None and src_key_padding_mask is None and not is_causal
        if is_nested and is_unmasked and _may_take_shortcut(module, module.self_attn) and not src.requires_grad:
            found = stand_in.observer_refusal() or _on_nested(module, src)
            stand_in.note_call(module, found if isinstance(found, str) else None)
            return base.forward(module, src) if isinstance(found, str) else found
        return patch["forward"](module, src, src_mask, src_key_padding_mask, is_causal)

    return patch | {"forward": forward}


def _block_step(module: Any, x: Any = None, *args: Any, **kwargs: Any) -> Step | str:
    if reason := input_refusal(x):
        return reason
    if any(option is not None and option is not False for option in (*args, *kwargs.values())):
        return "it was given a mask or another option"
    state = vetted(module)
    if isinstance(layer := state.layer(_ordinary, False), str):
        return layer
    return Step(state, layer, x, Context(Packing(len(x), x.shape[1], None, False)), module.training)


def fast_block(base: Any) -> dict[str, Any]:
    """For timm's."""
    return with_fast_path(base, _block_step)


def _calls_sdpa(function: Any, depth: int = 2) -> bool:
    """By name, itself or through the plain functions that it names."""
    if not isinstance(function, types.FunctionType) or function.__globals__.get("__name__", "").startswith("torch."):
        return False
    codes, names = [function.__code__], set[str]()
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        names.update(code.co_names)
    named = [getattr(function, "__wrapped__", None), *(function.__globals__.get(name) for name in names)]
    if not _SDPA_NAMES.isdisjoint(names) or any(value is SDPA for value in named):
        return True
    return depth > 0 and any(_calls_sdpa(value, depth - 1) for value in named)


@functools.cache
def sdpa_methods(kind: type) -> list[str]:
    members = {name: value for ancestor in reversed(kind.__mro__) for name, value in vars(ancestor).items()}
    unbound = {name for name, value in members.items() if _calls_sdpa(getattr(value, "__func__", None))}
    return [
        name
        for name, value in members.items()
        if name != "__init__"
        and isinstance(value, types.FunctionType)
        # A static method has no module to speak for, so its callers are watched.
        and (_calls_sdpa(value) or not unbound.isdisjoint(value.__code__.co_names))
    ]


def has_sdpa_processor(module: nn.Module) -> bool:
    """In diffusers, an attention module holds the weights, and its `processor` computes."""
    processor = getattr(module, "processor", None)
    return callable(processor) and _calls_sdpa(type(processor).__call__)


def _watched(base: type, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(base, name))
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        method = getattr(base, name)  # the class may have been patched since
        if reason := stand_in.observer_refusal():
            stand_in.note_call(module, reason)
            return method(module, *args, **kwargs)
        with stand_in.RedirectSdpa(module):
            return method(module, *args, **kwargs)

    return call


def sdpa_caller(base: type) -> dict[str, Any]:
    """Only the methods that call it are watched: watching costs 3 us on every operation, and checkpointing may run one
    of them again without the `forward` around it."""
    return {name: _watched(base, name) for name in sdpa_methods(base)}


def processor_caller(base: Any) -> dict[str, Any]:
    return {"forward": _watched(base, "forward")}
