"""Whether a layer is, right now, exactly what its family's description says. If not, it takes the ordinary path."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.storage import PLAIN_TYPES
from heedful._frameworks.transformers import implementation_of
from heedful._models.encoder import with_pytorch
from heedful._models.families import NOT_PLAIN, Affine, Layer, Undescribed, family_of
from heedful._models.packing import Packing
from heedful._models.patches import original_class, patch_of
from heedful._ops import stand_in

Ordinary = Callable[[nn.Module, Tensor, bool], Tensor]  # the layer's own result without padding; the flag is `causal`
_LINEARS = nn.Linear, NonDynamicallyQuantizableLinear, Affine
_FLAG_TYPES = bool, int, str, type(None)
_verdicts: dict[tuple[Any, ...], str | None] = {}


def _is_ours(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("heedful.")


def _has_hooks(module: nn.Module) -> bool:
    if private.has_backward_hooks(module):
        return True
    if not all(map(_is_ours, private.pre_hooks_of(module).values())):
        return True
    return stand_in.has_hooks_on_output(module)


def _parts(module: nn.Module, found: list[nn.Module]) -> list[nn.Module]:
    """`modules()`, several times faster."""
    found.append(module)
    for child in private.children_of(module).values():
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


def _twin_in_eval(module: nn.Module) -> Any:
    """The same weights in modules of their own, with no patch or hook, so that no other thread can see a trial."""
    children = {
        name: None if child is None else _twin_in_eval(child) for name, child in private.children_of(module).items()
    }
    twin = private.twin_without_hooks(module, original_class(module), children)
    twin.training = False
    return twin


def _first_verdict(module: nn.Module, parts: list[nn.Module], ordinary: Ordinary, causal: bool) -> str | None:
    for part in parts:
        kind: Any = original_class(part)
        if not _is_stock(kind.forward) or (part is not module and patch_of(part) and kind is not nn.MultiheadAttention):
            return f"its {kind.__name__} is not the library's own"
        if part.training and isinstance(part, private.Dropout) and kind is not nn.Dropout:  # no trial would show that
            return f"its {kind.__name__} is not plain dropout"

    # A new release may compute something else under the same names.
    twin, family = _twin_in_eval(module), family_of(module)
    assert family is not None
    layer = family(twin)
    weight = layer.qkvo[0].weight
    x = torch.randn(2, 5, weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(weight)
    try:
        with torch.no_grad(), arrays.exact_arithmetic(x):
            expected, found = (
                ordinary(twin, x, causal),
                with_pytorch(layer, x, Packing(2, 5, None, causal), None, False),
            )
            same = (found - expected).abs().max() <= (1e-4 if x.dtype.itemsize > 2 else 5e-2) * expected.abs().max()
    except Exception as error:
        return f"a trial run failed: {error}"
    return None if same else "it computes something other than its family's layer"


def _state_refusal(module: nn.Module, parts: list[nn.Module]) -> str | None:
    if private.has_global_hooks() or any(map(_has_hooks, parts[1:])):
        return "a module in it has hooks"
    for part in parts:
        if part.training != module.training:
            return "only some of it is in training mode"
        if not _methods(original_class(part)).isdisjoint(vars(part)):
            return f"a method of its {type(part).__name__} has been replaced"
        for weight in private.own_parameters(part).values():
            if weight is not None and (type(weight) not in PLAIN_TYPES or weight.layout is not torch.strided):
                return NOT_PLAIN
    return None


def memory_refusal(module: nn.Module) -> str | None:
    """Too slow for every call: there, the kernels check what they read, and PyTorch's products take the rest."""
    return None if all(map(arrays.holds_its_values, module.parameters())) else NOT_PLAIN


def _projection_refusal(layer: Layer) -> str | None:
    for linear in (*layer.qkvo, *layer.mlp[::2], *([] if layer.gate is None else [layer.gate])):
        if type(linear) not in _LINEARS:
            return f"a projection of it is a {type(linear).__module__}.{type(linear).__name__}, not a plain nn.Linear"
    return None


def _arithmetic_refusal(layer: Layer) -> str | None:
    weight = layer.qkvo[0].weight
    if weight.is_meta:
        return "its weights have no values"
    if layer.clamps_float16 and weight.dtype == torch.float16:
        return "it clamps its float16 activations"
    if any(len(getattr(norm, "normalized_shape", ())) > 1 for norm in layer.norms):
        return "a norm of it spans several tokens"
    for rate in layer.dropouts:
        if reason := stand_in.dropout_refusal(rate):
            return reason
    return stand_in.tensor_refusal(weight) or stand_in.head_refusal(layer.head_dim)


def described(module: nn.Module) -> Layer | str:
    """The layer's description, or the reason why it has none."""
    family = family_of(module)
    if family is None:
        return "it is a decoder's"
    try:
        layer = family(module)
    except Undescribed as reason:
        return str(reason)
    except AttributeError as error:
        return f"it is not built as its family is: its {type(error.obj).__name__} has no `{error.name}`"
    return (
        _projection_refusal(layer) or _state_refusal(module, _parts(module, [])) or _arithmetic_refusal(layer) or layer
    )


def trial_refusal(module: nn.Module, layer: Layer, ordinary: Ordinary, causal: bool) -> str | None:
    """Why the description is not to be trusted. Layers alike in their classes and flags share one trial."""
    parts = _parts(module, [])
    forwards = [original_class(part).forward for part in parts]  # type: ignore[attr-defined]
    flags = [
        value
        for part in parts
        if private.children_of(part)
        for value in vars(part).values()
        if type(value) in _FLAG_TYPES
    ]
    activation = None if isinstance(layer.mlp[1], nn.Module) else layer.mlp[1]
    implementation = implementation_of(getattr(layer.attention, "config", None))
    dtypes = [weight.dtype for part in parts for weight in private.own_parameters(part).values() if weight is not None]
    key = (*map(type, parts), *forwards, *flags, *dtypes, activation, implementation, causal)
    if key not in _verdicts:
        if reason := memory_refusal(module):
            return reason
        verdict = _first_verdict(module, parts, ordinary, causal)
        if not all(x.detach().isfinite().all() for x in module.parameters()):
            return verdict  # NaN weights fail any trial, so that is not held against other layers
        _verdicts[key] = verdict
    return _verdicts[key]


def input_refusal(x: Any) -> str | None:
    """The fast path takes a dense, non-empty (batch, length, dim) tensor, which nothing is tracing or transforming."""
    if arrays.is_compiling():
        return "it was being compiled"
    if reason := stand_in.observer_refusal() or stand_in.tensor_refusal(x):
        return reason
    return None if x.ndim == 3 and arrays.holds_its_values(x) else "its input is not a dense batch of sequences"
