"""Whether a layer is, right now, exactly what its family's description says. If not, it takes the ordinary path."""

import functools
import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.storage import PLAIN_TYPES
from heedful._frameworks.transformers import implementation_of
from heedful._gpu import devices
from heedful._models.families import Family, family_of
from heedful._models.layer import NOT_PLAIN, Layer, Undescribed
from heedful._models.packing import CAUSAL, WHOLE
from heedful._models.patches import memory_of, original_class
from heedful._models.snapshot import Snapshot
from heedful._models.trials import Findings, Ordinary, try_layer
from heedful._ops import stand_in

_LINEARS = nn.Linear, NonDynamicallyQuantizableLinear, nn.MultiheadAttention
_LIBRARIES = (
    "torch.nn.",
    "transformers.",
    "sentence_transformers.",
    "kernels.",
    "timm.",
    "peft.",
)  # Transformers marks some classes through `kernels`
_FLAG_TYPES = bool, int, float, str, type(None)
_kinds: dict[tuple[Any, ...], object] = {}
_findings: dict[tuple[Any, ...], Findings | str] = {}


def _is_ours(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("heedful.")


def has_hooks(module: nn.Module) -> bool:
    if private.has_backward_hooks(module):
        return True
    if not all(map(_is_ours, private.pre_hooks_of(module).values())):
        return True
    return stand_in.has_hooks_on_output(module)


@functools.cache
def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if inspect.isfunction(getattr(kind, name, None)))


def is_stock(function: Any) -> bool:
    """It is a library's own: its code says so, whatever `functools.wraps` has copied onto it."""
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


@functools.cache
def are_stock(*functions: Any) -> bool:
    return all(map(is_stock, functions))


def is_stock_class(kind: Any) -> bool:
    """Its `forward` too, as it is now."""
    return kind.__module__.startswith(_LIBRARIES) and is_stock(vars(kind).get("_heedful_base", kind).forward)


def _part_refusal(module: nn.Module, part: nn.Module) -> str | None:
    kind: Any = original_class(part)
    if part is not module and has_hooks(part):
        return "a module in it has hooks"
    if part.training != module.training:
        return "only some of it is in training mode"
    if not _methods(kind).isdisjoint(vars(part)):
        return f"a method of its {type(part).__name__} has been replaced"
    if not is_stock(kind.forward):
        return f"its {kind.__name__} is not the library's own"
    if part.training and isinstance(part, private.Dropout) and kind is not nn.Dropout:
        return f"its {kind.__name__} is not plain dropout"
    for weight in private.own_parameters(part).values():
        if weight is not None and (type(weight) not in PLAIN_TYPES or weight.layout is not torch.strided):
            return NOT_PLAIN
    return None


