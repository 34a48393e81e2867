"""A tiny random model of each family, and inputs for it."""

import torch
import transformers as hf

WIDTHS = {"hidden_size": 36, "num_attention_heads": 3, "num_hidden_layers": 2, "intermediate_size": 50}
TEXT, IMAGE = WIDTHS | {"vocab_size": 99}, WIDTHS | {"image_size": 32, "patch_size": 4}
T5 = {
    "vocab_size": 99,
    "d_model": 36,
    "d_kv": 10,
    "d_ff": 50,
    "num_layers": 2,
    "num_heads": 3,
    "decoder_start_token_id": 0,
}
TWO_SIDED = {"vocab_size": 99, "d_model": 36} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 3, "ffn_dim": 50}.items()
}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 98}
WHISPER = TWO_SIDED | SPECIAL | {"num_mel_bins": 8, "max_source_positions": 60, "decoder_start_token_id": 1}
MODERN = {"local_attention": 12, "cls_token_id": 1, "sep_token_id": 2}
GEMMA = {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 12, "use_bidirectional_attention": True}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
WAVES = {"conv_dim": (8,), "conv_stride": (2,), "conv_kernel": (2,), "num_conv_pos_embedding_groups": 2}
WAVES |= {"num_conv_pos_embeddings": 4, "mask_time_prob": 0.0, "layerdrop": 0.0}
ENCODERS = {
    "bert": lambda: hf.BertModel(hf.BertConfig(**TEXT)),
    "bert-tanh": lambda: hf.BertModel(hf.BertConfig(**TEXT, hidden_act="gelu_new")),
    "bert-mish": lambda: hf.BertModel(hf.BertConfig(**TEXT, hidden_act="mish")),
    "bert-wide": lambda: hf.BertModel(hf.BertConfig(**TEXT | {"hidden_size": 402, "intermediate_size": 901})),
    "roberta": lambda: hf.RobertaModel(hf.RobertaConfig(**TEXT, hidden_act="silu")),
    "xlm-roberta": lambda: hf.XLMRobertaModel(hf.XLMRobertaConfig(**TEXT)),
    "distilbert": lambda: hf.DistilBertModel(
        hf.DistilBertConfig(vocab_size=99, dim=36, n_heads=3, n_layers=2, hidden_dim=50)
    ),
    "mpnet": lambda: hf.MPNetModel(hf.MPNetConfig(**TEXT)),
    "vit": lambda: hf.ViTModel(hf.ViTConfig(**IMAGE)),
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**IMAGE)),
    "clip-text": lambda: hf.CLIPTextModel(hf.CLIPTextConfig(**TEXT, **SPECIAL)),
    "clip-vision": lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**IMAGE)),
    "t5": lambda: hf.T5EncoderModel(hf.T5Config(**T5)),
    "t5-gated": lambda: hf.T5EncoderModel(hf.T5Config(**T5, feed_forward_proj="gated-gelu")),
    "bart": lambda: hf.BartModel(hf.BartConfig(**TWO_SIDED)).encoder,
    "whisper": lambda: hf.WhisperModel(hf.WhisperConfig(**WHISPER)).encoder,
    "electra": lambda: hf.ElectraModel(hf.ElectraConfig(**TEXT)),
    "albert": lambda: hf.AlbertModel(hf.AlbertConfig(**TEXT)),
    "deit": lambda: hf.DeiTModel(hf.DeiTConfig(**IMAGE)),
    "siglip": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**IMAGE)),
    "esm": lambda: hf.EsmModel(hf.EsmConfig(**TEXT, pad_token_id=0, position_embedding_type="rotary")),
    "modernbert": lambda: hf.ModernBertModel(hf.ModernBertConfig(**TEXT, **SPECIAL, **MODERN)),
    "embeddinggemma": lambda: hf.Gemma3TextModel(hf.Gemma3TextConfig(**TEXT, **SPECIAL, **GEMMA)),
    "wav2vec2": lambda: hf.Wav2Vec2Model(hf.Wav2Vec2Config(**TEXT, **WAVES)),
    "wav2vec2-stable": lambda: hf.Wav2Vec2Model(hf.Wav2Vec2Config(**TEXT, **WAVES, do_stable_layer_norm=True)),
}
GENERATORS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=99, n_embd=36, n_head=3, n_layer=2, **SPECIAL)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, **SPECIAL, num_key_value_heads=1)),
    "mistral": lambda: hf.MistralForCausalLM(
        hf.MistralConfig(**TEXT, **SPECIAL, num_key_value_heads=1, sliding_window=7)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5)),
    "bart": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**TWO_SIDED)),
    "whisper": lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER, begin_suppress_tokens=None)),
}

# These are wide enough for the kernel of few tokens, which takes whole vectors.
WIDE = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 3, "intermediate_size": 416}
WIDE |= {"vocab_size": 99, "num_key_value_heads": 2, "head_dim": 32, **SPECIAL}
WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
# A head's output can nearly cancel, and with a tiny epsilon its norm then magnifies all rounding.
HYBRID |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "rms_norm_eps": 0.01}
WIDE_T5 = T5 | {"d_model": 64, "d_kv": 32, "d_ff": 96}
WIDE_TWO_SIDED = TWO_SIDED | {"d_model": 96, "decoder_ffn_dim": 160}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
PARTIAL = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}


