"""Patches for PyTorch's own attention and encoder layer."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.storage import PLAIN_TYPES
from heedful._gpu import devices
from heedful._models.patches import original_class
from heedful._models.recording import attention as recorded
from heedful._models.recording.lengths import THREAD, Unrecordable, is_recording
from heedful._models.recording.symbols import symbol
from heedful._models.recording.watch import followed
from heedful._models.running.units import OwnCode, run_fused
from heedful._models.weights import linears
from heedful._models.weights.tensors import PackedWeight
from heedful._ops import stand_in
from heedful._ops.attention import attention

_UNUSUAL_MASKS = "its masks are not of the documented kinds and shapes, or belie `is_causal`"
_SHORTCUTS_PARTS = nn.MultiheadAttention, nn.Linear, NonDynamicallyQuantizableLinear, nn.LayerNorm, nn.Dropout
_SHORTCUTS_ACTIVATIONS = {1: (functional.relu, nn.ReLU), 2: (functional.gelu, nn.GELU)}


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
    if not all(
        type(weight) is PackedWeight or stand_in.is_plain_weight(weight) for weight in (*stored, module.out_proj.weight)
    ):
        return "its weights are not plain dense memory"
    batched, is_one_input = inputs[0].ndim == 3, inputs[0] is inputs[1] is inputs[2]
    inputs = [x[None] if not batched else x if module.batch_first else x.transpose(0, 1) for x in inputs]
    padding = padding if batched or padding is None else padding[None]
    is_bool = isinstance(mask, Tensor) and not mask.is_floating_point()  # its shortcut takes no other
    causal = _obeys_hint(mask, padding, is_bool and _may_take_shortcut(module, module)) if is_causal else False
    attend: Any = stand_in.own_attention()
    options: dict[str, Any] = {}
    if attend is None:
        found = _visibility(inputs[0], inputs[1].shape[1], module.num_heads, None if causal else mask, padding)
        if found is None or causal is None or any(len(x) != len(inputs[0]) for x in inputs):
            return _UNUSUAL_MASKS
        attend, options = attention, found | {"causal": causal, "q_offset": 0, "layout": "blhd"}
        options["precision"] = stand_in.precision_for(module)
    q, k, v = (x.unflatten(-1, (module.num_heads, -1)) for x in _project_inputs(module, inputs, is_one_input))
    dropout = module.dropout if module.training else 0.0
    out = attend(q, k, v, dropout=dropout, **options).flatten(2)
    out = out[0] if not batched else out if module.batch_first else out.transpose(0, 1)
    return linears.project(module.out_proj, "weight", out, module.out_proj.bias).contiguous()


def _recorded_terms(module: Any, mask: Any, padding: Any, is_causal: bool) -> tuple[list[Any], bool]:
    """The masks, with True for what is kept; and whether causality stands for the first."""
    if is_causal:
        first, second = (getattr(x, "side", None) for x in (mask, padding))
        is_causal = THREAD.recorder.answer(
            lambda scope: _obeys_hint(first and scope.value(first), second and scope.value(second), True)
        )
    if (
        is_causal is None
        or (padding is not None and padding.ndim != 2)
        or (mask is not None and mask.ndim not in (2, 3))
    ):
        raise Unrecordable("has masks that are not of the documented kinds and shapes, or belie `is_causal`")
    terms = [] if mask is None or is_causal else [mask.unflatten(0, (-1, module.num_heads)) if mask.ndim == 3 else mask]
    terms += [] if padding is None else [padding[:, None, None]]
    return [x if x.is_floating_point() else ~x for x in terms], is_causal


def _recorded(module: Any, inputs: list[Any], mask: Any, padding: Any, is_causal: bool) -> tuple[Any, Any]:
    """Its weights are a tensor that nothing may read."""
    recorder = THREAD.recorder
    recorder.watch.reads.names.update(("out_proj", "bias_k", "weight", "bias"))
    if reason := multihead_refusal(module):
        raise Unrecordable(f"has an attention that keeps its own code, because {reason}")
    inputs = [x if module.batch_first else x.transpose(0, 1) for x in inputs]
    separate = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    weights = module.in_proj_weight.chunk(3) if private.has_packed_projections(module) else separate
    biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    parts = zip(inputs, weights, biases, strict=True)
    q, k, v = (functional.linear(*part).unflatten(-1, (module.num_heads, -1)).transpose(1, 2) for part in parts)
    terms, is_causal = _recorded_terms(module, recorder.symbol_for(mask), recorder.symbol_for(padding), is_causal)
    recorder.draws |= module.training and module.dropout > 0
    with recorder.paused():
        sight = recorded.Sight(tuple(term.side for term in terms), is_causal, finds_padding=True)
        heads = recorded.attend(q, k, v, None, None, sight, takes_packing=True)
        weights = symbol((), q.dtype, scores=())
    out = functional.linear(heads.transpose(1, 2).flatten(2), module.out_proj.weight, module.out_proj.bias)
    return out if module.batch_first else out.transpose(0, 1), weights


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
        if is_recording():
            out, weights = _recorded(module, [query, key, value], attn_mask, key_padding_mask, is_causal)
            return out, weights if need_weights else None
        found: Tensor | str = "need_weights was True, as it is by default"
        if not need_weights:
            found = _attend_heads(module, [query, key, value], attn_mask, key_padding_mask, is_causal)
        stand_in.note_call(module, found if isinstance(found, str) else None)
        options = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        return base.forward(module, query, key, value, *options) if isinstance(found, str) else (found, None)

    return {"forward": forward}


def _does_more_than_hide(mask: Tensor) -> bool:
    return mask.is_floating_point() and (not devices.can_read(mask) or bool(mask.nan_to_num(1.0, neginf=0.0).any()))


def _check_shortcut(module: Any, masks: Sequence[Any]) -> None:
    """It reads only the weights and a flag, and takes every mask for a bool one. Its forward must mean the same."""
    recorder, parts = THREAD.recorder, [part for part in module.modules() if part not in (module, module.activation)]
    function, kind = _SHORTCUTS_ACTIVATIONS[module.activation_relu_or_gelu]
    is_flagged = module.activation is function or (
        type(module.activation) is kind and vars(module.activation).get("approximate") != "tanh"
    )
    are_stock = all(original_class(part) in _SHORTCUTS_PARTS and "forward" not in vars(part) for part in parts)
    recorder.watch.reads.names.add("activation")
    if not (is_flagged and are_stock) or not vars(module).keys().isdisjoint(vars(nn.TransformerEncoderLayer)):
        raise Unrecordable("has been changed in a way that PyTorch's inference shortcut may ignore")
    if recorder.autocast and recorder.device.type == "cpu":
        raise Unrecordable("ran under autocast, where PyTorch's inference shortcut may choose the result's dtype")
    for side in (mask.side for mask in masks if mask is not None):
        if recorder.answer(lambda scope, side=side: _does_more_than_hide(scope.value(side))):
            raise Unrecordable("has a float mask, which PyTorch's inference shortcut may take for a bool one")


def _on_nested(module: Any, own_forward: Any, src: Tensor) -> Tensor:
    """In inference, PyTorch's encoder hands its layers only the real tokens, and puts zeros at the padding itself."""
    x, lengths = src.to_padded_tensor(0.0), [len(sample) for sample in src.unbind()]
    padding = torch.arange(x.shape[1], device=x.device) >= torch.tensor(lengths, device=x.device)[:, None]
    out = run_fused(module, own_forward, (x,), {"src_key_padding_mask": padding}, keeps=False)
    return torch.nested.as_nested_tensor([sample[:length] for sample, length in zip(out, lengths, strict=True)])