def _is_lora(module: nn.Module) -> bool:
    """peft's, which treats each token apart. Its kinds that do not are told of each batch through hooks."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear") and original_class(
        module.get_submodule("base_layer")
    ) in _LINEARS


def _description_refusal(module: nn.Module, layer: Layer) -> str | None:
    for projection in layer.projections:
        kind = original_class(projection.module)
        if not (kind in _LINEARS or projection.is_transposed or _is_lora(projection.module)):
            return f"a projection of it is a {kind.__module__}.{kind.__name__}, not a plain nn.Linear"
    described = {*map(id, layer.weights()), id(getattr(layer.attention, "favor_projection", None))}
    if others := [name for name, x in (*module.named_parameters(), *module.named_buffers()) if id(x) not in described]:
        return f"it has `{others[0]}`, which its family's layer lacks"
    if any(len(getattr(norm, "normalized_shape", ())) > 1 for norm in layer.norms):
        return "a norm of it spans several tokens"
    for rate in layer.dropouts:
        if reason := stand_in.dropout_refusal(rate):
            return reason
    return stand_in.head_refusal(layer.head_dim)


def _described(module: nn.Module, family: Family | None, parts: list[nn.Module]) -> Layer | str:
    if family is None:
        return "it is no longer built as a layer of its family is"
    try:
        layer = family(module)
    except Undescribed as reason:
        return str(reason)
    refusals = (_part_refusal(module, part) for part in parts)
    return _description_refusal(module, layer) or next(filter(None, refusals), None) or layer


class Vetted:
    """A layer as it is now. It lasts until anything about the layer's modules changes."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._parts, self._family = module, list(module.modules()), family_of(module)
        self.snapshot = Snapshot(self._parts)
        self.description: Any = _described(module, self._family, self._parts)  # a Layer, not yet tried; or a reason
        self.attention: Any = None if isinstance(self.description, str) else self.description.attention
        self.config = getattr(self.attention, "config", None)
        self._tried: dict[tuple[Any, ...], Layer | str] = {}
        self.fused: dict[bool, Any] = {}  # its BoundLayers, without and with int8

    @functools.cached_property
    def kind(self) -> object:
        """Layers that differ only in their weights' values have the same object here, and share one trial."""
        classes: list[Any] = list(map(original_class, self._parts))
        attributes = [item for part in self._parts for item in vars(part).items()]
        flags = [(name, x) for name, x in attributes if type(x) in _FLAG_TYPES and name != "layer_idx"]
        functions = [(name, x) for name, x in attributes if inspect.isroutine(x)]
        shapes = [x.shape for x in self._module.parameters()]
        return _kinds.setdefault((*classes, *(kind.forward for kind in classes), *flags, *functions, *shapes), object())

    @functools.cached_property
    def classes(self) -> frozenset[type]:
        return frozenset(map(original_class, self._parts))

    def layer(self, ordinary: Ordinary, is_causal: bool) -> Layer | str:
        """Its description, once a trial has borne that out; or the reason why it takes the ordinary path."""
        layer, module = self.description, self._module
        if isinstance(layer, str):
            return layer
        if private.has_global_hooks():
            return "a module in it has hooks"
        if layer.is_decoder and module.training:
            return "it is a decoder's layer in training mode"
        # PyTorch hides its attention's dropout from a trial, and its own layer is known.
        training = module.training and not isinstance(module, nn.TransformerEncoderLayer)
        is_causal |= layer.is_decoder
        mode = is_causal, training, implementation_of(self.config)
        if mode not in self._tried:
            assert self._family is not None
            key = self.kind, *mode
            if key not in _findings:
                _findings[key] = try_layer(module, self._family, ordinary, CAUSAL if is_causal else WHOLE, training)
            found = _findings[key]
            self._tried[mode] = found if isinstance(found, str) else layer._replace(**found._asdict())
        return self._tried[mode]


def vetted(module: nn.Module) -> Vetted:
    memory = memory_of(module)
    if "vetted" not in memory or not memory["vetted"].snapshot.holds():
        memory["vetted"] = Vetted(module)
    return memory["vetted"]


def weights_refusal(layer: Layer) -> str | None:
    """About what its weights hold, which may change at any time."""
    weights = [projection.weight for projection in layer.projections]
    if weights[0].is_meta:
        return "its weights have no values"
    if layer.clamps_float16 and weights[0].dtype == torch.float16:
        return "it clamps its float16 activations"
    if any(weight.dtype != weights[0].dtype for weight in weights):
        return "its projections differ in dtype"
    return stand_in.tensor_refusal(weights[0])


def input_refusal(x: Any) -> str | None:
    """The fast path takes a dense, non-empty (batch, length, dim) tensor, which nothing is tracing or transforming."""
    if arrays.is_compiling():
        return "it was being compiled"
    if reason := stand_in.observer_refusal() or stand_in.tensor_refusal(x):
        return reason
    return None if x.ndim == 3 and arrays.holds_its_values(x) else "its input is not a dense batch of sequences"


def capture_refusal(x: torch.Tensor, *masks: Any) -> str | None:
    """The fast path reads its masks on the host."""
    is_masked = any(mask is not None for mask in masks)
    return "it had a mask while a CUDA graph was captured" if is_masked and devices.is_capturing(x.device) else None
