"""Running a model on the user's data, with each attention showing its calls to a `Transfer`.

The model runs its own softmax attention throughout, so the layers are fitted side by side, and nothing is stored.
"""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from heedful._models.linearizing import attending, fitted, rotary
from heedful._models.linearizing.data import PIECE_TOKENS, Piece, Pieces, length_of
from heedful._models.linearizing.transfer import Example, Transfer
from heedful._models.patches import forget
from heedful._models.recording.lengths import Unrecordable, is_recording
from heedful._ops.transformer.spec import FIRST_KEYS

_FIRST_PIECES = 6  # from which the maps start
_STEPS, _LEAST_STEPS, _MOST_EPOCHS = 64, 30, 4
NO_FAR_KEY = "data gave it no key beyond the window"
Action = Callable[["_Layer", Example], None]


class Fit(NamedTuple):
    maps: fitted.Maps
    facts: dict[str, Any]  # for the layer's settings


class _Enough(BaseException):
    """It ends a call whose rest is of no use."""


class _Layer:
    def __init__(self, module: Any, settings: dict[str, Any]) -> None:
        weights = [x for x in module.parameters() if x.is_floating_point()]
        self.module, self.window, self.refusal = module, settings["window"], NO_FAR_KEY
        self.transfer = Transfer(settings["num_features"], settings["seed"], weights[0].dtype)
        self.facts: dict[str, Any] = {"rotary": None, "length": 0}
        self.tables: Any = None  # the rotary ones of the call that is running
        self.unturned: Any = None  # its q and k without them, while the layout is being looked for

    def example(self, inputs: Any, mask: Any, scaling: Any, keywords: Any, exact: Tensor) -> Example | None:
        if reason := attending.refusal(self.module, inputs[0], inputs[1], mask, keywords):
            self.refusal = f"a linearized layer {reason}"
            return None
        is_causal, reach = attending.is_causal(self.module, mask), mask is not None and mask.options()["window"][0]
        if reach and reach <= self.window:
            self.refusal = "its own window is no wider"
            return None
        if self.unturned is not None:
            self.facts["rotary"], self.unturned = rotary.layout_of(self.unturned, inputs[:2], self.tables), None
        tokens = attending.tokens_of(inputs, mask, self.tables, self.facts["rotary"])
        if (length := int(tokens.keys.real.sum(1).max())) <= self.window + 1 + FIRST_KEYS * is_causal:
            return None
        self.facts |= {"is_causal": is_causal, "length": max(self.facts["length"], length)}
        rule = attending.rule_for(self.window, inputs[0], 0.0, scaling, keywords)
        split = fitted.split_causally(rule, tokens, None)[0] if is_causal else fitted.split_both_ways(rule, tokens)
        return Example(rule, split, exact.to(split.near.dtype), tokens.keys.real)


class _Watch:
    """Of a model's attention modules."""

    def __init__(self, model: nn.Module, layers: list[_Layer]) -> None:
        self._model, self._layers, self._device = model, layers, next(model.parameters()).device
        self._action: Action | None = None
        self._calls: Counter[_Layer] = Counter()
        self._whole: Counter[_Layer] | None = None  # those of the first run

    def _attend(self, layer: _Layer, exact: Callable[..., Any], *call: Any) -> Any:
        if is_recording():
            raise Unrecordable("was being fitted")
        inputs, mask, _, scaling, keywords = call
        if self._action is None:
            layer.unturned = inputs[:2]
            raise _Enough
        found = exact(layer.module, *call)
        with torch.autocast(self._device.type, enabled=False):
            if example := layer.example(inputs, mask, scaling, keywords, found[0]):
                self._action(layer, example)
        self._calls[layer] += 1
        if self._calls == self._whole:  # the output head is much of a small model's time
            raise _Enough
        return found

    def _note_tables(self, layer: _Layer, module: nn.Module, args: Any, kwargs: Any) -> None:
        """At the first call, the module is also run with tables that turn nothing."""
        layer.tables = next(filter(rotary.are_tables, (kwargs.get("position_embeddings"), *args)), None)
        if is_recording() or layer.tables is None or layer.transfer.has_seen_keys:
            return
        still, action, self._action = (layer.tables[0] * 0 + 1, layer.tables[1] * 0), self._action, None
        args, kwargs = (
            [still if x is layer.tables else x for x in args],
            {name: still if x is layer.tables else x for name, x in kwargs.items()},
        )
        with contextlib.suppress(_Enough):
            module.forward(*args, **kwargs)
        self._action = action

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for module in self._model.modules():
                undo.callback(setattr, module, "training", module.training)
            undo.callback(forget, self._model)
            forget(self._model.eval())
            for layer in self._layers:
                undo.callback(vars(layer.module).pop, "heedful_attend", None)
                layer.module.heedful_attend = functools.partial(self._attend, layer)
                hook = functools.partial(self._note_tables, layer)
                undo.enter_context(layer.module.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def run(self, piece: Piece, action: Action) -> None:
        inputs = {name: x.to(self._device) if isinstance(x, Tensor) else x for name, x in piece.items()}
        uses_cache = getattr(getattr(self._model, "config", None), "use_cache", False)
        self._action, self._calls = action, Counter()
        with contextlib.suppress(_Enough):
            self._model(**inputs | ({"use_cache": False} if uses_cache else {}))
        self._whole = self._whole or self._calls


def _see(layer: _Layer, example: Example) -> None:
    layer.transfer.see(example)


def _step(progress: float, layer: _Layer, example: Example) -> None:
    if not layer.transfer.is_started:
        layer.transfer.see(example)
        layer.transfer.start(example)
    layer.transfer.step(example, progress)


def _measure(layer: _Layer, example: Example) -> None:
    if layer.transfer.is_started:
        layer.transfer.measure(example)


def _schedule(pieces: Pieces) -> list[tuple[Piece, Action]]:
    """Long samples get fewer steps, and little data is not gone through often."""
    typical = sum(length_of(piece) or PIECE_TOKENS for piece in pieces.fitted) / len(pieces.fitted)
    steps = min(_STEPS, int(_STEPS * PIECE_TOKENS / typical), _MOST_EPOCHS * len(pieces.fitted))
    steps, first = max(steps, _LEAST_STEPS), pieces.fitted[-_FIRST_PIECES:]
    return [
        *((piece, _see) for piece in first),
        *(
            (piece, functools.partial(_step, step / steps))
            for step, piece in zip(range(steps), itertools.cycle(pieces.fitted))
        ),
        *((piece, _measure) for piece in pieces.held_out),
    ]


def fit(model: nn.Module, settings: dict[Any, dict[str, Any]], pieces: Pieces) -> dict[Any, Fit | str]:
    """For each of these modules, its fit or why it has none."""
    layers, console = [_Layer(module, own) for module, own in settings.items()], Console(stderr=True)
    watch, is_shown = _Watch(model, layers), console.is_terminal or console.is_jupyter
    with watch.installed():
        for piece, action in track(_schedule(pieces), "heedful: fitting", console=console, disable=not is_shown):
            watch.run(piece, action)
        unmeasured = {layer for layer in layers if layer.transfer.is_started and layer.transfer.error is None}
        for piece in pieces.fitted:  # no sample that was held out is long enough for them
            if any(layer.transfer.error is None for layer in unmeasured):
                watch.run(piece, lambda layer, example: _measure(layer, example) if layer in unmeasured else None)
    return {
        layer.module: Fit(
            layer.transfer.maps(),
            layer.facts | {"error": layer.transfer.error or 0.0, "is_held_out": layer not in unmeasured},
        )
        if layer.transfer.is_started
        else layer.refusal
        for layer in layers
    }
