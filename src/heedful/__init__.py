"""Attention that is really faster.

The public API is what this module exports, and `heedful.nn`, `heedful.flax`, `heedful.distributed`,
`heedful.compat` and `heedful.hf`.
"""

from heedful._cpu import sources as _sources

_sources.pin()  # before any of them is imported

# ruff: noqa: E402
from heedful import compat as compat
from heedful._core.fallback import FallbackWarning
from heedful._core.functions.block_mask import BlockMask
from heedful._models import accelerate, acceleration_report, linearize, restore
from heedful._ops.attention import attention, attention_weights, explain, varlen_attention
from heedful._ops.attention.block_masks import block_mask
from heedful._ops.cosine import cosine_attention
from heedful._ops.delta import delta_attention
from heedful._ops.dispatch import Explanation
from heedful._ops.linear import linear_attention, random_projection
from heedful._ops.merge import merge_attention
from heedful._ops.neighborhood import neighborhood_attention
from heedful._ops.paged import paged_attention
from heedful._ops.sparse import sparse_attention
from heedful._ops.threads import get_num_threads, set_num_threads
from heedful._tools.diagnose.profile import profile

__version__ = "0.2.0"
__all__ = [
    "BlockMask",
    "Explanation",
    "FallbackWarning",
    "accelerate",
    "acceleration_report",
    "attention",
    "attention_weights",
    "block_mask",
    "cosine_attention",
    "delta_attention",
    "explain",
    "get_num_threads",
    "linear_attention",
    "linearize",
    "merge_attention",
    "neighborhood_attention",
    "paged_attention",
    "profile",
    "random_projection",
    "restore",
    "set_num_threads",
    "sparse_attention",
    "varlen_attention",
]
