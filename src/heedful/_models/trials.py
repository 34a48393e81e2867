"""Trials: does a module compute what heedful takes it for? They run on a twin, so no other thread can see them."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from heedful._frameworks.torch import private
from heedful._frameworks.transformers import implementation_of, with_implementation
from heedful._models.families import Family
from heedful._models.int8 import QUANTIZES
from heedful._models.layer import Layer
from heedful._models.packing import Context, Encoded, Packing, Window
from heedful._models.patches import original_class
from heedful._models.unfused import magnified, run_unfused
from heedful._ops.transformer.spec import ACTIVATIONS, LAYER_NORM, RMS_NORM, Norm

# The layer's own result for an input without padding. It is given the twin, and its description.
Ordinary = Callable[[Any, Layer, Tensor, Context], Any]
_SAMPLES, _LENGTH = 2, 20
_TRIAL_SOFTCAP = 1.0  # small enough to show
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
}


def _random(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _random_like(weight: Tensor, generator: torch.Generator) -> nn.Parameter:
    """Large enough to matter, which fresh weights may not be. A matrix's rows overlap in memory, so it takes little."""
    if weight.ndim != 2:
        return nn.Parameter(0.5 + _random(generator, *weight.shape) / 2, requires_grad=False)
    numbers = _random(generator, sum(weight.shape)) * max(weight.shape[1], 1) ** -0.5
    return nn.Parameter(numbers.as_strided(weight.shape, (1, 1)), requires_grad=False)


def _twin(module: nn.Module, generator: torch.Generator, training: bool) -> Any:
    """With random float32 weights on the CPU, with no patch or hook, and on its own attention."""
    children = {
        name: None if child is None else _twin(child, generator, training)
        for name, child in private.children_of(module).items()
    }
    weights = {
        name: None if x is None else _random_like(x, generator) for name, x in private.own_parameters(module).items()
    }
    twin = private.twin_without_hooks(module, original_class(module), children, weights)
    vars(twin).pop(QUANTIZES, None)
    twin.training = training
    if implementation_of(vars(twin).get("config")) == "heedful":
        twin.config = with_implementation(twin.config, getattr(implementation_of(twin.config), "value", "eager"))
    return twin


class _WithoutChance(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is functional.dropout:
            return magnified(args[0], kwargs["p"] * kwargs["training"])
        if function is private.SDPA:
            rate = kwargs.pop("dropout_p", 0.0)
            return magnified(function(*args, **kwargs), rate)
        return function(*args, **kwargs)


class Findings(NamedTuple):
    pre_norm: bool
    returns_tuple: bool
    softcap: float | None


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return found.shape == expected.shape and bool((found - expected).abs().max() <= tolerance * expected.abs().max())


def _trial_input(layer: Layer, window: Window, generator: torch.Generator) -> tuple[Tensor, Context]:
    x = _random(generator, _SAMPLES, _LENGTH, layer.qkvo[0].matrix.shape[1])
    angles = _random(generator, 1, _LENGTH, layer.head_dim)
    rotary = (angles.cos(), angles.sin()) if layer.is_rotary else None
    encoded = layer.cross and Encoded(_random(generator, _SAMPLES, _LENGTH // 2, layer.cross.qkvo[1].matrix.shape[1]))
    return x, Context(Packing(_SAMPLES, _LENGTH, None, False), window, None, rotary, None, encoded)


def try_layer(module: nn.Module, family: Family, ordinary: Ordinary, window: Window, training: bool) -> Findings | str:
    """What is left open by the way that it is built; or the reason why its description is not to be trusted."""
    generator = torch.Generator().manual_seed(0)
    try:
        twin = _twin(module, generator, training)
        layer = family(twin)
        if softcap := layer.softcap:
            layer.attention.attn_logit_softcapping = _TRIAL_SOFTCAP
        x, context = _trial_input(layer, window, generator)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            with _WithoutChance() if training else contextlib.nullcontext():
                results = ordinary(twin, layer, x, context)
            expected = results[0] if isinstance(results, tuple) else results
            orders = (layer.pre_norm,) if isinstance(module, nn.TransformerEncoderLayer) else (False, True)
            for pre_norm, cap in itertools.product(orders, (_TRIAL_SOFTCAP, None) if softcap else (None,)):
                guess = layer._replace(pre_norm=pre_norm, softcap=cap)
                if _agree(run_unfused(guess, x, context, training, is_trial=True), expected, 1e-4):
                    return Findings(pre_norm, isinstance(results, tuple), cap and softcap)
    except Exception as error:
        return f"a trial run failed: {error}"
    return "it computes something other than its family's layer"


def activation_of(activation: Callable[[Tensor], Tensor]) -> int | None:
    """Its index among the kernels' activations, if they have it."""
    x = torch.linspace(-3, 3, 61, dtype=torch.float32, device="cpu").sinh() * 3  # to 30, since some are clipped
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        found = activation(x.clone())
        alike = [name for name, known in _ACTIVATIONS.items() if torch.allclose(found, known(x), rtol=1e-5, atol=1e-5)]
    return ACTIVATIONS.index(alike[0]) if alike else None


def norm_of(norm: nn.Module, size: int, is_gated: bool = False) -> Norm | None:
    """Its kind, if the kernels have it. A gated one is also given a gate, whose SiLU multiplies its result."""
    epsilon = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", None)
    if not isinstance(epsilon, float):
        return None
    generator = torch.Generator().manual_seed(0)
    twin, x = _twin(norm, generator, False), 1 + _random(generator, 2, size)
    x = x * torch.tensor([[1.0], [epsilon**0.5]], dtype=x.dtype, device="cpu")  # the second row shows the epsilon
    weight, bias = getattr(twin, "weight", None), getattr(twin, "bias", None)
    if not all(each is None or (isinstance(each, Tensor) and each.shape == (size,)) for each in (weight, bias)):
        return None
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        gate = _random(generator, 2, size)
        found = twin(x, gate) / functional.silu(gate) if is_gated else twin(x)
        for kind, offset in (LAYER_NORM, 0.0), (RMS_NORM, 0.0), (RMS_NORM, 1.0):
            centred = x - x.mean(-1, keepdim=True) if kind == LAYER_NORM else x
            unit = centred * (centred.square().mean(-1, keepdim=True) + epsilon).rsqrt()
            if _agree(found, unit * ((1 if weight is None else weight) + offset) + (0 if bias is None else bias), 1e-5):
                return Norm(kind, epsilon, offset)
    return None
