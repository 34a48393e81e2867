"""Transformers' masks as structure: padding, causality and windows reach the kernel as such, never as Lq x Lk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from heedful._frameworks.torch import private
from heedful._frameworks.torch.arrays import is_compiling, is_plain_eager
from heedful._frameworks.torch.private import tree_map_only, version_of
from heedful._frameworks.transformers import window_of
from heedful._gpu import devices
from heedful._ops.stand_in import observer_refusal
from heedful.hf._implementation import stood_in_for


def _on_dense(method: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.dense(), method)(*args)


def _dtype_for(request: dict[str, Any]) -> torch.dtype:
    return torch.bool if stood_in_for(request.get("config")) == "sdpa" else request.get("dtype", torch.float32)


class MaskRule:
    """What Transformers asked a mask to be.

    Some models compute with their mask, or never call the attention interface. To them this acts as the tensor that
    their own implementation would have made, built when first touched: bool for "sdpa", and otherwise additive.
    """

    ndim, requires_grad, stands_for_tensor = 4, False, True
    shape: Any = None  # these hide a tensor's own, which would ask `__torch_function__`
    dtype: Any = None
    device: Any = None

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._dense: Tensor | None = None
        self._dense_version: int | None = None
        self._hides_nothing: bool | None = None
        self._has_empty_row: bool | None = None
        self.packing: Any = None  # kept for fused layers, which all get the same mask
        self.config = request.get("config")
        self.shape = torch.Size((request["batch_size"], 1, request["q_length"], request["kv_length"]))
        self.dtype = _dtype_for(request)
        self.device = torch.device(request.get("device", "cpu"))
        window = window_of(request["mask_function"])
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
        real = masking_utils.prepare_padding_mask(padding, count, first)[:, first : first + count]
        if is_plain_eager() and devices.can_wait_for(real.device) and real.all():
            return None  # one wait for all the layers, as in Transformers, lets them take SDPA's flash kernel
        return real.clone() if torch.is_grad_enabled() else real  # the caller may refill its own before backward

    def _may_be_edited(self) -> bool:
        if self._dense is None:
            return False
        return self._dense_version is None or version_of(self._dense) != self._dense_version

    def options(self) -> dict[str, Any]:
        """For `heedful.attention`. If the model has edited the dense form in place, that one wins."""
        if self._may_be_edited():
            return {"mask" if self.dtype == torch.bool else "bias": self._dense}
        return {**self._options}

    def hides_nothing(self) -> bool:
        """Whether that is cheap to know, and so. Every layer asks, so it is worked out once."""
        if self._hides_nothing is None:
            left, right = self._options.get("window", (0, 0))
            offset, padding = self._options.get("q_offset"), self._options.get("key_mask")
            open_ended = (
                isinstance(offset, int) and left is None and (right is None or offset + right >= self.shape[3] - 1)
            )
            self._hides_nothing = open_ended and (
                padding is None or (padding.is_cpu and devices.can_read(padding) and bool(padding.all()))
            )
        return self._hides_nothing and not self._may_be_edited()

    def has_padding(self) -> bool:
        return self._options.get("key_mask") is not None

    def has_empty_row(self) -> bool:
        """Whether some query may see no key, as left padding in a decoder does."""
        if "mask" not in self._options and self._options["key_mask"] is None:
            return False
        if not devices.can_read(self._options["mask" if "mask" in self._options else "key_mask"]):
            return True
        if self._has_empty_row is None:
            self._has_empty_row = not self._rows_with_keys().all()
        return self._has_empty_row

    def _rows_with_keys(self) -> Tensor:
        if "mask" in self._options:
            return self._options["mask"].any(-1)
        (left, right), (queries, keys) = self._options["window"], self.shape[2:]
        real_before = torch.nn.functional.pad(self._options["key_mask"].cumsum(1), (1, 0))
        position = torch.arange(queries, device=self.device) + self._options["q_offset"]
        first = torch.zeros_like(position) if left is None else (position - left).clamp(0, keys)
        end = torch.full_like(position, keys) if right is None else (position + right + 1).clamp(0, keys)
        return real_before[:, end] > real_before[:, first]

    def batch_window(self) -> Any:
        """If it is the mask of continuous batching, as it was made."""

    def _made_dense(self) -> Tensor:
        return (masking_utils.sdpa_mask if self.dtype == torch.bool else masking_utils.eager_mask)(**self._request)

    def dense(self) -> Tensor:
        if self._dense is None:
            dense = self._made_dense()
            if not (torch.compiler.is_compiling() or dense.is_inference()):  # otherwise, edits leave no trace
                self._dense_version = version_of(dense)
            self._dense = dense
        return self._dense

    def detach(self) -> "MaskRule":
        """A reentrant checkpoint does this to its arguments, and its repeat must find the same structure."""
        return self

    def contiguous(self, *args: Any, **kwargs: Any) -> Any:
        """`generate` does this to a mask that it has prepared."""
        return self.dense().contiguous(*args, **kwargs) if args or kwargs or self._may_be_edited() else self

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """It stays structure when only its device changes, as under the hooks of a `device_map`."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if target.dtype != self.dtype or "mask" in self._options or self._may_be_edited():
            return self.dense().to(*args, **kwargs)
        if target.device == self.device:
            return self
        return type(self)(
            tree_map_only(Tensor, lambda x: x.to(target.device), self._request) | {"device": target.device}
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)


