"""Recording a recurrent layer. The kernels update its part of a cache in place, as the model's own code does."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from heedful._core.qkv import LARGEST_HEAD
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._models.recording.arguments import Arguments
from heedful._models.recording.attention import distinct_heads
from heedful._models.recording.lengths import BATCH, THREAD, TOKENS, Unrecordable
from heedful._models.recording.operators import POINTWISE
from heedful._models.recording.rows import new_row
from heedful._models.recording.sides import Misfit
from heedful._models.recording.symbols import Symbol, is_readable, of_row
from heedful._models.running.slots import Slot, settle
from heedful._models.transformers import caches
from heedful._models.transformers.stock import are_stock
from heedful._ops.transformer.spec import CONVOLUTION, DELTA_RULE, Convolution, DeltaRule

# A layer with other attributes is of another release, or is recording its past for assisted decoding.
_ATTRIBUTES = {
    *("number_of_states", "conv_states", "recurrent_states", "conv_kernel_size", "has_previous_state", "record_past"),
    *("is_conv_states_initialized", "is_recurrent_states_initialized", "cumulative_length_linear", "device", "dtype"),
}


def _plain_layer(cache: Any, index: int) -> Any:
    if reason := caches.refusal(cache):
        raise Misfit(reason)
    layer = cache.layers[index] if index < len(cache.layers) else None
    kind: Any = type(layer)
    is_plain = kind is vars(cache_utils).get("LinearAttentionLayer") and vars(layer).keys() == _ATTRIBUTES
    if not (is_plain and not layer.record_past and are_stock(kind.update_conv_state, kind.update_recurrent_state)):  # type: ignore[union-attr]
        raise Misfit("its cache lacks a plain layer for it, or records its past")
    settle(layer)
    return layer


def _advance(layer: Any, tokens: int) -> None:
    layer.has_previous_state[0] = True
    layer.cumulative_length_linear.add_(tokens)


class State(NamedTuple):
    """It stands for one of the two states in a layer of the cache."""

    find: Any  # the cache, among a call's arguments
    layer: int

    def enter(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> str:
        """Have each call find it. `name` is the layer's attribute, and `shape` is for one sample."""
        reserve = functools.partial(self._reserve, name, shape, dtype)
        if name in THREAD.recorder.states:
            raise Unrecordable("has two states of one kind")
        THREAD.recorder.states[name] = arrays.DTYPE_NAMES[dtype], 1 + len(shape), reserve
        return name

    def _reserve(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, arguments: Arguments) -> Slot:
        layer, shape = _plain_layer(self.find(arguments.leaves), self.layer), (arguments.batch, *shape)
        if not getattr(layer, f"is_{name}_initialized")[0]:
            layer.lazy_initialization(**{name: torch.empty(shape, dtype=dtype, device="cpu")})
        x = getattr(layer, name)[0]
        if not (is_cpu_memory(x) and x.is_contiguous() and (x.shape, x.dtype) == (shape, dtype)) or x.requires_grad:
            raise Misfit("its cache holds states of another shape or kind")
        if not layer.has_previous_state[0]:  # an interrupted call may have written to it
            x.zero_()
        advance = functools.partial(_advance, layer) if name == "conv_states" else None
        return Slot(TENSORS.place_of(x), x, advance=advance, owner=id(layer))


class _NewState(NamedTuple):
    continues: State | None
    shape: tuple[int, ...]


