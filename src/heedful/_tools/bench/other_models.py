"""The cases of models that are not built like BERT or Llama. Their weights are random."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from heedful._models import accelerate
from heedful._tools.bench.case import Contender, Workload, imported

_LEAST_COSINE = 0.99
Example = tuple[nn.Module, Callable[[Any], Tensor]]  # a model, and how to run it


class _ClipBlock(nn.Module):
    """Built as in OpenAI's code: PyTorch's attention module, with the length first."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, width // 64)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norms[0](x)
        x = x + self.attention(normalized, normalized, normalized, need_weights=False)[0]
        hidden = self.up(self.norms[1](x))
        return x + self.down(hidden * torch.sigmoid(1.702 * hidden))


class _OwnBlock(nn.Module):
    """Built as in nanoGPT."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (y.unflatten(2, (-1, 64)).transpose(1, 2) for y in self.qkv(self.norms[0](x)).chunk(3, 2))
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


def _own_blocks() -> Example:
    x = torch.randn(1, 12, 384)
    return nn.Sequential(*(_OwnBlock(384) for _ in range(6))), lambda model: model(x)


def _clip() -> Example:
    x = torch.randn(50, 8, 768)
    return nn.Sequential(*(_ClipBlock(768) for _ in range(12))), lambda model: model(x)


def _deberta() -> Example:
    library, ids = imported("transformers"), torch.randint(1000, 30000, (4, 128))
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, "num_hidden_layers": 12}
    positions = {
        "relative_attention": True,
        "position_buckets": 256,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
    }
    return library.DebertaV2Model(library.DebertaV2Config(vocab_size=30000, **sizes, **positions)), lambda model: model(
        ids
    )[0]


def _swin() -> Example:
    library, pictures = imported("transformers"), torch.randn(4, 3, 224, 224)
    return library.SwinModel(library.SwinConfig()), lambda model: model(pictures)[0]


def _dit() -> Example:
    model = imported("diffusers", "heedful[engines]").DiTTransformer2DModel(12, 64, num_layers=12)
    latents, steps = torch.randn(2, 4, 32, 32), torch.tensor([10, 500])
    return model, lambda model: model(latents, steps, steps)[0]


@dataclass(frozen=True)
class OtherModelCase:
    build: Callable[[], Example]
    description: str
    quantize: Any = "int8"

    def prepare(self, quick: bool) -> Workload:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model, run = self.build()

        def contender(model: nn.Module) -> Contender:
            return Contender(torch.inference_mode()(lambda: (run(model).flatten(1),)))

        with FlopCounterMode(display=False) as counter, torch.no_grad():
            exact = run(model.eval().requires_grad_(False)).flatten(1)
        contenders = {
            "heedful": lambda: contender(accelerate(copy.deepcopy(model), quantize=self.quantize)),
            "sdpa": lambda: contender(model),
        }
        if self.quantize:
            contenders["heedful-float32"] = lambda: contender(accelerate(copy.deepcopy(model)))
        return Workload(
            contenders, counter.get_total_flops(), 1 - _LEAST_COSINE, product=self.quantize or "float32", exact=exact
        )


CASES = {
    "own-blocks": OtherModelCase(_own_blocks, "six blocks as in nanoGPT, of width 384, on 12 tokens", None),
    "int8-deberta": OtherModelCase(_deberta, "DeBERTa-v2 of deberta-v3-base's size in int8, 4 x 128"),
    "int8-swin": OtherModelCase(_swin, "Swin-T in int8, batch 4"),
    "int8-dit": OtherModelCase(_dit, "diffusers' DiT-B/2 in int8, batch 2"),
    "int8-openai-clip": OtherModelCase(_clip, "the blocks of OpenAI's CLIP ViT-B/32 in int8, batch 8"),
}
