"""Letting Transformers use the stand-in for flash-attn on any device. It admits that package only beside a GPU.

Transformers has no extension point for this, so two of its functions are wrapped when their modules are imported.
The wrappers act only while the stand-in is installed.
"""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

IsInstalled = Callable[[], bool]


@functools.cache
def _call_it_available(import_utils: ModuleType, is_installed: IsInstalled) -> None:
    usual = import_utils.is_flash_attn_2_available

    @functools.wraps(usual)
    def is_available(*arguments: Any, **keywords: Any) -> bool:
        return is_installed() or usual(*arguments, **keywords)

    # If Transformers was imported first, several of its modules and a table hold the function already.
    holders = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("transformers.")]
    tables = [names.get("FLASH_ATTENTION_COMPATIBILITY_MATRIX", {}).get(2, {}) for names in holders]
    for names in holders + tables:
        names.update({name: is_available for name, value in list(names.items()) if value is usual})


@functools.cache
def _allow_weights_on_a_cpu(modeling_utils: ModuleType, is_installed: IsInstalled) -> None:
    usual = getattr(modeling_utils.PreTrainedModel, "get_correct_attn_implementation", None)
    if usual is None:
        return

    @functools.wraps(usual)
    def choose(model: Any, requested_attention: Any, is_init_check: bool = False, *others: Any, **named: Any) -> Any:
        is_ours = requested_attention == "flash_attention_2" and is_installed()
        return usual(model, requested_attention, is_init_check or is_ours, *others, **named)  # skips the devices' check

    modeling_utils.PreTrainedModel.get_correct_attn_implementation = choose


_ADAPTERS = {
    "transformers.utils.import_utils": _call_it_available,
    "transformers.modeling_utils": _allow_weights_on_a_cpu,
}


def adapt_imported(is_installed: IsInstalled) -> None:
    for name, adapt in _ADAPTERS.items():
        if name in sys.modules:
            adapt(sys.modules[name], is_installed)


def adapting_spec(name: str, path: Any, is_installed: IsInstalled) -> ModuleSpec | None:
    """For one of those modules, a spec that adapts it once it has run."""
    spec = PathFinder.find_spec(name, path) if name in _ADAPTERS else None
    if spec is None or spec.origin is None:
        return None

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            _ADAPTERS[name](module, is_installed)

    spec.loader = Loader(name, spec.origin)
    return spec
