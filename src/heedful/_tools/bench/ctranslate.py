"""CTranslate2 in int8, in a process of its own.

It starts a second team of OpenMP threads. In one process with PyTorch's, OpenMP sees more threads than cores and stops
both from spinning, which slows every contender by up to half.
"""

import importlib
import multiprocessing
import operator
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch

from heedful._tools.bench.case import imported, quietly

_engine: Any = None  # in that process


def _load(kind: str, folder: str, threads: int) -> None:
    global _engine
    load = operator.attrgetter(kind)(importlib.import_module("ctranslate2"))
    _engine = load(folder, compute_type="int8", intra_threads=threads)


def started(checkpoint: str, kind: str) -> Callable[..., Any]:
    """A function that calls one of those below, with its arguments, in that process. `kind` is the engine's class."""
    library = imported("ctranslate2", "heedful[engines]")
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, quietly():
        library.converters.TransformersConverter(checkpoint).convert(folder, quantization="int8", force=True)
        process.submit(_load, kind, folder, torch.get_num_threads()).result()
    return lambda *call, **options: process.submit(*call, **options).result()


def mean_states(sequences: list[list[int]]) -> Any:
    states = np.asarray(_engine.forward_batch(sequences).last_hidden_state)
    return np.stack([rows[: len(tokens)].mean(0) for rows, tokens in zip(states, sequences, strict=True)])


def _first_logits(results: Any) -> Any:
    return np.array(results[0].logits[0][0]) if results[0].logits else None


def transcribe(features: Any, start: list[int], end: int, count: int, **options: Any) -> Any:
    """Whisper makes at most half of `max_length` tokens, and has no least length."""
    options |= {"max_length": 2 * max(count, len(start)), "suppress_blank": False, "suppress_tokens": [end]}
    view = importlib.import_module("ctranslate2").StorageView.from_array(features)
    return _first_logits(_engine.generate(view, [start], beam_size=1, **options))


def translate(words: list[str], count: int, **options: Any) -> Any:
    options |= {"min_decoding_length": count, "max_decoding_length": count}
    return _first_logits(_engine.translate_batch([words], beam_size=1, **options))


def generate(cached: list[str], words: list[str], count: int, **options: Any) -> Any:
    options |= {"min_length": count, "max_length": count, "include_prompt_in_result": False}
    return _first_logits(_engine.generate_batch([words], static_prompt=cached or None, **options))
