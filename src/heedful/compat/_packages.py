"""The packages that heedful can stand in for: their versions, their modules, and where each module's names come from.

A source is a module of `heedful.compat`, whose `__all__` is taken; or after a colon, an object in it with attributes.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Package(NamedTuple):
    version: str
    distributions: tuple[str, ...]
    modules: Mapping[str, tuple[str, ...]]


_FLASH_ATTN_OPS = "activations", "fused_dense", "layer_norm", "rms_norm"
_FLASH_ATTN = {
    "flash_attn": ("flash_attn",),
    "flash_attn.bert_padding": ("flash_attn.bert_padding",),
    "flash_attn.flash_attn_interface": ("flash_attn.flash_attn_interface",),
    "flash_attn.layers": (),
    "flash_attn.layers.rotary": ("flash_attn.layers.rotary",),
    "flash_attn.ops": (),
    **{f"flash_attn.ops.{name}": (f"flash_attn.ops.{name}",) for name in _FLASH_ATTN_OPS},
    "flash_attn.ops.triton": (),
    "flash_attn.ops.triton.layer_norm": ("flash_attn.ops.triton_layer_norm",),
    "flash_attn.ops.triton.rotary": ("flash_attn.layers.rotary",),
}
_XFORMERS_KERNELS = "ck", "ck_decoder", "ck_splitk", "cutlass", "flash", "flash3", "triton_splitk"
_XFORMERS = {
    "xformers": (),
    "xformers.ops": ("xformers",),
    "xformers.ops.fmha": ("xformers",),
    "xformers.ops.fmha.attn_bias": ("xformers.attn_bias",),
    **{f"xformers.ops.fmha.{name}": (f"xformers._ops:{name}",) for name in _XFORMERS_KERNELS},
    "xformers.ops.indexing": ("xformers._layers",),
    "xformers.ops.swiglu_op": ("xformers._layers",),
}
_FLA_OPS = "delta_rule", "gated_delta_rule", "gla", "kda", "linear_attn", "simple_gla"
_FLA = {
    "fla": (),
    **{f"fla.modules{part}": ("fla.modules",) for part in ("", ".convolution", ".fused_norm_gate", ".layernorm")},
    "fla.ops": ("fla",),
    "fla.ops.gla.fused_chunk": ("fla",),
    **{f"fla.ops.{op}{form}": ("fla",) for op in _FLA_OPS for form in ("", ".chunk", ".fused_recurrent")},
}
_CAUSAL_CONV1D = {f"causal_conv1d{part}": ("causal_conv1d",) for part in ("", ".causal_conv1d_interface")}
NATTEN_RELEASES = {"0.14": "0.14.6", "0.17": "0.17.5", "0.21": "0.21.0"}


def _natten(release: str | None) -> Package:
    own = () if release is None else (f"natten._v{release.replace('.', '_')}",)
    modules = {"natten": ("natten", *own), "natten.functional": ("natten.functional", *own)}
    modules["natten.flops"] = ("natten.flops",)
    if release != "0.14":  # programs tell the releases apart by it
        modules["natten.context"] = ("natten.context",)
    return Package(NATTEN_RELEASES[release or "0.21"], ("natten",), modules)


def packages(natten_release: str | None) -> dict[str, Package]:
    """Without a release, NATTEN is 0.21, and warns of calls that older code would mean otherwise."""
    return {
        "flash_attn": Package("2.8.3", ("flash_attn",), _FLASH_ATTN),
        "xformers": Package("0.0.32", ("xformers",), _XFORMERS),
        "natten": _natten(natten_release),
        "fla": Package("0.6.2", ("flash-linear-attention", "fla-core", "fla"), _FLA),
        "causal_conv1d": Package("1.5.2", ("causal-conv1d",), _CAUSAL_CONV1D),
    }
