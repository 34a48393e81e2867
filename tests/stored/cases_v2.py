"""How each object in `v2/` is built and used, by public names only. The writer and the test share this."""

import sys
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from flax import nnx
from stored import cases

import heedful.flax
import heedful.nn
from heedful.compat import performer

TIMM = Path(sys.prefix, "timm")  # `make test` installs it there, out of Transformers' sight


def import_timm():
    """Its models need no torchvision, which does not import beside every build of PyTorch."""
    sys.path.append(str(TIMM))
    parts = "", ".datasets", ".ops", ".ops.misc", ".models.feature_extraction", ".transforms", ".transforms.functional"
    sys.modules.update({f"torchvision{part}": mock.MagicMock() for part in parts})
    sys.modules["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (torch.nn.Module,), {})
    import timm

    return timm


DELTA_LAYERS = {"delta": {}, "delta_channel": {"decay": "channel", "negative_eigenvalues": True, "bias": False}}
_LM = {"num_tokens": 20, "max_seq_len": 16, "dim": 8, "depth": 1, "causal": True, **cases.PERFORMER}


def delta_layer(name):
    return heedful.nn.DeltaAttention(8, 2, **DELTA_LAYERS[name]).eval()


def flax_delta_layer(name, seed):
    return heedful.flax.DeltaAttention(8, 2, **DELTA_LAYERS[name], rngs=nnx.Rngs(seed))


def performer_lm(**options):
    return performer.PerformerLM(**_LM, **options, feature_epsilon=0).eval()


def _delta(q, k, v, gates, **options):
    return heedful.delta_attention(q, k, v, gates[..., 0], log_decay=-gates[..., 1], normalize_qk=True, **options)


def _gated(q, k, v, gates, **options):
    options |= {"feature_map": "identity", "normalize": False, "causal": True}
    return heedful.linear_attention(q, k, v, channel_log_decay=-gates, **options)


def _favor(q, k, v, gates, **options):
    options |= cases.FEATURE_MAPS["favor"]
    return heedful.linear_attention(q, k, v, causal=True, log_decay=-gates[..., 0], **options)


# Each takes q, k, v and gates of one shape, and `cu_seqlens` if its name says so.
RECURRENCES = {"delta": _delta, "delta_packed": _delta, "gated": _gated, "favor": _favor, "favor_packed": _favor}

_SIZES = cases._WIDTHS | {"intermediate_size": 8, "num_key_value_heads": 1}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2, "head_dim": 8}
_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "rms_norm_eps": 0.01}
_HYBRID |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
_MAMBA = cases._TOKENS | {"hidden_size": 8, "num_hidden_layers": 1, "num_heads": 2, "head_dim": 8, "state_size": 4}
_BERT = cases._WIDTHS | {"intermediate_size": 8}


def _diffusion_transformer():
    import diffusers

    sizes = {"num_layers": 1, "sample_size": 4, "num_embeds_ada_norm": 3}
    return diffusers.DiTTransformer2DModel(2, 4, **sizes)


def _vision_transformer():
    sizes = {"img_size": 4, "patch_size": 2, "in_chans": 4, "num_classes": 3, "embed_dim": 8, "depth": 1}
    return import_timm().models.VisionTransformer(**sizes, num_heads=2, mlp_ratio=1)


MODELS = cases.MODELS | {
    "bert_eager": lambda: hf.BertModel(hf.BertConfig(**_BERT, attn_implementation="eager")),
    "classifier": lambda: hf.BertForSequenceClassification(hf.BertConfig(**_BERT)),
    "mistral": lambda: hf.MistralForCausalLM(hf.MistralConfig(**_SIZES, sliding_window=4)),
    "qwen3_5": lambda: hf.Qwen3_5ForCausalLM(hf.Qwen3_5TextConfig(**_SIZES | _HYBRID)),
    "mamba2": lambda: hf.Mamba2ForCausalLM(hf.Mamba2Config(**_MAMBA, n_groups=1, chunk_size=4)),
    "diffusers": _diffusion_transformer,
    "timm": _vision_transformer,
}
INT8 = {"quantize": "int8"}
# Each file's model, and the options of `accelerate`.
ACCELERATED = {
    **{name: (name, {}) for name in MODELS if name not in ("multihead_attention", "sdpa_caller", "transformer")},
    "bert_keep": ("bert", {"padding": "keep"}),
    "bert_skip": ("bert", {"padding": "skip"}),
    **{f"{name}_int8": (name, INT8) for name in ("bert", "gpt2", "llama", "qwen3_5", "transformer_encoder")},
}
# Each file's model, and the options of `generate`.
CACHES = {
    **{name: (name, {}) for name in ("llama", "mistral", "t5", "qwen3_5")},
    "llama_static": ("llama", {"cache_implementation": "static", "max_cache_len": 20}),
}


@torch.no_grad()
def model_output(name, model, x, tokens, real):
    picture = x.flatten()[:128].view(2, 4, 4, 4)
    match name:
        case "diffusers":
            return model(picture, torch.tensor([1, 2]), torch.tensor([0, 1])).sample
        case "timm":
            return model(picture)
        case "classifier":
            return model(tokens, attention_mask=real.long()).logits
    return cases.model_output(name, model, x, tokens, real)


def causal_documents(documents):
    return heedful.block_mask(lambda b, h, i, j: (documents[i] == documents[j]) & (j <= i), None, None, 9, 9)
