"""Whether a layer is, right now, exactly what its family's description says. If not, it takes the ordinary path."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from heedful._frameworks.torch import arrays
from heedful._models.encoder import with_pytorch
from heedful._models.families import Affine, Layer, family_of
from heedful._models.packing import Packing
from heedful._models.patches import original_class, patch_of

Ordinary = Callable[[nn.Module, Tensor], Tensor]  # the layer's own result for an input without padding
_LINEARS = nn.Linear, NonDynamicallyQuantizableLinear, Affine
_verdicts: dict[tuple[Any, ...], str | None] = {}


def _has_hooks(module: nn.Module) -> bool:
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    # Transformers leaves its own on for good; the caller knows whether they are collecting anything.
    return any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in module._forward_hooks.values())


def _parts(module: nn.Module, found: list[nn.Module]) -> list[nn.Module]:
    """`modules()`, several times faster."""
    found.append(module)
    for child in module._modules.values():
        if child is not None:
            _parts(child, found)
    return found


@functools.cache
def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if inspect.isfunction(getattr(kind, name, None)))


def _is_stock(function: Any) -> bool:
    """It is a library's own: its code says so, whatever `functools.wraps` has copied onto it."""
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith(("torch.nn.", "transformers.")):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def _first_verdict(module: nn.Module, parts: list[nn.Module], layer: Layer, ordinary: Ordinary) -> str | None:
    for part in parts:
        kind: Any = original_class(part)
        if not _is_stock(kind.forward) or (part is not module and patch_of(part) and kind is not nn.MultiheadAttention):
            return f"its {kind.__name__} is not the library's own"
    if not all(type(linear) in _LINEARS for linear in (*layer.qkvo, *layer.mlp[::2], layer.gate or layer.mlp[0])):
        return "its projections are not plain nn.Linear layers"

    # A new release may compute something else under the same names.
    weight, training = layer.qkvo[0].weight, module.training
    x = torch.randn(2, 5, weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(weight)
    try:
        with torch.no_grad(), arrays.exact_arithmetic(x):
            module.train(False)
            expected, found = ordinary(module, x), with_pytorch(layer, x, Packing(2, 5, None, False), None, False)
            same = (found - expected).abs().max() <= (1e-4 if x.dtype.itemsize > 2 else 5e-2) * expected.abs().max()
    except Exception as error:
        return f"a trial run failed: {error}"
    finally:
        module.train(training)
    return None if same else "it computes something other than its family's layer"


def described(module: nn.Module, ordinary: Ordinary) -> Layer | str:
    """The layer's description, or the reason why it has none."""
    parts, family = _parts(module, []), family_of(module)
    if registry._global_forward_hooks or registry._global_forward_pre_hooks or any(map(_has_hooks, parts[1:])):
        return "a module in it has hooks"
    for part in parts:
        if part.training != module.training:
            return "only some of it is in training mode"
        if not _methods(original_class(part)).isdisjoint(vars(part)):
            return f"a method of its {type(part).__name__} has been replaced"
        if any(
            type(weight) not in (nn.Parameter, Tensor) for weight in part._parameters.values() if weight is not None
        ):
            return "it has quantised or sharded weights"
    try:
        if family is None:
            return "it is a decoder's"
        layer = family(module)
        weight = layer.qkvo[0].weight
        if weight.is_meta or (layer.clamps_float16 and weight.dtype == torch.float16):
            return "its weights have no values" if weight.is_meta else "it clamps its float16 activations"
        if any(len(getattr(norm, "normalized_shape", ())) > 1 for norm in layer.norms):
            return "a norm of it spans several tokens"
    except AttributeError as error:
        return f"it is not built as its family is ({error})"
    forwards = [original_class(part).forward for part in parts]  # type: ignore[attr-defined]
    activation = None if isinstance(layer.mlp[1], nn.Module) else layer.mlp[1]
    key = (*map(type, parts), *forwards, activation, weight.dtype, getattr(parts[1], "add_zero_attn", None))
    if key not in _verdicts:
        verdict = _first_verdict(module, parts, layer, ordinary)
        if not all(weight.isfinite().all() for weight in module.parameters()):  # that says nothing of the class
            return verdict or layer
        _verdicts[key] = verdict
    return _verdicts[key] or layer


def is_plain_input(x: Any) -> bool:
    """A dense, non-empty (batch, length, dim) tensor, which nothing is tracing or transforming."""
    if arrays.is_traced() or arrays.under_forward_mode() or not isinstance(x, Tensor):
        return False
    return arrays.holds_its_values(x) and not x.is_nested and x.ndim == 3 and x.numel() > 0