def encoder_layer(base: Any) -> dict[str, Any]:
    def own_forward(
        module: Any, src: Any, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
    ) -> Any:
        if not is_recording():
            return base.forward(module, src, src_mask, src_key_padding_mask, is_causal)
        if module.activation_relu_or_gelu and module.self_attn.batch_first and not module.training:
            _check_shortcut(module, (src_mask, src_key_padding_mask))
        return followed(base.forward, module, src, src_mask, src_key_padding_mask, is_causal)

    @functools.wraps(base.forward)
    def forward(
        module: Any, src: Any, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
    ) -> Any:
        masks = {"src_mask": src_mask, "src_key_padding_mask": src_key_padding_mask, "is_causal": is_causal}
        if not (arrays.is_compiling() or is_recording()):
            is_nested = type(src) is Tensor and src.is_nested and src.dim() == 3 and devices.can_read(src)
            is_unmasked = src_mask is None and src_key_padding_mask is None and not is_causal
            with contextlib.suppress(OwnCode):
                if is_nested and is_unmasked and _may_take_shortcut(module, module.self_attn) and not src.requires_grad:
                    return _on_nested(module, own_forward, src)
                return run_fused(module, own_forward, (src,), masks)
        return own_forward(module, src, **masks)

    return {"forward": forward}
