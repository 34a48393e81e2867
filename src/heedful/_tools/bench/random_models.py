"""Language models with random weights, at the sizes of published ones."""

from typing import Any, NamedTuple

from heedful._tools.bench.case import imported


class RandomModel(NamedTuple):
    description: str
    kind: str  # its class in Transformers
    settings: dict[str, Any]
    lora_rank: int = 0  # of an adapter on every linear layer, which is not merged

    def build(self) -> Any:
        kind = getattr(imported("transformers"), self.kind)
        model = kind(kind.config_class(**self.settings))
        if self.lora_rank:
            peft = imported("peft", "heedful[engines]")
            adapter = peft.LoraConfig(r=self.lora_rank, target_modules="all-linear", init_lora_weights=False)
            model = peft.inject_adapter_in_model(adapter, model)
        return model.eval()


def _sizes(width: int, hidden: int, layers: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    heads_sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return sizes | heads_sizes | {"tie_word_embeddings": True} | others


def _like_smol(family: str, kind: str, lora_rank: int = 0, **others: Any) -> RandomModel:
    settings = _sizes(576, 1536, 30, 9, 3, vocab_size=49152, pad_token_id=0, **others)
    return RandomModel(f"{family} of SmolLM2's size", kind, settings, lora_rank)


QWEN = RandomModel("a model of Qwen3-0.6B's size", "Qwen3ForCausalLM", _sizes(1024, 3072, 28, 16, 8, head_dim=128))
HYBRID = RandomModel(
    "a model of Qwen3.5-0.8B's size", "Qwen3_5ForCausalLM", _sizes(1024, 3584, 24, 8, 2, linear_num_value_heads=16)
)
_GEMMA_4 = {
    "head_dim": 64,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 49152,
    "hidden_size_per_layer_input": 32,
}
FAMILIES = {
    "llama": _like_smol("Llama", "LlamaForCausalLM"),
    "smollm3": _like_smol("SmolLM3", "SmolLM3ForCausalLM"),
    "granite": _like_smol("Granite", "GraniteForCausalLM"),
    "gemma4": _like_smol("Gemma 4", "Gemma4ForCausalLM", **_GEMMA_4),
    "lfm2": _like_smol("LFM2", "Lfm2ForCausalLM", block_auto_adjust_ff_dim=False, full_attn_idxs=list(range(2, 30, 3))),
    "lora": _like_smol("Llama with LoRA of rank 8,", "LlamaForCausalLM", lora_rank=8),
}
MIXTURE = RandomModel(
    "a mixture of Granite-1B-A400M's size",
    "GraniteMoeForCausalLM",
    _sizes(1024, 512, 24, 16, 8, vocab_size=49155, num_local_experts=32, num_experts_per_tok=8),
)
NARROW = RandomModel("30 Llama layers of width 64", "LlamaForCausalLM", _sizes(64, 64, 30, 2, 1, vocab_size=256))
NO_LAYERS = NARROW._replace(settings=NARROW.settings | {"num_hidden_layers": 0})
