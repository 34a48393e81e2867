"""flash-attn 2's functions on heedful. Inputs are (batch, length, heads, dim), and causality is bottom-right."""

from heedful.compat.flash_attn._functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from heedful.compat.flash_attn._kvcache import flash_attn_with_kvcache

__version__ = "2.8.3"  # of the release whose signatures these are
__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
