"""The cases of pretrained encoders on real prose, in int8, beside the engines. They download their checkpoints."""

import copy
import functools
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from heedful._models import accelerate
from heedful._tools.bench import engines, model_peers
from heedful._tools.bench.case import Contender, Workload, imported
from heedful._tools.bench.engines import Batch, Engine

CHECKPOINTS = {"MiniLM-L6": "sentence-transformers/all-MiniLM-L6-v2", "bert-base": "google-bert/bert-base-uncased"}
_QUERY = "how do I raise an exception in a generator"  # 11 tokens
_LONGEST, _CALIBRATION_TEXTS = 256, 64
_LEAST_COSINE = 0.8  # an engine's int8 may be poor, but below this it has been set up wrongly


@functools.cache
def prose() -> list[str]:
    """Paragraphs of Python's reference manual, in a fixed random order."""
    paragraphs = {" ".join(text.split()) for topic in topics.values() for text in re.split(r"\n\s*\n", topic)}
    found = sorted(text for text in paragraphs if re.fullmatch(r"[A-Z][^=>|*]{60,}\.", text))
    random.Random(0).shuffle(found)
    return found


def sorted_batches(tokenizer: Any, texts: Sequence[str], size: int) -> list[Batch]:
    texts = sorted(texts, key=lambda text: len(tokenizer.tokenize(text)))
    options = {"padding": True, "truncation": True, "max_length": _LONGEST, "return_tensors": "pt"}
    encoded = [tokenizer(texts[first : first + size], **options) for first in range(0, len(texts), size)]
    return [(batch["input_ids"], batch["attention_mask"]) for batch in encoded]


@torch.inference_mode()
def embed(engine: Engine, batches: Sequence[Batch]) -> Tensor:
    """The same loop for all: each batch's hidden states, and their mean over the real tokens."""
    return torch.cat(
        [(mask[:, None].float() @ engine(ids, mask).float())[:, 0] / mask.sum(1, True) for ids, mask in batches]
    )


def in_pytorch(model: Any) -> Engine:
    return lambda ids, mask: model(ids, mask)[0]


@dataclass(frozen=True)
class EmbeddingCase:
    model: str
    batch: int
    texts: int = 0  # 0 for one short query

    @property
    def description(self) -> str:
        size = (
            f'{self.texts} paragraphs sorted by length, in batches of {self.batch}, with padding="skip"'
            if self.texts
            else "one query of 11 tokens"
        )
        return f"pretrained {self.model} in int8, {size}"

    def prepare(self, quick: bool) -> Workload:
        transformers, checkpoint = imported("transformers"), CHECKPOINTS[self.model]
        transformers.logging.disable_progress_bar()
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        model = transformers.AutoModel.from_pretrained(checkpoint, dtype=torch.float32).eval()
        batches = sorted_batches(tokenizer, prose()[: self.texts] or [_QUERY], self.batch)
        calibration = sorted_batches(tokenizer, prose()[-_CALIBRATION_TEXTS:], 4)
        traceable, example = model_peers.Traceable(model).eval(), calibration[-2]
        makers: dict[str, Callable[[], Engine]] = {
            "heedful": lambda: in_pytorch(accelerate(copy.deepcopy(model), quantize="int8", padding="skip")),
            "sdpa": lambda: in_pytorch(model),
            "heedful-float32": lambda: in_pytorch(accelerate(copy.deepcopy(model), padding="skip")),
        }
        deployed: dict[str, Callable[[], Engine]] = {
            "openvino": lambda: engines.openvino(traceable, example),
            "openvino-int8": lambda: engines.openvino_int8(traceable, calibration),
            "onnxruntime-int8": lambda: engines.onnx_runtime_int8(
                model_peers.exported(model, *example, any_shape=True), model.config
            ),
            "ctranslate2-int8": lambda: engines.ctranslate2_int8(checkpoint),
        }

        def contender(name: str) -> Contender:
            engine = (makers | deployed)[name]()
            return Contender(lambda: (embed(engine, batches),), own_allocator=name in deployed)

        contenders = {name: functools.partial(contender, name) for name in (makers if quick else makers | deployed)}
        weights = sum(weight.numel() for weight in model.encoder.parameters() if weight.ndim == 2)
        flops = 2 * weights * sum(int(mask.sum()) for _, mask in batches)
        return Workload(contenders, flops, 1 - _LEAST_COSINE, product="int8", exact=embed(in_pytorch(model), batches))


CASES = {
    "int8-minilm-8": EmbeddingCase("MiniLM-L6", 8, 128),
    "int8-minilm-32": EmbeddingCase("MiniLM-L6", 32, 128),
    "int8-minilm-query": EmbeddingCase("MiniLM-L6", 1),
    "int8-bert-8": EmbeddingCase("bert-base", 8, 64),
    "int8-bert-32": EmbeddingCase("bert-base", 32, 64),
    "int8-bert-query": EmbeddingCase("bert-base", 1),
}
