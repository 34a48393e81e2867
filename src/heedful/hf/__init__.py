"""Importing this module lets Transformers accept `attn_implementation="heedful"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from heedful._frameworks.transformers import wrap_continuous_batching
from heedful.hf import _batching
from heedful.hf._attend import attend
from heedful.hf._mask import describe_mask

__all__: list[str] = []

AttentionInterface.register("heedful", attend)
AttentionMaskInterface.register("heedful", describe_mask)  # without it, Transformers silently drops the padding
wrap_continuous_batching(_batching.update, _batching.choose_attention)  # both leave other models as they were
