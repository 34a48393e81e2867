"""Starting continuous batching for a model on heedful: its attention, its masks, and the memory of its cache."""

import ctypes
import gc
import mmap
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from heedful._frameworks import transformers as private
from heedful._frameworks.torch import private as torch_private
from heedful._frameworks.torch.memory import dismiss_openmp_threads
from heedful.hf._batch_masks import Batch, BatchMask
from heedful.hf._implementation import NAME, stood_in_for

_DESCRIBES_MASKS = "_heedful_describes_masks"
_FROZEN_BY_PYTHON = 1000  # 3.12 starts with a few hundred. Any more are the program's, and must stay frozen


def choose_attention(stock: Callable[..., None], manager: Any, model: Any, *arguments: Any, **options: Any) -> None:
    """In place of the manager's own choice, which refuses names that it does not know. It then builds no masks."""
    if private.implementation_of(model.config) != NAME or stood_in_for(model.config):
        stock(manager, model, *arguments, **options)


def generate_batch(stock: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    """It collects garbage twice, to free its caches. That takes a second, unless older objects are left out."""
    if private.implementation_of(model.config) != NAME or gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        return stock(model, *arguments, **options)
    gc.freeze()
    try:
        return stock(model, *arguments, **options)
    finally:
        gc.unfreeze()


def start(stock: Callable[..., None], manager: Any) -> None:
    if private.implementation_of(manager.model.config) == NAME:
        dismiss_openmp_threads()
    stock(manager)


def _zeros(size: int) -> Tensor:
    """It is PyTorch's own memory, whose storage the cache can release and get back."""
    memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    start = min(-memory.data_ptr() % mmap.PAGESIZE, size)
    end = size - (size - start) % mmap.PAGESIZE
    memory[:start], memory[end:] = 0, 0
    failed = ctypes.CDLL(None).madvise(
        ctypes.c_void_p(memory.data_ptr() + start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED
    )
    return memory.zero_() if failed else memory


class _LazyZeros(TorchFunctionMode):
    """Linux clears each page of memory when it is first touched, so a cache costs only what requests use."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_bytes = (
            function is torch.zeros and kwargs.get("dtype") is torch.uint8 and len(args) == 1 and type(args[0]) is int
        )
        if (
            is_bytes
            and args[0]
            and kwargs.keys() == {"dtype", "device"}
            and torch.device(kwargs["device"]).type == "cpu"
        ):
            return _zeros(args[0])
        return function(*args, **kwargs)


def make_cache(stock: Callable[..., None], cache: Any, config: Any, *arguments: Any, **options: Any) -> None:
    if private.implementation_of(config) != NAME or sys.platform != "linux":
        return stock(cache, config, *arguments, **options)
    with _LazyZeros():
        return stock(cache, config, *arguments, **options)


def make_inputs(stock: Callable[..., None], inputs: Any, **options: Any) -> None:
    config, is_on_cpu = options["config"], torch.device(options["device"]).type == "cpu"
    is_eager = (
        is_on_cpu and torch_private.CAN_RECORD and not private.compiles_batches(options["continuous_batching_config"])
    )
    if not (is_eager and private.implementation_of(config) == NAME):
        return stock(inputs, **options)
    stock(inputs, **options | {"config": private.with_implementation(config, NAME)})  # under that name it builds none
    inputs.config = config
    setattr(inputs, _DESCRIBES_MASKS, True)


def model_keywords(stock: Callable[..., Any], inputs: Any, *arguments: Any, **options: Any) -> Any:
    keywords = stock(inputs, *arguments, **options)
    if getattr(inputs, _DESCRIBES_MASKS, False) and keywords["attention_mask"] is None:
        masks = {
            kind: BatchMask(
                Batch(keywords["cu_seq_lens_q"], k_bounds, private.window_of_type(inputs.cache, kind)),
                inputs.model_dtype,
            )
            for kind, k_bounds in keywords["cu_seq_lens_k"].items()
        }
        keywords.update(attention_mask=masks if len(masks) > 1 else masks.popitem()[1], is_causal=False)
    return keywords
