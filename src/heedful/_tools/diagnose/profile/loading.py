"""From the command line's words to a model and its inputs."""

import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from heedful._core.checks import type_name
from heedful._frameworks.torch.private import tree_map
from heedful._frameworks.transformers import has_model_for
from heedful._tools.diagnose.profile.subject import Inputs, checked_inputs, position_limit

_FUNCTION = re.compile(r"[^\W\d][\w.]*:[^\W\d]\w*")
_BATCH, _LENGTH, _TEXTS_IN_A_BATCH, _MOST_BATCHES, _TARGET_TOKENS = 8, 128, 32, 8, 32
_FITTED_LENGTH = 512
_DECODER = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Request:
    """None stands for a default that suits the model."""

    batch: int | None
    length: int | None
    texts: list[str] | None
    generate: int | None  # the number of new tokens
    trust_remote_code: bool
    say: Callable[[str], None]  # for what the user should know about the inputs
    sorts: bool = False  # the texts into batches by length, as people do for inference
    wants_loss: bool = False  # so a decoder keeps its head

    @property
    def chosen_texts(self) -> list[str]:
        return (self.texts or [])[: (self.batch or _TEXTS_IN_A_BATCH) * (_MOST_BATCHES if self.sorts else 1)]

    def refuse(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise ValueError(f"--{name.replace('_', '-')} does not apply, because {reason}")

    def tell_of_cuts(self, lengths: list[int], kept: int, unit: str, cause: str) -> None:
        if count := sum(length > kept for length in lengths):
            self.say(f"cut {count} of {len(lengths)} texts to {kept} {unit}, {cause}; the longest had {max(lengths)}")


class Loaded(NamedTuple):
    model: nn.Module
    inputs: Any
    candidate: nn.Module | None = None


class BuiltInEncoder(nn.Module):
    """MiniLM's size, on bytes, in PyTorch's own layers and with random weights."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, 384)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True), 6
        )

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.encoder(self.embedding(input_ids), src_key_padding_mask=~attention_mask)


def _sorted(inputs: dict[str, Tensor], request: Request) -> Any:
    """The texts' rows in batches, longest first, each with no more padding than it needs."""
    size = request.batch or _TEXTS_IN_A_BATCH
    if not request.sorts or len(request.chosen_texts) <= size:
        return inputs
    real, batches = inputs["attention_mask"] != 0, []
    for rows in real.sum(1).argsort(descending=True, stable=True).split(size):
        batch = {name: x[rows % len(x)] for name, x in inputs.items()}
        batches.append(
            Inputs((), batch | {name: batch[name][:, real[rows].any(0)] for name in ("input_ids", "attention_mask")})
        )
    return batches[0]._replace(later=tuple(batches[1:]))


def _built_in_decoder(request: Request) -> Loaded:
    """A Llama of SmolLM2-135M's size, with random weights."""
    request.refuse("the built-in decoder has no tokenizer; name a model", "texts")
    transformers, shape = _transformers("--generate"), (request.batch or 1, request.length or _LENGTH)
    transformers.logging.set_verbosity_error()
    positions = shape[1] + (request.generate or 0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_DECODER, max_position_embeddings=positions))
    ids = torch.randint(model.config.vocab_size, shape)
    return Loaded(model.eval(), {"input_ids": ids, "attention_mask": torch.ones_like(ids)})


