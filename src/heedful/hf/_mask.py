"""Transformers' masks as structure: padding, causality and windows reach the kernel as such, never as Lq x Lk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

_AND = masking_utils.and_masks().__code__
_LOOK_BACK = masking_utils.sliding_window_overlay(1).__code__
_LOOK_AROUND = masking_utils.sliding_window_bidirectional_overlay(1).__code__
Sides = tuple[int | None, int | None]


def _window_of(function: Any) -> Sides | None:
    """The (left, right) that one of Transformers' mask functions keeps, or None if it is not just a window."""
    if function is masking_utils.causal_mask_function:
        return None, 0
    if function is masking_utils.bidirectional_mask_function:
        return None, None
    code = None if torch.compiler.is_compiling() else getattr(function, "__code__", None)
    if code not in (_AND, _LOOK_BACK, _LOOK_AROUND):
        return None
    captured = function.__closure__[0].cell_contents
    if code is not _AND:
        if not isinstance(captured, int) or captured < 1:
            return None
        return (captured - 1, None) if code is _LOOK_BACK else (captured, captured)
    windows = [window for window in map(_window_of, captured) if window is not None]
    if len(windows) < len(captured):
        return None
    left, right = (min((size for w in windows if (size := w[side]) is not None), default=None) for side in (0, 1))
    return left, right


def _on_dense(method: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.dense(), method)(*args)


class MaskRule:
    """What Transformers asked a mask to be.

    Some models compute with their mask, or never call the attention interface. To them this acts as the additive
    tensor that "eager" would have made, built when first touched.
    """

    ndim = 4

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._dense: Tensor | None = None
        self._hides_nothing: bool | None = None
        self.packing: Any = None  # kept for the encoder fast path, whose layers all get the same mask
        self.shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
        window = _window_of(request["mask_function"])
        self._options: dict[str, Any]
        if window is None:
            self._options = {"mask": masking_utils.sdpa_mask(**request)}
        else:
            offset = request["q_offset"] - request["kv_offset"]
            offset = offset.reshape(-1) if isinstance(offset, Tensor) else offset
            self._options = {"window": window, "q_offset": offset, "key_mask": self._key_mask()}

    def _key_mask(self) -> Tensor | None:
        padding, first, count = (self._request[name] for name in ("attention_mask", "kv_offset", "kv_length"))
        if padding is None:
            return None
        return masking_utils.prepare_padding_mask(padding, count, first)[:, first : first + count]

    def options(self) -> dict[str, Any]:
        """For `heedful.attention`. The model may have edited the dense form in place, so that one wins."""
        return {**self._options} if self._dense is None else {"bias": self._dense}

    def hides_nothing(self) -> bool:
        """Whether that is cheap to know, and so. Every layer asks, so it is worked out once."""
        if self._hides_nothing is None:
            left, right = self._options.get("window", (0, 0))
            offset, padding = self._options.get("q_offset"), self._options.get("key_mask")
            open_ended = (
                isinstance(offset, int) and left is None and (right is None or offset + right >= self.shape[3] - 1)
            )
            self._hides_nothing = open_ended and (padding is None or (padding.is_cpu and bool(padding.all())))
        return self._hides_nothing and self._dense is None

    def dense(self) -> Tensor:
        if self._dense is None:
            self._dense = masking_utils.eager_mask(**self._request)
        return self._dense

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)


for _name in "getitem", "setitem", "len", "neg", "eq", "ne", "lt", "le", "gt", "ge":
    setattr(MaskRule, f"__{_name}__", _on_dense(f"__{_name}__"))
for _name in "add", "sub", "mul", "truediv":
    setattr(MaskRule, f"__{_name}__", _on_dense(f"__{_name}__"))
    setattr(MaskRule, f"__r{_name}__", _on_dense(f"__r{_name}__"))


def describe_mask(attention_mask: Any = None, q_offset: Any = 0, kv_offset: int = 0, **request: Any) -> MaskRule:
    """Never None: a model that does its own attention would take that for "nothing is hidden"."""
    if isinstance(attention_mask, MaskRule):  # `generate` feeds a prepared mask back in
        return attention_mask
    request.setdefault("mask_function", masking_utils.causal_mask_function)
    request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False, kv_offset=kv_offset)
    # A static cache advances its offset in place.
    request.update(
        attention_mask=attention_mask, q_offset=q_offset.clone() if isinstance(q_offset, Tensor) else q_offset
    )
    return MaskRule(request)
