"""Importing this module lets Transformers accept `attn_implementation="heedful"`, and load packed weights."""

import warnings

from heedful._frameworks.transformers import release_refusal, wrap, wrap_continuous_batching

__all__ = ["HeedfulConfig"]

if _reason := release_refusal():
    warnings.warn(f'Transformers will refuse attn_implementation="heedful", because {_reason}', stacklevel=2)
else:
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    from heedful.hf import _batch_setup, _batching, _sampling
    from heedful.hf._attend import attend
    from heedful.hf._config import HeedfulConfig
    from heedful.hf._implementation import set_attention
    from heedful.hf._mask import describe_mask

    AttentionInterface.register("heedful", attend)
    AttentionMaskInterface.register("heedful", describe_mask)  # without it, Transformers silently drops the padding
    wrap(PreTrainedModel, "set_attn_implementation", set_attention)
    wrap_continuous_batching(_batching.update, _batch_setup)  # all leave other models as they were
    _sampling.install()