def _built_in(request: Request) -> Loaded:
    request.refuse("the built-in models have no code of their own; name a model", "trust_remote_code")
    if request.generate:
        return _built_in_decoder(request)
    length = request.length or _LENGTH
    if request.texts:
        texts = [text.encode() for text in request.chosen_texts]
        request.tell_of_cuts(list(map(len, texts)), length, "bytes", "which --length sets")
        rows = [torch.tensor(list(text[:length])) for text in texts]
        ids, lengths = nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.tensor(list(map(len, rows)))
    else:
        ids = torch.randint(256, (request.batch or 2 * _BATCH, length))
        lengths = torch.linspace(length, -(-length // 16), len(ids)).round()
    inputs = {"input_ids": ids, "attention_mask": torch.arange(ids.shape[1]) < lengths[:, None]}
    return Loaded(BuiltInEncoder(), _sorted(inputs, request))


def _transformers(wanted_by: str = "a hub id or a folder") -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise RuntimeError(
            f'{wanted_by} needs Transformers, which is not installed; run pip install ".[hf]" in the clone'
        ) from error


def _causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_causes(error.__cause__ or error.__context__)]


def _load_failure(name: str, error: Exception) -> str:
    kinds, words = {type(cause).__name__ for cause in _causes(error)}, " ".join(str(error).split())
    if "trust_remote_code" in words:
        return f"{name} needs to run code of its own; if you trust that code, pass --trust-remote-code"
    if Path(name).is_dir() and not (Path(name) / "config.json").exists():
        return f"the folder {name} has no config.json; pass one that save_pretrained wrote"
    if kinds & {"RepositoryNotFoundError", "HFValidationError", "GatedRepoError"}:
        return f"{name} is no folder, and no model on the hub that you may read; check the name, or log in"
    if any("Connect" in kind or "Offline" in kind for kind in kinds) or "couldn't connect" in words:
        return (
            f"{name} is no folder and is not in the cache, and the hub did not serve it; check the name and the network"
        )
    return f"cannot load {name}: {words}"


def _pretrained(kind: Any, name: str, request: Request, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=request.trust_remote_code, **options)
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(_load_failure(name, error)) from error


def _generating_class(transformers: Any, config: Any, name: str) -> Any:
    for kind in "Seq2SeqLM", "SpeechSeq2Seq", "CausalLM":
        auto = getattr(transformers, f"AutoModelFor{kind}")
        fits = has_model_for(auto, config) or auto.__name__ in getattr(config, "auto_map", ())
        if fits and (config.is_encoder_decoder or getattr(config, "is_decoder", True)):
            return auto
    raise ValueError(f"--generate does not apply, because {name} is not a model that generates text")


def _room(limit: int, model: Any, name: str, request: Request) -> int:
    """For the input, when generated tokens follow it."""
    if not request.generate or model.config.is_encoder_decoder:
        return limit
    if request.generate >= limit:
        raise ValueError(f"--new-tokens must be below {limit}, the most tokens that {name} takes")
    return limit - request.generate


def _tokens(model: Any, name: str, request: Request) -> dict[str, Tensor]:
    config, limit = model.config.get_text_config(), position_limit(model)
    if not request.texts:
        shape = request.batch or _BATCH, request.length or min(_room(limit, model, name, request), _LENGTH)
        return {
            "input_ids": torch.randint(config.vocab_size, shape),
            "attention_mask": torch.ones(shape, dtype=torch.long),
        }
    tokenizer = _pretrained(_transformers().AutoTokenizer, name, request)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"--texts needs a tokenizer, and {name} has none; save it beside the model")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if request.generate and not model.config.is_encoder_decoder:
        tokenizer.padding_side = "left"
    if not request.length:  # a tokenizer's limit is advice, which --length overrides
        limit = min(limit, int(tokenizer.model_max_length))
    room, texts = _room(limit, model, name, request), request.chosen_texts
    longest = min(room, request.length or room)
    if longest <= tokenizer.num_special_tokens_to_add():
        raise ValueError(f"--length {longest} leaves no room for a text beside the special tokens of {name}")
    cause = "the model's limit" if room == limit else f"the model's limit less {request.generate} new tokens"
    lengths = [len(ids) for ids in tokenizer(texts, verbose=False)["input_ids"]]
    request.tell_of_cuts(lengths, longest, "tokens", "as --length asks" if longest == request.length else cause)
    found = tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
    return {key: found[key] for key in ("input_ids", "attention_mask")}


