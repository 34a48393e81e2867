"""The cases of whole models. They have their checkpoints' sizes and random weights, so nothing is downloaded."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from heedful._cpu.products.choice import product_for
from heedful._models import accelerate, linearize
from heedful._tools.bench import engines, model_peers
from heedful._tools.bench.case import Contender, Workload, imported
from heedful._tools.diagnose.checks import TOLERANCES

_NEW_TOKENS, _TARGET_TOKENS = 32, 128


def _widths(dim: int, heads: int, layers: int) -> dict[str, int]:
    return {"hidden_size": dim, "num_attention_heads": heads, "intermediate_size": 4 * dim, "num_hidden_layers": layers}


_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "bert-base": ("BertModel", _widths(768, 12, 12)),
    "MiniLM-L6": ("BertModel", _widths(384, 12, 6)),
    "ELECTRA of bert-base's size": ("ElectraModel", {**_widths(768, 12, 12), "embedding_size": 768}),
    # Its MLP has a gate, so two thirds of the width give it as many weights.
    "ModernBERT of bert-base's size": (
        "ModernBertModel",
        {**_widths(768, 12, 12), "intermediate_size": 2048, "pad_token_id": 0},
    ),
    "ESM of bert-base's size": (
        "EsmModel",
        {**_widths(768, 12, 12), "vocab_size": 30000, "pad_token_id": 0, "position_embedding_type": "rotary"},
    ),
    "vit-base": ("ViTModel", _widths(768, 12, 12)),
    "CLIP ViT-L/14": ("CLIPVisionModel", {**_widths(1024, 16, 24), "patch_size": 14}),
    "distilgpt2": ("GPT2LMHeadModel", {"num_hidden_layers": 6}),
    "t5-small": ("T5ForConditionalGeneration", {"num_hidden_layers": 6, "decoder_start_token_id": 0}),
}


@dataclass(frozen=True)
class ModelCase:
    model: str
    batch: int
    length: int = 0  # 0 for pictures
    padded: bool = False  # lengths are from 8 to all
    task: str = "inference"  # or "fine-tuning", "LoRA", "generation"
    linearized: bool = False
    layers: int | None = None  # in place of the checkpoint's number
    dtype: str = "float32"

    @property
    def description(self) -> str:
        size = f"{self.batch} x {self.length}" if self.length else f"batch {self.batch}"
        size += ', padded, with padding="skip"' * self.padded + f", {self.dtype}" * (self.dtype != "float32")
        return f"{'linearized ' * self.linearized}{self.model}, {size}, {self.task}"

    def _build(self) -> Any:
        name, sizes = _MODELS[self.model]
        kind = getattr(imported("transformers"), name)
        config = kind.config_class(**sizes | ({"num_hidden_layers": self.layers} if self.layers else {}))
        if name == "BertModel":
            config.max_position_embeddings = max(self.length, 512)
        if config.is_encoder_decoder:
            config.num_decoder_layers = config.num_layers
        model = kind(config).to(getattr(torch, self.dtype))
        if self.task == "LoRA":
            peft = imported("peft", "heedful[engines]")
            model = peft.get_peft_model(
                model, peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
            )
        return model.eval()

    def _inputs(self) -> dict[str, Tensor]:
        if not self.length:
            return {"pixel_values": torch.randn(self.batch, 3, 224, 224)}
        lengths = torch.randint(8 if self.padded else self.length, self.length + 1, (self.batch, 1))
        mask = (torch.arange(self.length) < lengths).long()
        return {"input_ids": torch.randint(1000, 30000, mask.shape) * mask, "attention_mask": mask}

    def _contender(self, model: Any, inputs: dict[str, Tensor]) -> Contender:
        real = inputs["attention_mask"].bool() if self.length else ...
        if self.task == "generation":
            counts = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "pad_token_id": 0}
            return Contender(lambda: (model.generate(**inputs, **counts),), same_function=not self.linearized)
        if self.task == "inference":
            return _inference(lambda: model(**inputs)[0], real, same_function=not self.linearized)

        def step(training: bool) -> Sequence[Tensor]:
            """Without the optimizer, which is the same for all. Dropout is off for the agreement check."""
            if model.train(training).config.is_encoder_decoder:
                loss = model(**inputs, labels=inputs["input_ids"][:, :_TARGET_TOKENS].contiguous()).loss
            else:
                loss = model(**inputs)[0][real].sin().mean()
            return torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad], materialize_grads=True)

        return Contender(lambda: step(True), lambda: step(False), same_function=not self.linearized)

    def _changed(self, model: Any, padding: Any = "skip") -> Any:
        return accelerate(linearize(model) if self.linearized else model, padding=padding)

    def prepare(self, quick: bool) -> Workload:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model, inputs = self._build(), self._inputs()
        contenders: dict[str, Callable[[], Contender]] = {
            "heedful": lambda: self._contender(self._changed(copy.deepcopy(model)), inputs),
            "sdpa": lambda: self._contender(model, inputs),
        }
        if self.padded:
            contenders["heedful-default"] = lambda: self._contender(self._changed(copy.deepcopy(model), None), inputs)
        if self.task == "inference" and self.dtype == "bfloat16" and self.length and inputs["input_ids"].is_cpu:
            if not quick:
                contenders["openvino"] = lambda: self._openvino_in_bfloat16(model, inputs)
        elif self.task == "inference" and _MODELS[self.model][0] == "BertModel" and self.batch > 1:
            batch, onnx = (inputs["input_ids"], inputs["attention_mask"]), functools.cache(model_peers.exported)
            real = batch[1].bool()
            if self.padded:
                contenders["sorted"] = lambda: _inference(model_peers.sorted_by_length(model, *batch), real)
            if real.is_cpu:
                contenders["nested"] = lambda: _inference(model_peers.nested_encoder(model, *batch), real)
            if real.is_cpu and not quick:
                for name, runtime in ("onnxruntime", model_peers.onnx_runtime), ("openvino", model_peers.openvino):
                    contenders[name] = functools.partial(
                        lambda run: _inference(run(onnx(model, *batch), *batch), real, own_allocator=True), runtime
                    )
        tolerance = TOLERANCES["float32" if self.dtype == "float32" else "bfloat16"]  # roundings add up over the layers
        return Workload(contenders, self._flops(model, inputs), tolerance, product=product_for(self.dtype))

    def _openvino_in_bfloat16(self, model: Any, inputs: dict[str, Tensor]) -> Contender:
        batch = inputs["input_ids"], inputs["attention_mask"]
        engine = engines.openvino(model_peers.Traceable(copy.deepcopy(model).float()).eval(), batch, any_shape=False)
        return _inference(lambda: engine(*batch), batch[1].bool(), own_allocator=True)

    def _flops(self, model: Any, inputs: dict[str, Tensor]) -> int:
        """Of the layers' weights against the real tokens; attention and the output layer are left out."""
        config, weights = model.config, dict(model.named_parameters())
        tokens = (
            int(inputs["attention_mask"].sum()) if self.length else self.batch * ((224 // config.patch_size) ** 2 + 1)
        )
        generated = self.batch * _NEW_TOKENS * (self.task == "generation")
        targets = generated or self.batch * min(self.length, _TARGET_TOKENS)
        sources = tokens if config.is_encoder_decoder else tokens + generated
        products = sum(
            weight.numel() * (targets if name.startswith("decoder.") else sources)
            for name, weight in weights.items()
            if weight.ndim == 2 and any(part.isdigit() for part in name.split("."))
        )
        return products * {"fine-tuning": 6, "LoRA": 4}.get(self.task, 2)


def _inference(encode: Callable[[], Tensor], real: Any, **traits: bool) -> Contender:
    run = torch.inference_mode()(encode)
    return Contender(lambda: (run(),), lambda: (run()[real],), **traits)


CASES = {
    "bert-padded": ModelCase("bert-base", 32, 128, padded=True),
    "bert": ModelCase("bert-base", 32, 128),
    "bert-bfloat16": ModelCase("bert-base", 8, 128, dtype="bfloat16"),
    **{
        f"{name.lower()}-padded": ModelCase(f"{name} of bert-base's size", 32, 128, padded=True)
        for name in ("ELECTRA", "ModernBERT", "ESM")
    },
    "minilm-padded": ModelCase("MiniLM-L6", 32, 128, padded=True),
    "minilm": ModelCase("MiniLM-L6", 32, 128),
    "minilm-tuning": ModelCase("MiniLM-L6", 32, 128, padded=True, task="fine-tuning"),
    "minilm-lora": ModelCase("MiniLM-L6", 32, 128, padded=True, task="LoRA"),
    "minilm-sentence": ModelCase("MiniLM-L6", 1, 16),
    "vit": ModelCase("vit-base", 8),
    "clip": ModelCase("CLIP ViT-L/14", 2),
    "gpt2-generation": ModelCase("distilgpt2", 1, 16, task="generation"),
    "t5-generation": ModelCase("t5-small", 1, 16, task="generation"),
    **{
        f"linearized-{name}-{length // 1024}k": ModelCase(model, 1, length, task=task, linearized=True)
        for name, model, task in (
            ("t5-tuning", "t5-small", "fine-tuning"),
            ("t5-generation", "t5-small", "generation"),
            ("bert", "bert-base", "inference"),
        )
        for length in (1024, 4096)
    },
}
