"""The attention that a model had before `accelerate`, and how to find its code."""

import dis
import enum
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, PreTrainedModel

from heedful._frameworks.transformers import IMPLEMENTATION, IMPLEMENTATION_PROPERTY, implementation_of, supports_sdpa

NAME = "heedful"
_LISTS_OF_WEIGHTS = frozenset({"all_attentions", "all_self_attentions", "all_self_attns"})  # as Transformers names them


class _TwoNames(str):
    """StandIn's comparisons, in a base class because PyTorch 2.11 cannot compile an enum with a hash of its own."""

    value: str

    def __hash__(self) -> int:
        return hash(NAME)

    def __eq__(self, other: object) -> bool:
        return other is self if isinstance(other, _TwoNames) else other in (NAME, self.value)

    def __ne__(self, other: object) -> bool:
        return not self == other


class StandIn(_TwoNames, enum.Enum):
    """The name that `accelerate` puts in a config: "heedful", standing in for the model's own implementation.

    Transformers finds the attention and mask functions by this name's hash, and so finds ours. Everything else it
    decides by comparing the name with "sdpa" or "eager": what `generate_batch` and `output_attentions` allow, and
    which masks some models build. Being equal to the model's own name too leaves all those decisions as they were.
    As an enum, it is a constant to `torch.compile`.
    """

    SDPA = "sdpa"
    EAGER = "eager"

    def __new__(cls, own: str) -> "StandIn":
        name = str.__new__(cls, NAME)
        name._value_ = own
        return name

    # Transformers uses these two, and `torch.compile` follows an enum's methods only if they are Python.
    def __contains__(self, part: object) -> bool:
        return str(part) in NAME

    def startswith(self, *arguments: Any) -> bool:
        return NAME.startswith(*arguments)

    def __str__(self) -> str:
        return NAME

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)  # Transformers 5.17 builds "paged|sdpa" so


def stood_in_for(config: Any) -> str | None:
    """After `accelerate`, the model's own "sdpa" or "eager"; None if the user chose heedful by name."""
    name = implementation_of(config)
    return "sdpa" if name is StandIn.SDPA else "eager" if name is StandIn.EAGER else None


def set_attention(stock: Callable[..., Any], model: Any, attn_implementation: Any, *others: Any, **options: Any) -> Any:
    """Transformers skips a config that already has the name, as a StandIn seems to. So give that one the plain name."""
    by_part = attn_implementation if isinstance(attn_implementation, dict) else None
    for part, name in (by_part or {"": attn_implementation}).items():
        configs = [getattr(model.config, part, None) if part else model.config]
        configs += [getattr(module, "config", None) for module in model.modules() if by_part is None]
        for config in configs:
            if type(name) is str and stood_in_for(config) == name:
                setattr(config, IMPLEMENTATION, name)
    return stock(model, attn_implementation, *others, **options)


class ModelCode(NamedTuple):
    """What the source file of an attention class says."""

    file: str  # its name in `sys.modules`
    uses_interface: bool = False
    eager_name: str | None = None  # of the function that it runs for "eager"; None if that is not clear
    supports_sdpa: bool = True  # if not, nothing has ever obeyed its `is_causal` flags, and they may be wrong
    hides_requests_for_weights: bool = False  # it gathers them itself, and not through Transformers' collector
    always_returns_weights: bool = False
    is_wrapped: bool = False  # the `forward` that runs is from another file, and may read the weights

    def function(self, implementation: str) -> Callable[..., Any]:
        """Looked up at each call, since people replace these to record or change the attention."""
        if implementation == "eager" and self.eager_name is not None:
            return getattr(sys.modules[self.file], self.eager_name)
        return getattr(sys.modules[self.file], "ALL_ATTENTION_FUNCTIONS", ALL_ATTENTION_FUNCTIONS)["sdpa"]


def _methods(classes: Iterable[type]) -> list[Any]:
    members = (
        inspect.unwrap(member) for kind in classes for member in vars(kind).values() if inspect.isfunction(member)
    )
    return [member for member in members if inspect.isfunction(member)]


def _eager_names(method: Any) -> set[str]:
    """The `default` in each `get_interface(self.config._attn_implementation, default)` that is spelled just so."""
    pairs = itertools.pairwise(step for step in dis.get_instructions(method) if step.opname != "EXTENDED_ARG")
    return {
        second.argval
        for first, second in pairs
        if first.argval == IMPLEMENTATION_PROPERTY
        and second.opname == "LOAD_GLOBAL"
        and inspect.isfunction(method.__globals__.get(second.argval))
    }


@functools.cache
def _read(kind: type, forward: Any) -> ModelCode:
    outermost = [inspect.unwrap(forward)] if inspect.isfunction(inspect.unwrap(forward)) else []
    caller = next(
        (method for method in (*outermost, *_methods(kind.__mro__)) if "get_interface" in method.__code__.co_names),
        None,
    )
    if caller is None:
        return ModelCode(__name__)
    namespace, defaults = caller.__globals__, _eager_names(caller)
    file = sys.modules.get(namespace["__name__"])
    if file is None or vars(file) is not namespace:  # made by `exec`, say
        return ModelCode(__name__, uses_interface=True)
    classes = [x for x in namespace.values() if isinstance(x, type) and x.__module__ == namespace["__name__"]]
    models: list[Any] = [kind for kind in classes if issubclass(kind, PreTrainedModel)]
    variables = (method.__code__.co_varnames for method in _methods(classes))
    gatherers = [names for names in variables if not _LISTS_OF_WEIGHTS.isdisjoint(names)]
    return ModelCode(
        namespace["__name__"],
        uses_interface=True,
        eager_name=defaults.pop() if len(defaults) == 1 else None,
        supports_sdpa=not models or any(map(supports_sdpa, models)),
        hides_requests_for_weights=bool(gatherers) or "capture_outputs" not in namespace,
        always_returns_weights=any("output_attentions" not in names for names in gatherers),
        is_wrapped=any(method.__globals__ is not namespace for method in outermost),
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _code_of_class(kind: Any) -> ModelCode:
    return _read(kind, getattr(kind, "forward", None))


def code_of(module: Any) -> ModelCode:
    """By the `forward` that it has now, since people replace that on classes and on instances."""
    if torch.compiler.is_compiling() or "forward" not in getattr(module, "__dict__", ()):
        return _code_of_class(type(module))
    forward = getattr(module.forward, "__func__", module.forward)
    kind: Any = type(module)
    return _read(kind, forward) if inspect.isfunction(forward) else _code_of_class(kind)
