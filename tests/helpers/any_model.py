"""A small random model of any Transformers type, and inputs for it. Many types cannot be shrunk by general rules."""

import inspect
import re

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

BATCH, LENGTH, PADDED = 2, 14, 5
_MOST_PARAMETERS = 20e6
_VOCABULARY = 256
_CLASS_NAMES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
_WITH_HEADS = {kind for table in _CLASS_NAMES.values() for kind in table}
_CLASS_NAMES["other"] = {kind: x for kind, x in modeling_auto.MODEL_MAPPING_NAMES.items() if kind not in _WITH_HEADS}
TYPES = [f"{head}/{kind}" for head, table in _CLASS_NAMES.items() for kind in sorted(table)]

# The first pattern that is found in a setting's name gives its largest value.
_CAPS = {
    "hidden_size_per_layer_input": 8,
    "vocab_size": _VOCABULARY,
    "key_value_heads|kv_heads|per_tok|top_?k_experts|moe_top_?k|index_n_heads|linear_num_key_heads": 2,
    "^n_group|topk_group|first_k_dense|shared_experts": 1,
    "heads?$|experts$": 4,
    "qk_(no|ro)pe_head_dim|rotary_dim": 8,
    "head_dim|d_kv|kv_channels|lora_rank": 16,
    "sliding_window$|local_attention|attention_chunk|index_topk": 5,
    "hidden_size|hidden_dim|d_model|n_embd|emb(ed|edding)?_(dim|size)|^(projection_)?dim$": 64,
    "intermediate_size|ffn_dim|d_ff|n_inner|mlp_dim|dim_feedforward": 48,
    "max_position_embeddings": 512,
    "max_source_positions": 32,
}
_IF_UNSET = {"head_dim": 16, "pad_token_id": 0, "vocab_size": _VOCABULARY}
_DEPTH = re.compile("(num_hidden|num|n|encoder|decoder)_layers?$")


class Unbuildable(Exception):
    pass


def shrunk(settings):
    depth = next((value for name, value in settings.items() if _DEPTH.search(name) and type(value) is int), 0)
    # One layer of each kind stays, such as sliding and full attention.
    kinds = settings.get("layer_types") if len(settings.get("layer_types") or ()) == depth > 0 else range(depth)[:2]
    layers = sorted({0, depth - 1, *(list(kinds).index(kind) for kind in kinds)})
    small = {}
    for name, value in settings.items():
        if name in ("model_type", "transformers_version", "per_layer_config", "stage_names") or name.startswith("out_"):
            continue
        if isinstance(value, dict) and "model_type" in value:
            value = shrunk(value) | {"model_type": value["model_type"]}
        elif isinstance(value, list) and len(value) == depth > 4:
            value = [value[layer] for layer in layers]
        elif re.search("token_(id|index)$", name) and value is not None:
            value = value % _VOCABULARY if type(value) is int else 2
        elif type(value) is int and _DEPTH.search(name):
            value = len(layers) if value == depth else min(value, 2)
        elif type(value) is int:
            value = min(value, next((cap for pattern, cap in _CAPS.items() if re.search(pattern, name)), value))
        small[name] = value
    if settings.get("num_key_value_heads", 0) == settings.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    small |= {name: value for name, value in _IF_UNSET.items() if small.get(name, value) is None}
    if "_vl" in settings.get("model_type", "") and "rope_theta" in (small.get("rope_parameters") or ()):
        small["rope_parameters"] = small["rope_parameters"] | {"mrope_section": [2, 3, 3]}  # of a head of 16
    if "qk_rope_head_dim" in small and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    if type(small.get("image_size")) is type(small.get("patch_size")) is int and "depths" not in small:
        small["image_size"] = 3 * small["patch_size"]
    return small


def build(kind, implementation):
    """`kind` is one of the TYPES. `implementation` may be None, for the type's default."""
    head, model_type = kind.split("/")
    name = _CLASS_NAMES[head][model_type]
    try:
        model_class = getattr(hf, name if isinstance(name, str) else name[0])
        settings = shrunk(model_class.config_class().to_dict())
        if head == "causal" and "is_decoder" in settings and not settings.get("is_encoder_decoder"):
            settings["is_decoder"] = True

        def make():
            return model_class._from_config(model_class.config_class(**settings), attn_implementation=implementation)

        with torch.device("meta"):
            parameters = make().num_parameters()
        if parameters > _MOST_PARAMETERS:
            raise MemoryError(f"it keeps {parameters:,} parameters")
        torch.manual_seed(0)
        model = make().float().eval()
    except Exception as error:
        raise Unbuildable(f"{kind} does not shrink: {error}"[:200]) from error
    for module in model.modules():  # fresh weights are so small that every query attends evenly
        if type(module) in (torch.nn.Linear, hf.pytorch_utils.Conv1D):
            torch.nn.init.normal_(module.weight, std=max(module.weight.shape) ** -0.5)
        elif type(module) is torch.nn.Conv2d:  # and many in a row would leave only subnormal numbers
            torch.nn.init.normal_(module.weight, std=module.weight[0].numel() ** -0.5)
    return model


def inputs_for(model, side):
    """Candidates, of which the model may take one. The second text is padded on the `side`, with the pad token."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(1)
    real = torch.ones(BATCH, LENGTH, dtype=torch.bool)
    real[1, slice(PADDED) if side == "left" else slice(-PADDED, None)] = False
    tokens = torch.randint(4, 24, real.shape, generator=generator)
    pad_token = getattr(config.get_text_config(), "pad_token_id", None) or 0
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None)
    size = size if type(size) is int and size <= 256 else 64
    parts = {
        "input_ids": {"input_ids": tokens.where(real, pad_token), "attention_mask": real.long()},
        "pixel_values": {"pixel_values": torch.randn(BATCH, 3, size, size, generator=generator)},
        "input_values": {"input_values": torch.randn(BATCH, 3000, generator=generator)},
        "input_features": {"input_features": torch.randn(BATCH, 80, 64, generator=generator)},
    }
    shared = {"decoder_input_ids": tokens[:, :4]} if "decoder_input_ids" in takes else {}
    alone = [part | shared for name, part in parts.items() if name in takes]
    together = [parts["input_ids"] | parts["pixel_values"] | shared] * (
        "input_ids" in takes and "pixel_values" in takes
    )
    return together + alone
