"""A recurrent layer's part of a Transformers cache. The kernels update it in place, as the model's own code does."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._models.binding import BoundLayer
from heedful._models.caches import Slot, slot_of
from heedful._models.vetting import are_stock

# A layer with other attributes is of another release, or is recording its past for assisted decoding.
_ATTRIBUTES = {
    *("number_of_states", "conv_states", "recurrent_states", "conv_kernel_size", "has_previous_state", "record_past"),
    *("is_conv_states_initialized", "is_recurrent_states_initialized", "cumulative_length_linear", "device", "dtype"),
}


def _is_plain(layer: Any) -> bool:
    kind: Any = type(layer)
    is_stock_class = kind is vars(cache_utils).get("LinearAttentionLayer")
    if not is_stock_class or vars(layer).keys() != _ATTRIBUTES:
        return False
    return not layer.record_past and are_stock(kind.update_conv_state, kind.update_recurrent_state)


def _fits(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    is_plain = is_cpu_memory(x) and x.is_contiguous() and not arrays.requires_gradient(x)
    return is_plain and x.shape == shape and x.dtype == dtype


def _advance(layer: Any, tokens: int) -> None:
    layer.has_previous_state[0] = True
    layer.cumulative_length_linear.add_(tokens)


def reserve(cache: Any, index: int, bound: BoundLayer, samples: int) -> Slot | str:
    """The convolution's last inputs and the delta rule's state, or the reason why the kernels cannot have them."""
    layers, spec = getattr(cache, "layers", ()), bound.kind.spec
    if index >= len(layers) or not _is_plain(layer := layers[index]):
        return "its cache lacks a plain layer for it, or records its past"
    assert spec.recurrent is not None
    past_shape = samples, sum(each.rows for each in spec.qkvo[:3]), spec.recurrent.width
    state_shape = samples, spec.sizes.heads, spec.recurrent.key_dim, spec.sizes.head_dim
    if not layer.is_conv_states_initialized[0]:
        layer.lazy_initialization(conv_states=torch.empty(past_shape, dtype=bound.dtype, device="cpu"))
    if not layer.is_recurrent_states_initialized[0]:
        layer.lazy_initialization(recurrent_states=torch.empty(state_shape, dtype=torch.float32, device="cpu"))
    past, state = layer.conv_states[0], layer.recurrent_states[0]
    if not (_fits(past, past_shape, bound.dtype) and _fits(state, state_shape, torch.float32)):
        return "its cache holds states of another shape or kind"
    if not layer.has_previous_state[0]:  # an interrupted call may have written to them
        past.zero_()
        state.zero_()
    return slot_of(past, state, 0, functools.partial(_advance, layer))
