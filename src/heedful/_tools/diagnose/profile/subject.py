"""Runs of a model that leave the caller's model, gradients, inputs and random state as they were."""

import contextlib
import copy
import inspect
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from heedful._core.checks import type_name
from heedful._frameworks.torch.private import keystr, tree_flatten_with_path, tree_leaves, tree_map

_MASKS = {"attention_mask": True, "key_mask": True, "src_key_padding_mask": False, "key_padding_mask": False}
_POSITION_COUNTS = "max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len"
_UNLIMITED = 10**9  # a tokenizer without a limit reports 1e30
_PLAIN = Tensor, bool, int, float, str, type(None)


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    method: str = "__call__"
    later: tuple["Inputs", ...] = ()  # smaller batches, which a run goes on to

    @property
    def batches(self) -> list["Inputs"]:
        return [self._replace(later=()), *self.later]

    @property
    def batch_size(self) -> int:
        """Zero if it is unknown."""
        if self.method != "__call__":
            return len(self.args[0])
        return next((len(x) for x in self.tensors if x.ndim and not x.is_nested), 0)

    def cast(self, dtype: torch.dtype | None) -> "Inputs":
        casts = {
            id(x): x.detach().to(dtype=dtype).requires_grad_(x.requires_grad)
            for x in self.tensors
            if x.is_floating_point()
        }
        return tree_map(lambda x: casts.get(id(x), x), self)

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(tuple(self)) if isinstance(leaf, Tensor)]

    @property
    def description(self) -> str:
        if self.method != "__call__":
            return f"{self.batch_size} texts, through {self.method}()"
        if self.later:
            return f"{len(self.batches)} batches sorted by length, up to {self.batches[0].description}"
        named = [*(("", value) for value in self.args), *((f"{name} ", x) for name, x in self._named.items())]
        shapes = [f"{name}{tuple(x.shape)}" for name, x in named if isinstance(x, Tensor) and not x.is_nested]
        return ", ".join(shapes) or "inputs without tensors"

    @property
    def _named(self) -> dict[str, Any]:
        """A sentence-transformers model takes its tensors in one dict."""
        return {
            name: x for each in (*self.args, self.keywords) if isinstance(each, Mapping) for name, x in each.items()
        }

    def real_tokens(self, model: nn.Module) -> Tensor | None:
        """(batch, length) bools, if an argument has the name of a padding mask."""
        given = dict(zip(inspect.signature(model.forward).parameters, self.args, strict=False)) | self._named
        for name, true_is_real in _MASKS.items():
            if isinstance(mask := given.get(name), Tensor) and mask.ndim == 2:
                return mask != 0 if true_is_real else mask == 0
        return None


def _text_method(model: Any) -> str | None:
    kinds = {kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("sentence_transformers.")}
    return (
        "predict" if "CrossEncoder" in kinds else "encode" if kinds & {"SentenceTransformer", "SparseEncoder"} else None
    )


def _are_texts(inputs: Any) -> bool:
    leaves = tree_leaves(inputs) if isinstance(inputs, tuple | list) else []
    return bool(leaves) and all(isinstance(leaf, str) for leaf in leaves)