for _name in "getitem", "setitem", "len", "iter", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge":
    setattr(MaskRule, f"__{_name}__", _on_dense(f"__{_name}__"))
for _name in "add", "sub", "mul", "truediv", "and", "or", "xor":
    setattr(MaskRule, f"__{_name}__", _on_dense(f"__{_name}__"))
    setattr(MaskRule, f"__r{_name}__", _on_dense(f"__r{_name}__"))


class MaskTensor(MaskRule, Tensor):  # type: ignore[misc]
    """A rule that is a tensor to everyone who asks. `torch.compile` cannot make one."""

    def __new__(cls, request: dict[str, Any]) -> "MaskTensor":
        shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
        return private.without_memory(cls, shape, dtype=_dtype_for(request), device=request.get("device", "cpu"))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.__torch_function__(function, types, args, kwargs)


def _everything(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return head == 0


def describe_mask(attention_mask: Any = None, q_offset: Any = 0, kv_offset: int = 0, **request: Any) -> Any:
    """After `accelerate`, it is None exactly where the model's own mask was, since flags then decide what is hidden.

    Chosen by name, it is never None: a model that does its own attention would take that for "nothing is hidden".
    """
    if isinstance(attention_mask, MaskRule):  # `generate` feeds a prepared mask back in
        return attention_mask
    request.setdefault("mask_function", masking_utils.causal_mask_function)
    request.update(attention_mask=attention_mask, q_offset=q_offset, kv_offset=kv_offset)
    own = stood_in_for(request.get("config"))
    if own is not None:
        own_mask = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[own]
        is_stock = own_mask is masking_utils.sdpa_mask or own_mask is masking_utils.eager_mask
        if is_compiling() or observer_refusal() or not (is_stock and private.CAN_RECORD):
            return own_mask(**request)
        # Whether a mask is left out does not depend on its pattern or its dtype, and this one costs nothing to build.
        skips = {"allow_is_causal_skip": False} if own == "eager" else {}
        if masking_utils.sdpa_mask(**{**request, **skips, "mask_function": _everything, "use_vmap": False}) is None:
            return None
    request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    if isinstance(q_offset, Tensor):  # a static cache advances its offset in place
        request["q_offset"] = q_offset.clone()
    return (
        MaskTensor(request) if private.CAN_RECORD and not (is_compiling() or observer_refusal()) else MaskRule(request)
    )
