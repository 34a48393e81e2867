"""Whether a layer computes the positions whose mask is 0. That depends on who reads its output."""

import contextlib
import itertools
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from heedful._frameworks.transformers import collected_outputs, is_generating
from heedful._models.families import family_of, is_decoder_layer, is_pretrained
from heedful._models.patches import Changes

CHOICES = {"keep": True, "skip": False, None: None}
# Set on each layer. If it is None or absent, a position is kept if its token is known and is not the pad token.
KEEPS_PADDING = "_heedful_keeps_padding"
_HEADS_THAT_READ_IT = "ForQuestionAnswering", "ForQuestionAnsweringSimple"  # a softmax over all positions
_HEADS_THAT_IGNORE_IT = (
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForMultipleChoice",
    "ForMaskedLM",
    "ForPreTraining",
    "ForNextSentencePrediction",
    "CLIPModel",
)
_embedded = threading.local()  # `tokens`: what this thread's running model has just embedded
_announced: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def check_choice(padding: Any) -> None:
    if not (padding is None or (isinstance(padding, str) and padding in CHOICES)):
        raise ValueError(f"padding must be 'keep', 'skip' or None, got {padding!r}")


def keeps_padding(layer: nn.Module) -> bool | None:
    return vars(layer).get(KEEPS_PADDING)


def _is_pooled_next(sequence: nn.Module, child: nn.Module) -> bool:
    """In sentence-transformers, whose pooling is masked."""
    follower = next((after for before, after in itertools.pairwise(sequence.children()) if before is child), None)
    return type(follower).__name__ == "Pooling" and type(follower).__module__.startswith("sentence_transformers.")


def _reads_padding(parent: Any, child: nn.Module) -> bool | None:
    """Whether a module reads the padded positions of its child's output; None if heedful does not know."""
    kind = type(parent)
    decoders = nn.TransformerDecoder, nn.TransformerDecoderLayer  # unless they are given memory_key_padding_mask
    if isinstance(parent, nn.Transformer) or any(isinstance(other, decoders) for other in parent.children()):
        return True
    if is_pretrained(parent) and any(base.__name__.endswith(_HEADS_THAT_READ_IT) for base in kind.__mro__):
        return True
    if isinstance(parent, nn.Sequential) and _is_pooled_next(parent, child):
        return False
    if not (is_pretrained(parent) and kind.__module__.startswith("transformers.")):
        return None
    if getattr(parent.config, "summary_type", "first") != "first" and hasattr(parent, "sequence_summary"):
        return True
    feeds_cross_attention = child is getattr(parent, "encoder", None) and hasattr(parent, "decoder")
    if kind.__name__.endswith(_HEADS_THAT_IGNORE_IT) or (feeds_cross_attention and parent.config.is_encoder_decoder):
        return False
    # What stands beside a stack may mix its positions without a mask: a convolution, another stack, SigLIP's head.
    others = [other for other in parent.children() if other is not child]
    return True if any(_may_mix_positions(other) for other in others) or kind.__name__.startswith("Siglip") else None


def _may_mix_positions(module: nn.Module) -> bool:
    return any(
        isinstance(part, nn.Conv1d | nn.RNNBase) or "Attention" in type(part).__name__ for part in module.modules()
    )


def _paths_to_layers(path: tuple[nn.Module, ...]) -> Iterator[tuple[nn.Module, ...]]:
    if family_of(path[-1]):
        yield path
    else:
        for child in path[-1].children():
            if child not in path:
                yield from _paths_to_layers((*path, child))


def _remember(tokens: Tensor | None) -> None:
    if not torch.compiler.is_compiling():
        _embedded.tokens = tokens


def _note_tokens(embedding: nn.Module, arguments: tuple[Tensor]) -> None:
    # TorchScript compiles a module's hooks, and leaves out only what is guarded just so.
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        _remember(next(iter(arguments), None))


def _watch_tokens(changes: Changes, path: tuple[nn.Module, ...]) -> None:
    stack: Any = next((module for module in reversed(path) if is_pretrained(module)), None)
    if stack is not None and hasattr(stack.config, "vocab_size"):
        with contextlib.suppress(NotImplementedError):  # it embeds no tokens
            changes.add_pre_hook(stack.get_input_embeddings(), _note_tokens)


def choose(changes: Changes, model: nn.Module, padding: str | None) -> None:
    """Tell each layer what to do with padding. Without a choice, an encoder's nearest known reader decides, and padding
    that was kept stays kept."""
    choices: dict[nn.Module, set[bool | None]] = {}
    for path in _paths_to_layers((model,)):
        readers = (_reads_padding(parent, child) for child, parent in itertools.pairwise(reversed(path)))
        is_decoder = is_decoder_layer(path[-1])
        keeps = CHOICES[padding] if padding or is_decoder else next((x for x in readers if x is not None), None)
        if padding is None and keeps_padding(path[-1]):
            keeps = True
        choices.setdefault(path[-1], set()).add(keeps)
        if keeps is None and not is_decoder:
            _watch_tokens(changes, path)
    for layer, chosen in choices.items():
        keeps = True if True in chosen else None if None in chosen else False  # heads may share an encoder
        if keeps is not keeps_padding(layer):
            changes.set(layer, layer, KEEPS_PADDING, keeps)


def kept_in_a_decoder(layer: nn.Module, key_mask: Tensor | None) -> Tensor | bool:
    """It skips at most the padding on the left; without a choice, only for `generate`, which ignores that."""
    keeps = keeps_padding(layer)
    if key_mask is None or keeps or (keeps is None and (collected_outputs() or not is_generating())):
        return True
    return (key_mask.cumsum(1) > 0) | ~key_mask.any(1, keepdim=True)


def take_kept_positions(layer: nn.Module, key_mask: Tensor | None, pad_token: int | None) -> Tensor | bool:
    """Which positions are computed though their mask may be 0: all, none, or those that are True.

    It uses up the noted tokens, so that they are not taken for those of a later call with `inputs_embeds`. A model
    with two kinds of mask asks twice, so the answer stands for as long as the padding is the same.
    """
    keeps, tokens = keeps_padding(layer), vars(_embedded).pop("tokens", None)
    if keeps is not None:
        return keeps
    if key_mask is None:
        return False
    if not isinstance(tokens, Tensor) or tokens.shape != key_mask.shape:
        last_mask, last_kept = getattr(_embedded, "answer", (None, False))
        is_same = last_mask is not None and last_mask.device == key_mask.device and torch.equal(last_mask, key_mask)
        return last_kept if is_same else False
    kept = torch.ones_like(key_mask) if pad_token is None else tokens.to(key_mask.device) != pad_token
    _embedded.answer = key_mask, kept
    if layer not in _announced and (kept & ~key_mask).any():
        _announced.add(layer)
        warnings.warn(
            f"heedful computes positions whose mask is 0 but whose token is not the pad token ({pad_token}), since "
            'they may be read; if they are not, accelerate(model, padding="skip") is faster',
            stacklevel=2,
        )
    return kept
