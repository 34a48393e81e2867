"""NumPy arrays on a device. A copy from the host waits for the device, so equal values are copied only once."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import private

_COPIES_KEPT, _LARGEST_KEPT = 256, 1 << 20  # the second in bytes
_copies: OrderedDict[tuple[Any, ...], Tensor] = OrderedDict()  # the one that was used last comes last
_captured: dict[int, Tensor] = {}  # a CUDA graph reads their memory whenever it is replayed


def copied(array: Any, device: torch.device) -> Tensor:
    return torch.from_numpy(array.copy()).to(device)  # NumPy's copy is writable, and has no negative strides


def copied_once(array: Any, device: torch.device) -> Tensor:
    """Calls share the result, so it must not be changed."""
    if array.nbytes > _LARGEST_KEPT:
        return copied(array, device)
    key = array.tobytes(), array.dtype, array.shape, device
    if (copy := _copies.pop(key, None)) is None:
        with torch.inference_mode(False):  # a later call may need gradients
            copy = copied(array, device)
        if type(copy) is not Tensor or private.is_wrapper(copy):  # it belongs to a tracer or a transform
            return copy
    _copies[key] = copy
    if len(_copies) > _COPIES_KEPT:
        _copies.popitem(last=False)
    if copy.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured[id(copy)] = copy
    return copy
