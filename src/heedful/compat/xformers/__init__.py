"""Stands for `xformers.ops` and `xformers.ops.fmha`."""

from heedful.compat.xformers import _attention, _layers, _ops, attn_bias
from heedful.compat.xformers._attention import *  # noqa: F403
from heedful.compat.xformers._layers import *  # noqa: F403
from heedful.compat.xformers._ops import *  # noqa: F403
from heedful.compat.xformers.attn_bias import *  # noqa: F403

__all__ = [*_attention.__all__, *_layers.__all__, *_ops.__all__, *attn_bias.__all__]
