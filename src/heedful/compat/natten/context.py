"""Stands for `natten.context`. Its switches choose among NATTEN's kernels, so here they are only remembered."""

from collections.abc import Callable
from typing import Any

import torch

_PREFERENCES = "default", "strict", "unrestricted"
_settings: dict[str, Any] = {"fused": True, "memory": "default"}


def _switch(name: str) -> tuple[Callable[..., None], Callable[[], None], Callable[[], bool]]:
    """The functions that set it, clear it and read it."""

    def use(mode: bool = True, *others: Any, **keywords: Any) -> None:
        _settings[name] = bool(mode)

    return use, lambda: use(False), lambda: _settings.get(name, False)


use_fused_na, _, is_fused_na_enabled = use_fna, _, is_fna_enabled = _switch("fused")
use_kv_parallelism_in_fused_na, _, is_kv_parallelism_in_fused_na_enabled = _switch("kv parallelism")
use_deterministic_algorithms, _, are_deterministic_algorithms_enabled = _switch("deterministic")
use_autotuner, disable_autotuner, is_autotuner_enabled = _switch("autotuner")
use_tiled_na, disable_tiled_na, is_tiled_na_enabled = _switch("tiled")
use_gemm_na, disable_gemm_na, is_gemm_na_enabled = _switch("gemm")
use_tf32_in_gemm_na, disable_tf32, is_tf32_in_gemm_na_enabled = _switch("tf32")
use_flex_attention, _, should_use_flex_attention = _switch("flex")
allow_flex_compile, disable_flex_compile, is_flex_compile_allowed = _switch("flex compile")
allow_flex_compile_backprop, disable_flex_compile_backprop, is_flex_compile_backprop_allowed = _switch("flex backprop")
enable_tiled_na, enable_gemm_na, enable_tf32 = use_tiled_na, use_gemm_na, use_tf32_in_gemm_na


def set_memory_usage_preference(pref: str = "default") -> None:
    if pref not in _PREFERENCES:
        raise ValueError(f"pref must be one of {', '.join(map(repr, _PREFERENCES))}, got {pref!r}")
    _settings["memory"] = pref


def is_memory_usage_default() -> bool:
    return _settings["memory"] == "default"


def is_memory_usage_strict() -> bool:
    return _settings["memory"] == "strict"


def is_memory_usage_unrestricted() -> bool:
    return _settings["memory"] == "unrestricted"


def has_cuda() -> bool:
    return torch.cuda.is_available()


def has_fused_na(device_index: Any = None) -> bool:
    """The fused functions, and half precision, work on every device."""
    return True


def has_gemm(device_index: Any = None) -> bool:
    """NATTEN's GEMM kernels are not here."""
    return False


has_fna = has_half = has_bfloat = has_fused_na
has_tf32_gemm = has_fp32_gemm = has_fp64_gemm = has_gemm
__all__ = [name for name, x in globals().items() if name[0] != "_" and getattr(x, "__module__", "") == __name__]
