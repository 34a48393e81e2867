"""Write what packed weights and the cache in int8 add. A folder, once committed, never changes.

In `tests/`:

    python -m stored.write_v3 stored/v3
"""

import sys
from pathlib import Path

import torch
import transformers as hf

import heedful
from heedful.hf import HeedfulConfig

SIZES = {"vocab_size": 40, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
SIZES |= {"num_key_value_heads": 1, "initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "llama": hf.LlamaConfig(**SIZES, intermediate_size=136, tie_word_embeddings=True),
    "gpt_oss": hf.GptOssConfig(**SIZES, intermediate_size=24, num_local_experts=2, num_experts_per_tok=2),
}
TOKENS = torch.arange(3, 33)[None]


@torch.no_grad()
def write(folder):
    torch.manual_seed(0)
    for name, config in MODELS.items():
        hf.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(floats := folder / f"{name}_floats")
        for quantize in "int8", "int4":
            request = HeedfulConfig(quantize)
            model = hf.AutoModelForCausalLM.from_pretrained(floats, quantization_config=request, dtype=torch.float32)
            model.save_pretrained(packed := folder / f"{name}_{quantize}")
            torch.save(model(TOKENS).logits, packed / "logits.pt")
    torch.save(model, packed / "whole.pt")
    write_cache(folder)


@torch.no_grad()
def write_cache(folder):
    model = hf.AutoModelForCausalLM.from_pretrained(folder / "llama_floats", dtype=torch.float32)
    torch.save(
        heedful.accelerate(model, attention="int8")(TOKENS.repeat(1, 9)).past_key_values, folder / "int8_cache.pt"
    )


if __name__ == "__main__":
    write(Path(sys.argv[1]))
