"""The way from `attention`'s entry to `decoding.py`. Importing this imports neither PyTorch nor Triton."""

import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def _decoder_on(device: Any) -> Callable[..., Any] | None:
    from heedful._gpu import devices

    if devices.refusal(device.type, device.index):
        return None
    from heedful._ops.attention.triton.decoding import attend_as_before

    return attend_as_before


def _is_never_for_sdpa(options: dict[str, Any]) -> bool:
    """Whether SDPA gets any other decoding step depends on its strides and its number of keys."""
    window = options.get("window")
    has_left_side = type(window) is tuple and len(window) == 2 and window[0] is not None
    return has_left_side or options.get("key_mask") is not None or options.get("softcap") is not None


def decode_on_gpu(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The output, or None if this call must take the ordinary way."""
    decoder = _decoder_on(arguments[0].device) if _is_never_for_sdpa(options) else None
    return decoder(arguments, options) if decoder else None