class RecordedStates:
    """A part of the stand-in for a cache."""

    find: Any
    answer: Any

    def _state(self, layer_idx: int, state_idx: int) -> State:
        if state_idx:
            raise Unrecordable("has several states of one kind")
        return State(self.find, layer_idx)

    def has_previous_state(self, layer_idx: int, state_idx: int = 0) -> bool:
        self._state(layer_idx, state_idx)
        return self.answer(lambda cache: _plain_layer(cache, layer_idx).has_previous_state[0])

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> State | None:
        return self._state(layer_idx, state_idx) if self.has_previous_state(layer_idx) else None

    get_recurrent_state = get_conv_state

    def is_recording_past(self, layer_idx: int) -> bool:
        return False  # or the cache is refused

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The launch does that."""

    def update_conv_state(self, x: Symbol, layer_idx: int, state_idx: int = 0, conv_kernel_size: int = 0) -> Symbol:
        """Its result has the earlier tokens too, so only a convolution may read it."""
        with THREAD.recorder.paused():
            joined = of_row(x.row, x.dtype)
        joined.known_row, joined.continues_cache = None, (x, self._state(layer_idx, state_idx), conv_kernel_size)
        return joined

    def update_recurrent_state(self, state: Any, layer_idx: int, state_idx: int = 0) -> None:
        own = self._state(layer_idx, state_idx)
        if type(state) is not _NewState or state.continues != self.get_recurrent_state(layer_idx):
            raise Unrecordable("keeps a state that is not its delta rule's")
        own.enter("recurrent_states", state.shape, torch.float32)


def _of_each_token(x: Symbol, rank: int, token_dim: int = 1) -> Any:
    if x.ndim != rank or x.row.axes != {BATCH: (0, 1), TOKENS: (token_dim, 1)} or x.shape[token_dim] != TOKENS:
        raise Unrecordable("runs a recurrence along another axis than its tokens'")
    return x.row.cells


def convolution(
    hidden_states: Symbol, weight: Tensor, bias: Any, activation: Any, dilation: int = 1, conv_state: Any = None
) -> Symbol:
    recorder, x, width = THREAD.recorder, hidden_states, weight.shape[-1]
    if x.continues_cache:
        x, conv_state, width = x.continues_cache
    view, features = recorder.symbol_for(weight).view_of_weight, x.shape[1]
    is_plain = view and view.tensor.is_contiguous() and is_readable(view) and weight.shape == (features, width)
    if not is_plain or dilation != 1 or not (conv_state is None or type(conv_state) is State):
        raise Unrecordable("has a convolution that the kernels do not take")
    past = conv_state and conv_state.enter("conv_states", (features, width), x.dtype)
    spec = Convolution(recorder.array_for(view), width, past)
    out = new_row(CONVOLUTION, (1, features, 1), x.row.axes, [_of_each_token(x, 3, 2)], spec)
    out = out if bias is None else out + recorder.symbol_for(bias).row.reshaped([-1, 1])
    return of_row(POINTWISE["silu"](out) if activation else out, x.dtype)


def delta_rule(
    query: Symbol,
    key: Symbol,
    value: Symbol,
    g: Symbol,
    beta: Symbol,
    initial_state: Any,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    chunk_size: int = 0,
) -> tuple[Symbol, Any]:
    (key_heads, key_dim), (heads, value_dim) = query.shape[2:], value.shape[2:]
    is_plain = key.shape == query.shape and value.shape[:3] == g.shape == beta.shape and heads % key_heads == 0
    if not is_plain or max(key_dim, value_dim) > LARGEST_HEAD or (initial_state and not output_final_state):
        raise Unrecordable("has a delta rule that the kernels do not take in a layer")
    q, k = distinct_heads(_of_each_token(query, 4)[0, 0], _of_each_token(key, 4)[0, 0])
    state = "recurrent_states" if output_final_state else None
    spec = DeltaRule(len(q), heads, key_dim, value_dim, bool(use_qk_l2norm_in_kernel), state)
    operands = q, k, _of_each_token(value, 4), _of_each_token(beta, 3), _of_each_token(g, 3)
    out = new_row(DELTA_RULE, (1, 1, heads, value_dim), value.row.axes, operands, spec)
    return of_row(out, query.dtype), state and _NewState(initial_state, (heads, key_dim, value_dim))


RECORDED: dict[str, Any] = {
    **dict.fromkeys(("causal_conv1d_fn", "causal_conv1d_update"), convolution),
    **dict.fromkeys(("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"), delta_rule),
}
