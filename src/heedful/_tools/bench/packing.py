"""`heedful bench --packing`: what packed weights cost in accuracy, and take in memory and in time to load."""

import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._cpu.products.formats import FORMATS, INT4
from heedful._models import accelerate
from heedful._models.weights import quantizing
from heedful._models.weights.kinds import is_transposed
from heedful._tools.bench.case import imported
from heedful._tools.bench.embeddings import prose
from heedful._tools.bench.generation import SMOL, pretrained, prose_tokens
from heedful._tools.bench.random_models import QWEN

_PIECES, _LENGTH = 4, 512


class Figure(NamedTuple):
    subject: str
    what: str
    value: float
    unit: str = ""


def _in_q4_0(model: Any) -> Any:
    """With the values of llama.cpp's Q4_0, and of its Q8_0 wherever heedful keeps 8 bits."""
    gguf, model = imported("gguf", "heedful[llama-cpp]"), copy.deepcopy(model)
    for choice in {id(x.weight): x for x in quantizing.choices(model, INT4)}.values():
        weight = choice.weight.T if is_transposed(choice.owner) else choice.weight
        kind = gguf.GGMLQuantizationType["Q4_0" if choice.form == INT4 else "Q8_0"]
        weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.contiguous().numpy(), kind), kind)))
    return model


@torch.no_grad()
def accuracy(checkpoint: str) -> Iterator[Figure]:
    library, name = imported("transformers"), checkpoint.rpartition("/")[2]
    model = library.AutoModelForCausalLM.from_pretrained(checkpoint).float()
    ids = library.AutoTokenizer.from_pretrained(checkpoint)(" ".join(prose()[:200]), return_tensors="pt").input_ids
    pieces = ids[0, : _PIECES * _LENGTH].view(_PIECES, 1, _LENGTH)

    def predictions(model: Any) -> Tensor:
        return torch.cat([model(piece).logits[0, :-1].log_softmax(-1) for piece in pieces])

    exact, targets = predictions(model), pieces[..., 1:].reshape(-1, 1)
    yield Figure(f"{name}, float32", "perplexity", float((-exact.gather(1, targets)).mean().exp()))
    for label in *FORMATS, "Q4_0":
        found = predictions(accelerate(copy.deepcopy(model), quantize=label) if label in FORMATS else _in_q4_0(model))  # type: ignore[arg-type]
        yield Figure(f"{name}, {label}", "perplexity", float((-found.gather(1, targets)).mean().exp()))
        yield Figure(f"{name}, {label}", "KL divergence", float((exact.exp() * (exact - found)).sum(-1).mean()))


@torch.no_grad()
def attention_in_int8(length: int) -> Figure:
    """Over the last predictions, with the weights in float32."""
    model, ids = pretrained(SMOL), prose_tokens(SMOL, length)[None]
    exact, found = (
        accelerate(model, attention=x)(ids, logits_to_keep=_LENGTH).logits[0].log_softmax(-1) for x in (None, "int8")
    )
    return Figure(
        f'{SMOL.rpartition("/")[2]}, attention="int8" at {length:,}',
        "KL divergence",
        float((exact.exp() * (exact - found)).sum(-1).mean()),
    )


def _loaded(rounds: int, *arguments: Any) -> dict[str, float]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("loading.py")), *arguments]
    runs = [json.loads(subprocess.run(command, capture_output=True, check=True).stdout) for _ in range(rounds)]
    return {name: median(run[name] for run in runs) for name in runs[0]}


def loading(rounds: int) -> Iterator[Figure]:
    from heedful.hf import HeedfulConfig

    with tempfile.TemporaryDirectory() as folder:
        model, floats = QWEN.build().bfloat16(), Path(folder, "bfloat16")
        model.save_pretrained(floats)
        yield Figure("bfloat16", "largest tensor", max(x.nbytes for x in model.parameters()) / 1e6, "MB")
        for name in "bfloat16", *FORMATS:
            if name in FORMATS:
                request: Any = HeedfulConfig(name)  # type: ignore[arg-type]
                type(model).from_pretrained(floats, quantization_config=request).save_pretrained(Path(folder, name))
                packing = _loaded(1, floats, name)
                yield Figure(name, "packing as it loads", packing["seconds"], "s")
                yield Figure(name, "peak of private memory then", packing["peak_private"] / 1e6, "MB")
                yield Figure(name, "resident afterwards", packing["resident"] / 1e6, "MB")
            found = _loaded(rounds, Path(folder, name))
            yield Figure(name, "file", Path(folder, name, "model.safetensors").stat().st_size / 1e6, "MB")
            yield Figure(name, "loading it", found["seconds"], "s")
            yield Figure(name, "resident after generating", found["resident"] / 1e6, "MB")
            yield Figure(name, "private part of that", found["private"] / 1e6, "MB")


def figures(rounds: int) -> Iterator[Figure]:
    imported("transformers").logging.disable_progress_bar()
    imported("transformers").logging.set_verbosity_error()
    for checkpoint in SMOL, "openai-community/gpt2":
        yield from accuracy(checkpoint)
    yield from map(attention_in_int8, (2048, 8192))
    yield from (figure._replace(subject=f"{QWEN.description}, {figure.subject}") for figure in loading(rounds))
