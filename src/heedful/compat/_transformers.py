"""Letting Transformers use the stand-in for flash-attn on any device. It admits that package only beside a GPU.

Transformers has no extension point for this, so two of its functions are wrapped when their modules are imported.
The wrappers act only while the stand-in is installed.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from heedful._frameworks.imports import after_import

IsInstalled = Callable[[], bool]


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


def _allow_weights_on_a_cpu(modeling_utils: ModuleType, is_installed: IsInstalled) -> None:
    usual = getattr(modeling_utils.PreTrainedModel, "get_correct_attn_implementation", None)
    if usual is None:
        return

    @functools.wraps(usual)
    def choose(model: Any, requested_attention: Any, is_init_check: bool = False, *others: Any, **named: Any) -> Any:
        is_ours = requested_attention == "flash_attention_2" and is_installed()
        return usual(model, requested_attention, is_init_check or is_ours, *others, **named)  # skips the devices' check

    modeling_utils.PreTrainedModel.get_correct_attn_implementation = choose


@functools.cache
def adapt(is_installed: IsInstalled) -> None:
    after_import("transformers.utils.import_utils", lambda module: _call_it_available(module, is_installed))
    after_import("transformers.modeling_utils", lambda module: _allow_weights_on_a_cpu(module, is_installed))