def _inputs_for(model: Any, name: str, request: Request) -> Any:
    """Random ones, for each kind of input that a Transformers model takes."""
    config, takes, batch = model.config, inspect.signature(model.forward).parameters, request.batch or _BATCH
    inputs = _tokens(model, name, request) if "input_ids" in takes else {}
    if not inputs:
        request.refuse(f"{name} takes no text", "texts", *(["length"] if "input_values" not in takes else []))
    if "pixel_values" in takes and (not inputs or hasattr(model, "get_text_features")):
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", 224)
        shape = (side, side) if isinstance(side, int) else side
        inputs["pixel_values"] = torch.randn(batch, getattr(vision, "num_channels", 3), *shape)
    elif not inputs and "input_features" in takes and hasattr(config, "num_mel_bins"):
        inputs["input_features"] = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    elif not inputs and "input_values" in takes:
        inputs["input_values"] = torch.randn(batch, request.length or 16000)
    if not inputs:
        raise ValueError(
            f"cannot make up inputs for {name}; pass a package.module:function that returns (model, inputs)"
        )
    if config.is_encoder_decoder and "decoder_input_ids" in takes and not request.generate:
        rows = len(next(iter(inputs.values())))
        inputs["decoder_input_ids"] = torch.randint(config.vocab_size, (rows, _TARGET_TOKENS))
    return _sorted({name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}, request)


def _from_transformers(name: str, request: Request, dtype: torch.dtype | None) -> Loaded:
    if Path(name).is_file() or (not Path(name).is_dir() and name.startswith((".", "/", "~"))):
        raise ValueError(
            f"{name} is no folder; pass a hub id, a folder that save_pretrained wrote, or package.module:function"
        )
    transformers = _transformers()
    transformers.logging.set_verbosity_error()
    config = _pretrained(transformers.AutoConfig, name, request)
    is_decoder = any(x.endswith(("ForCausalLM", "LMHeadModel")) for x in config.architectures or ())
    has_head = request.generate or (request.wants_loss and is_decoder)
    kind = _generating_class(transformers, config, name) if has_head else transformers.AutoModel
    model = _pretrained(kind, name, request, dtype=dtype or "auto")
    return Loaded(model, _inputs_for(model, name, request))


def _from_function(name: str, request: Request) -> Loaded:
    module, _, attribute = name.partition(":")
    sys.path.append(os.getcwd())  # as with `python -m`, but it hides no installed package
    try:
        function = getattr(importlib.import_module(module), attribute)
        takes = inspect.signature(function).parameters
        sizes = {key: getattr(request, key) for key in ("batch", "length", "texts") if key in takes}
        found = function(**{key: value for key, value in sizes.items() if value is not None})
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"cannot get a model from {name}: {type(error).__name__}: {error}") from error
    if isinstance(found, nn.Module) and hasattr(found, "name_or_path"):
        return Loaded(found, _inputs_for(found, str(found.name_or_path or name), request))
    if not (isinstance(found, tuple) and len(found) in (2, 3) and all(isinstance(x, nn.Module) for x in found[::2])):
        raise ValueError(f"{name} must return (model, inputs) or (model, inputs, candidate), got {type_name(found)}")
    unused = [key for key in ("batch", "length", "texts") if key not in sizes]
    request.refuse(f"{name} has no such parameter", *unused)
    return Loaded(*found)


def data_from(lines: list[str], model: Any, request: Request) -> list[Any]:
    """One text, cut into samples for a fit."""
    if not getattr(model, "name_or_path", None):
        raise ValueError("--data needs a model with a tokenizer; name a hub id or a folder")
    tokenizer = _pretrained(_transformers().AutoTokenizer, model.name_or_path, request)
    options = {"truncation": True, "return_overflowing_tokens": True}
    rows = tokenizer("\n".join(lines), max_length=min(position_limit(model), _FITTED_LENGTH), **options)["input_ids"]
    return [{"input_ids": row} for row in rows]


def _checked_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except Exception as error:
        raise ValueError(f"the device {name!r} is not available: {str(error).splitlines()[0]}") from error


def load(name: str | None, request: Request, dtype: str | None, device: str | None) -> Loaded:
    place, kind = _checked_device(device) if device else None, getattr(torch, dtype) if dtype else None
    torch.manual_seed(0)
    source = _from_function if name and _FUNCTION.fullmatch(name) else functools.partial(_from_transformers, dtype=kind)
    model, inputs, candidate = _built_in(request) if name is None else source(name, request)

    def placed(x: Any) -> Any:
        if isinstance(x, nn.Module) or (isinstance(x, Tensor) and x.is_floating_point()):
            return x.to(device=place, dtype=kind)
        return x.to(device=place) if isinstance(x, Tensor) else x

    return Loaded(placed(model), tree_map(placed, checked_inputs(inputs, model)), placed(candidate))
