"""Embeddings that look their rows up in a packed copy."""

import functools
from typing import Any

from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from heedful._frameworks.torch import arrays, private
from heedful._models.recording.lengths import is_recording
from heedful._models.recording.watch import followed
from heedful._models.weights.copies import packed_for
from heedful._models.weights.matrices import Packed
from heedful._models.weights.tensors import is_indices
from heedful._ops import stand_in

_PYTORCHS_FORWARD = nn.Embedding.forward


class _LookingUp(TorchFunctionMode):
    """For a subclass, which may do anything around the look-up."""

    def __init__(self, weight: Any, packed: Packed) -> None:
        super().__init__()
        self._weight, self._packed = weight, packed

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.embedding and args[1] is self._weight and is_indices(args[0]):
            return self._packed.rows(args[0], self._weight.dtype)
        return private.as_called(function)(*args, **kwargs or {})


def packed_embedding(base: Any) -> dict[str, Any]:
    @functools.wraps(base.forward)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        if is_recording():
            return followed(base.forward, module, *args, **kwargs)
        if arrays.is_compiling() or stand_in.observer_refusal() or not (packed := packed_for(module, "weight")):
            return base.forward(module, *args, **kwargs)
        if base.forward is _PYTORCHS_FORWARD and len(args) == 1 and is_indices(args[0]):
            return packed.rows(args[0], module.weight.dtype)
        with _LookingUp(module.weight, packed):
            return base.forward(module, *args, **kwargs)

    return {"forward": forward}
