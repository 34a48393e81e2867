"""The attention that a model had before `accelerate`, and how to find its code."""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, PreTrainedModel

NAME = "heedful"
_LISTS_OF_WEIGHTS = frozenset({"all_attentions", "all_self_attentions", "all_self_attns"})  # as Transformers names them


class StandIn(str):
    """The name that `accelerate` puts in a config: "heedful", standing in for the model's `own`, "sdpa" or "eager".

    Transformers finds the attention and mask functions by this name's hash, and so finds ours. Everything else it
    decides by comparing the name with "sdpa" or "eager": what `generate_batch` and `output_attentions` allow, and
    which masks some models build. Being equal to `own` too leaves all those decisions as they were.
    """

    own: str

    def __new__(cls, own: str) -> "StandIn":
        name = super().__new__(cls, NAME)
        name.own = own
        return name

    def __reduce__(self) -> Any:
        return StandIn, (self.own,)

    def __hash__(self) -> int:
        return hash(NAME)

    def __eq__(self, other: object) -> bool:
        return (other.own if isinstance(other, StandIn) else other) in (NAME, self.own)

    def __ne__(self, other: object) -> bool:
        return not self == other


def stood_in_for(config: Any) -> str | None:
    """ "sdpa" or "eager" after `accelerate`; None if the user chose heedful by name."""
    name = getattr(config, "_attn_implementation", None)
    return name.own if isinstance(name, StandIn) else None


class ModelCode(NamedTuple):
    """What the source file of an attention class says."""

    file: str  # its name in `sys.modules`
    uses_interface: bool = False
    eager_name: str | None = None  # of the function that it runs for "eager"; None if that is not clear
    supports_sdpa: bool = True  # if not, nothing has ever obeyed its `is_causal` flags, and they may be wrong
    hides_requests_for_weights: bool = False  # it gathers them itself, and not through Transformers' collector
    always_returns_weights: bool = False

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
    """The `default` in each `get_interface(self.config._attn_implementation, default)`."""
    pairs = itertools.pairwise(step for step in dis.get_instructions(method) if step.opname != "EXTENDED_ARG")
    return {
        second.argval
        for first, second in pairs
        if first.argval == "_attn_implementation"
        and second.opname == "LOAD_GLOBAL"
        and inspect.isfunction(method.__globals__.get(second.argval))
    }


@functools.cache
def _read(kind: type) -> ModelCode:
    caller = next((method for method in _methods(kind.__mro__) if "get_interface" in method.__code__.co_names), None)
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
        supports_sdpa=not models or any(model._supports_sdpa for model in models),
        hides_requests_for_weights=bool(gatherers) or "capture_outputs" not in namespace,
        always_returns_weights=any("output_attentions" not in names for names in gatherers),
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def code_of(kind: type) -> ModelCode:
    return _read(kind)
