"""All that heedful takes from Transformers' private API. A test names whichever of these a new release lacks.

Importing this does not import Transformers.
"""

import copy
import functools
import inspect
import traceback
from types import CodeType
from typing import Any

import torch

IMPLEMENTATION_PROPERTY = "_attn_implementation"
IMPLEMENTATION = "_attn_implementation_internal"  # in a config; the property would set it in sub-configs too
Sides = tuple[int | None, int | None]


def implementation_of(config: Any) -> Any:
    """The name of its attention; None for anything but a config."""
    return getattr(config, IMPLEMENTATION_PROPERTY, None)


def with_implementation(config: Any, name: str) -> Any:
    """A copy of the config."""
    twin = copy.copy(config)
    setattr(twin, IMPLEMENTATION, name)
    return twin


def uses_attention_interface(model: Any) -> bool:
    return model._can_set_attn_implementation()


def supports_sdpa(model_class: Any) -> bool:
    return model_class._supports_sdpa


def has_model_for(auto_class: Any, config: Any) -> bool:
    return type(config) in auto_class._model_mapping


def t5_buckets(attention: Any, offsets: torch.Tensor) -> torch.Tensor:
    sizes = attention.relative_attention_num_buckets, attention.relative_attention_max_distance
    return attention._relative_position_bucket(offsets, not attention.is_decoder, *sizes)


def is_collecting_hook(hook: Any) -> bool:
    """Transformers leaves these on for good. `collected_outputs` tells whether they are collecting anything."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def collected_outputs() -> Any:
    """The names of those that the running model was asked for, such as "hidden_states"."""
    from transformers.utils import output_capturing

    return output_capturing._active_collector.get() or ()


def is_generating() -> bool:
    """This thread is inside `generate`."""
    from transformers import GenerationMixin

    code = inspect.unwrap(GenerationMixin.generate).__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


@functools.cache
def _mask_codes() -> tuple[CodeType, CodeType, CodeType]:
    from transformers import masking_utils as masks

    functions = masks.and_masks(), masks.sliding_window_overlay(1), masks.sliding_window_bidirectional_overlay(1)
    return functions[0].__code__, functions[1].__code__, functions[2].__code__


def window_of(mask_function: Any) -> Sides | None:
    """The (left, right) that one of Transformers' mask functions keeps, or None if it is not just a window.

    This reads closures, because the public interface cannot tell: its `local_size` is the same for a window and for
    chunks, and says nothing of the packed sequences that may have been folded into the function.
    """
    from transformers import masking_utils

    if mask_function is masking_utils.causal_mask_function:
        return None, 0
    if mask_function is masking_utils.bidirectional_mask_function:
        return None, None
    if torch.compiler.is_compiling() or getattr(mask_function, "__code__", None) not in _mask_codes():
        return None
    (both, look_back, _), code = _mask_codes(), mask_function.__code__
    captured = mask_function.__closure__[0].cell_contents
    if code is not both:
        if not isinstance(captured, int) or captured < 1:
            return None
        return (captured - 1, None) if code is look_back else (captured, captured)
    windows = [window for window in map(window_of, captured) if window is not None]
    if len(windows) < len(captured):
        return None
    left, right = (min((size for w in windows if (size := w[side]) is not None), default=None) for side in (0, 1))
    return left, right
