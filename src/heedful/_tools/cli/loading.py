"""Accelerating every model that a program loads, in this process and in those that it spawns."""

import functools
import multiprocessing.spawn
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Annotated, Any, Literal

import typer

from heedful._frameworks.imports import after_import
from heedful._models import accelerate

_loading = threading.local()  # `is_inside`: one model may load its parts, which are then accelerated with it

Quantize = Annotated[Literal["int8", "int4"] | None, typer.Option(help="Pack the weights.")]
Attention = Annotated[Literal["int8"] | None, typer.Option(help="Attention, and its cache, in int8.")]
Padding = Annotated[Literal["keep", "skip"] | None, typer.Option(help="Whether to compute the padding.")]


class _RunWhenUnpickled(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(self.func, *self.args, **self.keywords), ()


def here_and_in_workers(function: Callable[..., Any], /, **options: Any) -> None:
    """A spawned worker, such as a DataLoader's, imports the script again, but first unpickles what it is sent."""
    function(**options)
    usual, extra = (
        multiprocessing.spawn.get_preparation_data,
        _RunWhenUnpickled(here_and_in_workers, function, **options),
    )
    multiprocessing.spawn.get_preparation_data = lambda name: usual(name) | {f"heedful {function.__name__}": extra}
    multiprocessing.set_forkserver_preload([])  # a fork server is sent nothing, so it cannot import the script


def _wrap_loader(base: Any, options: dict[str, Any], packs: bool) -> None:
    stock = base.from_pretrained.__func__

    @functools.wraps(stock)
    def from_pretrained(kind: Any, *arguments: Any, **keywords: Any) -> Any:
        if getattr(_loading, "is_inside", False):
            return stock(kind, *arguments, **keywords)
        _loading.is_inside = True
        try:
            if packs and options["quantize"] and keywords.get("quantization_config") is None:
                from heedful.hf import HeedfulConfig

                return stock(kind, *arguments, **keywords | {"quantization_config": HeedfulConfig(**options)})
            loaded = stock(kind, *arguments, **keywords)
        finally:
            _loading.is_inside = False
        accelerate(loaded[0] if isinstance(loaded, tuple) else loaded, **options)
        return loaded

    base.from_pretrained = classmethod(from_pretrained)


def accelerate_what_is_loaded(packs: bool, **options: Any) -> None:
    """With `packs`, a quantised model keeps no floats, so it cannot be trained."""

    def in_transformers(module: ModuleType) -> None:
        _wrap_loader(module.PreTrainedModel, options, packs)

    after_import("transformers.modeling_utils", in_transformers)
    after_import("diffusers.models.modeling_utils", lambda module: _wrap_loader(module.ModelMixin, options, False))
