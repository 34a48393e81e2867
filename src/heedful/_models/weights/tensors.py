"""A weight that exists only packed. To a model's code it is a tensor of floats that cannot be changed.

Products and look-ups run on the kernels. Any other operator gets its values, unpacked for that one call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from heedful._cpu.products.formats import FORMATS
from heedful._frameworks.torch import private
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._models.weights import products
from heedful._models.weights.kinds import DTYPES
from heedful._models.weights.matrices import Packed

_SETTING_DATA, _SETTING_GRADIENTS = Tensor.data.__set__, Tensor.requires_grad.__set__  # type: ignore[attr-defined]
_CURE = (
    "call model.dequantize() first, or load the model without a HeedfulConfig and use "
    "heedful.accelerate(model, quantize=...), which keeps its originals"
)
View = Callable[[Tensor], Tensor]


def _refuse(action: str, cure: str = _CURE) -> RuntimeError:
    return RuntimeError(f"a weight that heedful has packed cannot be {action}; {cure}")


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    packed = weight.whole(False) if type(weight) is PackedWeight and weight.ndim == 2 else None
    dtype = packed and products.computing_dtype(input, weight.dtype, packed.shape, bias)
    return products.by_packed(input, packed, bias, dtype) if packed and dtype else None


def _embedding(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *rest: Any, **others: Any
) -> Any:
    packed = weight.whole(False) if type(weight) is PackedWeight and weight.ndim == 2 else None
    return packed.rows(input, weight.dtype) if packed and max_norm is None and is_indices(input) else None


def _leaves_the_cpu(*arguments: Any, **options: Any) -> bool:
    """Of `to`."""
    given = [x.device if isinstance(x, Tensor) else x for x in (*arguments[:1], options.get("device"))]
    return any(type(x) is int or (isinstance(x, str | torch.device) and torch.device(x).type != "cpu") for x in given)


def is_indices(x: Any) -> bool:
    return is_cpu_memory(x) and x.dtype in (torch.int64, torch.int32)


def _unpickled(name: str, shape: Sequence[int], memory: Tensor, dtype: torch.dtype, is_transposed: bool) -> Tensor:
    return torch.nn.Parameter(PackedWeight(Packed(FORMATS[name], shape, memory), dtype, is_transposed), False)


class PackedWeight(Tensor):
    """If it `is_transposed`, its last axes are (inputs, outputs). `views` lead from the whole weight to this tensor."""

    packed: Packed
    is_transposed: bool
    views: tuple[View, ...]

    def __new__(cls, packed: Packed, dtype: torch.dtype, is_transposed: bool, views: tuple[View, ...] = ()) -> Any:
        shape = (*packed.shape[:-2], *packed.shape[:-3:-1]) if is_transposed else packed.shape
        like = torch.empty(shape, dtype=dtype, device="meta")
        for view in views:
            like = view(like)
        made = private.without_memory(cls, like.shape, like.stride(), dtype=dtype, device="cpu")
        vars(made).update(packed=packed, is_transposed=is_transposed, views=views)
        return made

    def __init__(self, *arguments: Any) -> None:
        pass

    def whole(self, is_transposed: bool) -> Packed | None:
        """If this is all of it, and laid out so."""
        return self.packed if not self.views and self.is_transposed == is_transposed else None

    def floats(self) -> Tensor:
        found = self.packed.unpacked(self.dtype)
        found = found.mT.contiguous() if self.is_transposed else found
        for view in self.views:
            found = view(found)
        return found

    def _like(self, dtype: torch.dtype | None = None, *views: View) -> "PackedWeight":
        with torch.inference_mode(self.is_inference()):  # as PyTorch's own views are made
            return PackedWeight(self.packed, dtype or self.dtype, self.is_transposed, (*self.views, *views))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.packed.form.name}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.views:
            return self.floats().__reduce_ex__(protocol)
        packed = self.packed
        return _unpickled, (packed.form.name, packed.shape, packed.memory, self.dtype, self.is_transposed)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Nothing changes its bytes, so a copy shares them."""
        twin = self._like()
        return memo.setdefault(
            id(self), torch.nn.Parameter(twin, False) if isinstance(self, torch.nn.Parameter) else twin
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        serve = torch.compiler.disable(_served) if torch.compiler.is_dynamo_compiling() else _served
        return serve(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name, first = kwargs or {}, function.overloadpacket.__name__, args[0]
        if name == "copy_" and type(first) is type(args[1]) is cls:  # as `load_state_dict` does
            return _copied(first, args[1])
        if any(type(x) is cls for x in private.tree_leaves(private.written_arguments(function, args, kwargs))):
            raise _refuse("changed in place")
        if type(first) is cls:
            if name in ("detach", "alias") or (name == "_to_copy" and kwargs.get("dtype") in (None, *DTYPES)):
                return first._like(kwargs.get("dtype"))
            if function.is_view and name not in ("split", "split_with_sizes", "unbind"):
                return first._like(None, lambda whole: function(whole, *args[1:], **kwargs))
        args, kwargs = private.tree_map_only(cls, cls.floats, (args, kwargs))
        return function(*args, **kwargs)


def _check_use(function: Any, args: Any, kwargs: Any) -> None:
    if function is Tensor.requires_grad_ or function == _SETTING_GRADIENTS:
        if (*args[1:], *kwargs.values(), True)[0]:
            raise _refuse("trained", f"train an adapter such as LoRA on top of it, or {_CURE}")
    elif function == _SETTING_DATA and getattr(args[0], "packed", 0) is not getattr(args[1], "packed", 1):
        raise _refuse("given other data")
    elif function is Tensor.cuda or (function is Tensor.to and _leaves_the_cpu(*args[1:], **kwargs)):
        raise _refuse("moved off the CPU")


def _served(function: Any, args: Any, kwargs: Any) -> Any:
    on_kernels = _linear if function is private.LINEAR else _embedding if function is functional.embedding else None
    if on_kernels and (found := on_kernels(*args, **kwargs)) is not None:
        return found
    if function is Tensor.share_memory_:
        args[0].packed.memory.share_memory_()
        return args[0]
    _check_use(function, args, kwargs)
    with private.without_subclasses():
        return private.as_called(function)(*args, **kwargs)


def _copied(target: PackedWeight, source: PackedWeight) -> Tensor:
    """Only its own bytes may be loaded into it, since its copies and a mapped file may share them."""
    is_same = target.packed.form == source.packed.form and torch.equal(target.packed.memory, source.packed.memory)
    if not is_same:
        raise _refuse("changed in place", "load a state_dict with assign=True")
    return target
