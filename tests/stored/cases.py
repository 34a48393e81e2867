"""How each stored object is built and used, by public names only. The writer and the test share this.

Pickles in `v1/` name `SdpaCaller` in this module, so neither may move.
"""

import gzip
import io
import json

import numpy as np
import torch
import transformers as hf
from flax import nnx
from torch import nn
from typer.testing import CliRunner

import heedful
import heedful.flax
import heedful.nn
from heedful._tools.cli import app
from heedful.compat import natten, performer

SEQUENCE, IMAGE, VOLUME, HEADS = (2, 9, 8), (1, 5, 4, 8), (1, 3, 4, 3, 8), (1, 2, 9, 4)

# For PyTorch and for Flax: the class, its options, and the shape of its input.
LAYERS = {
    "attention": ("Attention", {"kv_heads": 1, "causal": True, "window": (4, 0), "softcap": 3.0}, SEQUENCE),
    "attention_with_dropout": ("Attention", {"learn_scale": True, "dropout": 0.1, "bias": False}, SEQUENCE),
    "cosine": ("CosineAttention", {}, SEQUENCE),
    "neighborhood": ("NeighborhoodAttention", {"kernel_size": (3, 2), "dilation": (1, 2), "rpb": True}, IMAGE),
    "performer": ("PerformerAttention", {"num_features": 6, "redraw_interval": 2}, SEQUENCE),
    "performer_local": (
        "PerformerAttention",
        {"num_features": 6, "causal": True, "local_heads": 1, "window": (3, 0), "rotary": True},
        SEQUENCE,
    ),
}
PERFORMER = {"heads": 2, "dim_head": 4, "nb_features": 6, "feature_epsilon": 0}
# The layer, and the shapes of its positional inputs.
COMPAT_LAYERS = {
    "natten_1d": (lambda: natten.NeighborhoodAttention1D(8, 2, 3, dilation=2, is_causal=True), [SEQUENCE]),
    "natten_2d": (lambda: natten.NeighborhoodAttention2D(8, 2, 3, rel_pos_bias=True), [IMAGE]),
    "natten_3d": (lambda: natten.NeighborhoodAttention3D(8, 2, 3, stride=(1, 2, 1)), [VOLUME]),
    "performer_fast": (
        lambda: performer.FastAttention(4, 6, generalized_attention=True, feature_epsilon=0),
        [HEADS] * 3,
    ),
    "performer_self": (
        lambda: performer.SelfAttention(8, causal=True, local_heads=1, local_window_size=4, **PERFORMER),
        [SEQUENCE],
    ),
    "performer_cross": (lambda: performer.CrossAttention(8, **PERFORMER), [SEQUENCE, None, (2, 5, 8)]),
}
TORCH_LAYERS = [*LAYERS, *COMPAT_LAYERS]


def torch_layer(name):
    if name in COMPAT_LAYERS:
        return COMPAT_LAYERS[name][0]().eval()
    kind, options, _ = LAYERS[name]
    return getattr(heedful.nn, kind)(8, 2, **options).eval()


def flax_layer(name, seed):
    kind, options, _ = LAYERS[name]
    layer = getattr(heedful.flax, kind)(8, 2, **options, rngs=nnx.Rngs(seed))
    layer.eval()
    return layer


_PROJECTION = np.cos(np.arange(24, dtype=np.float32) ** 2).reshape(6, 4)
FEATURE_MAPS = {
    "favor": {"feature_map": "favor", "projection": _PROJECTION},
    "projected_relu": {"feature_map": "relu", "projection": _PROJECTION},
    "relu": {"feature_map": "relu"},
    "elu": {"feature_map": "elu"},
    "identity": {"feature_map": "identity", "normalize": False},
    "custom": {"feature_map": lambda x: x * x + 1},
}


class SdpaCaller(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


_TOKENS = {"vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_WIDTHS = _TOKENS | {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 20}
_T5 = _TOKENS | {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
_T5 |= {"relative_attention_num_buckets": 4, "relative_attention_max_distance": 4}
MODELS = {
    "bert": lambda: hf.BertModel(hf.BertConfig(**_WIDTHS, intermediate_size=8)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_WIDTHS, intermediate_size=8, num_key_value_heads=1)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**_WIDTHS, n_inner=8)),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**_T5)),
    "transformer_encoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2),
    "transformer": lambda: nn.Transformer(8, 2, 1, 1, 8, batch_first=True),
    "multihead_attention": lambda: nn.MultiheadAttention(8, 2, batch_first=True),
    "sdpa_caller": SdpaCaller,
}
ACCELERATED = [name for name in MODELS if name != "gpt2"]
LINEARIZED = {
    "bert": {"num_features": 6},
    "gpt2": {"num_features": 6, "window": 2, "seed": 3},
    "t5": {"num_features": 6, "seed": 1},
}


@torch.no_grad()
def model_output(name, model, x, tokens, real):
    """At the real tokens only. PyTorch's modules read x, and Transformers' the tokens."""
    match name:
        case "transformer_encoder":
            out = model(x, src_key_padding_mask=~real)
        case "transformer":
            out = model(x, x, src_key_padding_mask=~real)  # its decoder reads the encoder's padding
        case "multihead_attention":
            out = model(x, x, x, key_padding_mask=~real, need_weights=False)[0]
        case "sdpa_caller":
            out = model(x)
        case "t5":
            out = model(tokens, attention_mask=real.long(), decoder_input_ids=tokens)[0]
        case _:
            out = model(tokens, attention_mask=real.long())[0]
    return out[real]


@torch.no_grad()
def next_logits(name, model, prompt, generated, cache):
    """One more step of `generate`, whose cache holds all but the last token."""
    if name == "t5":
        return model(prompt, decoder_input_ids=generated[:, -1:], cache=cache).logits
    return model(generated[:, -1:], cache=cache).logits


def load_program(path):
    return torch.export.load(io.BytesIO(gzip.decompress(path.read_bytes())))


def small_model():
    """Beside its own like, so that there is always a finding."""
    return SdpaCaller(), torch.randn(SEQUENCE), SdpaCaller()


REPORTS = {
    "info": ["info"],
    "check": ["check"],
    "warmup": ["warmup"],
    "profile": ["profile", "stored.cases:small_model"],
    "bench": ["bench", "--quick", "--shape", "1,2,20,8", "--train"],
    "bench_sweep": ["bench", "--quick", "--sweep", "--shape", "1,1,130,8", "--features", "8"],
    "bench_ranks": ["bench", "--ranks", "2", "--shape", "1,1,64,8"],
}
_KEYED_BY_KERNEL = ".kernels", ".cache.compiled"  # which kernels there are is no part of a format


def _key_paths(value, path):
    if isinstance(value, list):
        for element in value:
            yield from _key_paths(element, f"{path}[]")
    elif isinstance(value, dict) and path not in _KEYED_BY_KERNEL:
        for key, element in value.items():
            yield f"{path}.{key}"
            yield from _key_paths(element, f"{path}.{key}")


def report_keys(name):
    """Each key of a command's JSON, as a path such as `.cases[].name`."""
    result = CliRunner().invoke(app, [*REPORTS[name], "--json"])
    assert result.exit_code == 0, result.exception
    return sorted(set(_key_paths(json.loads(result.stdout), "")))