def _causal(name, **options):
    return lambda: getattr(hf, f"{name}ForCausalLM")(getattr(hf, f"{name}ForCausalLM").config_class(**WIDE | options))


def _two_sided(name, **options):
    kind = getattr(hf, name)
    return lambda: kind(kind.config_class(**WIDE_TWO_SIDED | SPECIAL | {"decoder_start_token_id": 1} | options))


DECODERS = {
    "llama": _causal("Llama"),
    "llama-yarn": _causal(
        "Llama", rope_parameters=YARN, max_position_embeddings=64, attention_bias=True, mlp_bias=True
    ),
    "llama-ragged": GENERATORS["llama"],
    "mistral": _causal("Mistral", sliding_window=9),
    "ministral": _causal("Ministral", **WINDOWS),
    "qwen2": _causal("Qwen2", num_key_value_heads=4),
    "qwen3": _causal("Qwen3", head_dim=64, use_sliding_window=True, **WINDOWS),
    "gemma": _causal("Gemma", num_key_value_heads=1),
    "gemma2": _causal("Gemma2", attn_logit_softcapping=0.7, query_pre_attn_scalar=16, **WINDOWS),
    "gemma3": _causal("Gemma3", **WINDOWS),
    "phi3": _causal("Phi3"),
    "phi3-partial": _causal("Phi3", head_dim=64, rope_parameters=PARTIAL),
    "qwen3.5": _causal("Qwen3_5", **HYBRID, head_dim=128, linear_key_head_dim=16, linear_value_head_dim=64),
    "qwen3.5-ragged": _causal(
        "Qwen3_5",
        **HYBRID,
        num_attention_heads=2,
        hidden_size=44,
        intermediate_size=52,
        head_dim=26,  # like the other sizes, it fills no tile shape's vectors
        linear_key_head_dim=9,
        linear_value_head_dim=7,
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=99, n_embd=96, n_head=3, n_layer=3, scale_attn_by_inverse_layer_idx=True, **SPECIAL)
    ),
    "gpt2-ragged": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=99, n_embd=36, n_inner=50, n_head=3, n_layer=2, **SPECIAL)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**WIDE_T5)),
    "t5-ragged": GENERATORS["t5"],
    "mt5": lambda: hf.MT5ForConditionalGeneration(hf.MT5Config(**WIDE_T5)),
    "bart": _two_sided("BartForConditionalGeneration", forced_eos_token_id=None),
    "mbart": _two_sided("MBartForConditionalGeneration", forced_eos_token_id=None),
    "marian": _two_sided("MarianMTModel", forced_eos_token_id=None, activation_function="swish"),
    "pegasus": _two_sided("PegasusForConditionalGeneration", forced_eos_token_id=None),
    "m2m100": _two_sided("M2M100ForConditionalGeneration"),
    "whisper": _two_sided(
        "WhisperForConditionalGeneration", num_mel_bins=8, max_source_positions=60, begin_suppress_tokens=None
    ),
}

_SHARED = {"moe_intermediate_size": 48, "num_experts_per_tok": 2}
MIXTURES = {
    "qwen3-moe": _causal("Qwen3Moe", **_SHARED, num_experts=12, norm_topk_prob=True),
    "qwen2-moe": _causal("Qwen2Moe", **_SHARED, num_experts=5, shared_expert_intermediate_size=80),
    "olmoe": _causal("Olmoe", num_experts=20, num_experts_per_tok=5, intermediate_size=64),
    "granite-moe": _causal("GraniteMoe", num_local_experts=4, num_experts_per_tok=1),
    "mixtral": _causal("Mixtral", num_local_experts=3, hidden_size=44, intermediate_size=52),
    "gpt-oss": _causal("GptOss", num_local_experts=6, num_experts_per_tok=3, intermediate_size=80, **WINDOWS),
    "glm4-moe": _causal("Glm4Moe", **_SHARED, n_routed_experts=12, n_group=3, topk_group=2),
}


def build(make, spread=1.0):
    """With every weight random and large enough to matter: fresh biases are zeros, and norms ones."""
    model = make().eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(torch.randn_like(weight) * spread * weight[0].numel() ** -0.5)
    return model


def inputs_for(model, padding="right", batch=8, length=50):
    if model.config.model_type == "whisper":
        return {"input_features": torch.randn(batch, 8, 120)}
    if model.config.model_type == "wav2vec2":
        return {"input_values": torch.randn(batch, 2 * length)}
    if hasattr(model.config, "patch_size"):
        return {"pixel_values": torch.randn(batch, 3, 32, 32)}
    right = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    real = {"right": right, "left": right.flip(1), "holes": torch.rand(batch, length) < 0.7, "none": right | True}[
        padding
    ]
    tokens = torch.randint(3, 98, (batch, length)).where(real, model.config.pad_token_id or 0)
    return {"input_ids": tokens, "attention_mask": real.long()}