def checked_inputs(inputs: Any, model: Any = None) -> Inputs:
    """Copies, which a model may change in place."""
    method = _text_method(model)
    if method and _are_texts(inputs):
        return Inputs((list(inputs),), {"convert_to_tensor": True, "show_progress_bar": False}, method)
    if isinstance(inputs, Inputs):
        given = inputs
    elif method and isinstance(inputs, Mapping) and "input_ids" in inputs:
        given = Inputs((dict(inputs),), {})
    elif isinstance(inputs, Tensor | tuple | list):
        given = Inputs((inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {})
    elif isinstance(inputs, Mapping):
        given = Inputs((), dict(inputs))
    else:
        raise TypeError(f"inputs must be a tensor, a tuple of arguments or a dict of keywords, got {type_name(inputs)}")
    copies: dict[int, Tensor] = {}  # a layer may take another path when q, k and v are one tensor

    def copied(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return copies.setdefault(id(x), x.detach().clone().requires_grad_(x.requires_grad))

    return tree_map(copied, given)


def stand_in(name: str, model: Any) -> nn.Module:
    """A copy with its own modes, buffers and gradients, which shares the memory of the weights."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, got {type_name(model)}; for a pipeline, pass its .model")
    memo: dict[int, Any] = {}
    for module in model.modules():
        rewrites_weight = getattr(module, "max_norm", None) is not None
        for weight in module.parameters(recurse=False):
            if type(weight) is nn.Parameter and not rewrites_weight:
                memo[id(weight)] = nn.Parameter(weight.data, weight.requires_grad)
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # kept from an earlier call, and not copyable
                memo[id(value)] = value.detach().clone()
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise TypeError(f"{name} must survive copy.deepcopy, so that it can be left unchanged: {error}") from error


@contextlib.contextmanager
def own_random_state(device: torch.device) -> Iterator[None]:
    states, others = (random.getstate(), np.random.get_state()), device.type not in ("cpu", "meta")
    try:
        with torch.random.fork_rng([device] if others else [], device_type=device.type if others else "cuda"):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def position_limit(model: Any) -> int:
    """The number of tokens that a Transformers model has positions for."""
    config = model.config.get_text_config()
    limits = [getattr(config, name, None) for name in _POSITION_COUNTS]
    for name, table in model.named_modules():
        # RoBERTa and its kin count positions from after the padding's index.
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            limits.append(len(table.weight) - table.padding_idx - 1)
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=_UNLIMITED)


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def named_tensors(output: Any) -> dict[str, Tensor]:
    leaves = tree_flatten_with_path(output)[0]
    return {f"output{keystr(path)}": x for path, x in leaves if isinstance(x, Tensor) and not x.is_nested}


def at_real_tokens(output: Tensor, real: Tensor | None) -> Tensor:
    if real is not None and output.shape[:2] == real.shape:
        return output[real]
    return output[real.T] if real is not None and output.shape[:2] == real.T.shape else output


class Output(NamedTuple):
    values: Tensor
    real: Tensor | None  # the input's tokens that are not padding


class Subject:
    """One model, ready to be run again and again."""

    def __init__(self, model: Any, inputs: Inputs, train: bool, generate: int | None, device: torch.device) -> None:
        self.model, self.inputs, self.train, self.generate, self.device = model, inputs, train, generate, device
        self._batches = [(batch, None if generate else batch.real_tokens(model)) for batch in inputs.batches]
        self.trained = [x for x in (*model.parameters(), *inputs.tensors) if x.requires_grad] if train else []
        self.gradient_addresses: set[int] = set()
        self._has_state = not all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(tuple(inputs)))

    @property
    def dtype(self) -> str:
        """Of most of its weights."""
        counts: Counter[torch.dtype] = Counter({torch.get_default_dtype(): 0})
        for weight in self.model.parameters():
            counts[weight.dtype] += weight.numel()
        return str(counts.most_common(1)[0][0]).removeprefix("torch.")

    def _call(self, batch: Inputs) -> Any:
        args, keywords = (
            tuple(dict(x) if type(x) is dict else x for x in batch.args),
            batch.keywords,
        )  # it may add to one
        if self._has_state:  # such as a cache, which grows with each call
            args, keywords = copy.deepcopy((args, keywords), {id(x): x for x in self.inputs.tensors})
        if not self.generate:
            return getattr(self.model, batch.method)(*args, **keywords)
        counts = {"min_new_tokens": self.generate, "max_new_tokens": self.generate, "do_sample": False}
        return self.model.generate(*args, **counts | keywords)

    def outputs(self) -> dict[str, Output]:
        """With dropout off."""
        self.model.eval()
        with torch.no_grad(), own_random_state(self.device):
            found = {
                name + f" of batch {index + 1}" * (len(self._batches) > 1): Output(x, real)
                for index, (batch, real) in enumerate(self._batches)
                for name, x in named_tensors(self._call(batch)).items()
            }
        self.model.train(self.train)
        return found

    def _backward(self, output: Any, real: Tensor | None) -> None:
        losses = [x for x in named_tensors(output).values() if x.requires_grad]
        if not losses:
            raise ValueError("train=True needs an output that depends on a trainable parameter or input")
        at_real_tokens(losses[0], real).mean().backward()
        gradients = (x.grad for x in self.trained if x.grad is not None)
        self.gradient_addresses = {x.data_ptr() for x in gradients if x.layout is torch.strided}
        for x in self.trained:
            x.grad = None

    def run(self) -> None:
        with torch.set_grad_enabled(self.train):
            for batch, real in self._batches:
                if self.train:
                    self._backward(self._call(batch), real)
                else:
                    self._call(batch)
        synchronise(self.device)
