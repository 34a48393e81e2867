"""Layers that run in one launch, each on the output of the one before."""

import array
import copy
import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.programs import Image, Launch
from heedful._cpu.runtime.verdicts import size_class
from heedful._cpu.target import PANEL, TARGET
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.memory import TENSORS
from heedful._models.recording.pauses import Paused
from heedful._models.recording.record import Output, Recording
from heedful._models.recording.sides import Misfit
from heedful._models.running.calls import Bound, Call, as_rows, broadcasting
from heedful._models.running.packing import all_places
from heedful._models.running.pausing import with_pauses
from heedful._models.running.slots import AWAITED, Slot
from heedful._models.weights import products
from heedful._ops.transformer.cpu.blocks import arrays_of
from heedful._ops.transformer.cpu.plan import FEW_TOKENS, Division, rounded_up, rows_per_sample
from heedful._ops.transformer.cpu.stack import Batch, stack_image
from heedful._ops.transformer.spec import ATTENTION, BLOCKS

_FEWEST_TOKENS = 16
_SMALL_SCRATCH = 1 << 14  # words, which are quicker to clear than a few tensors are to make
_GAIN_OF_FUSING = 1.35  # how much slower our products may be than PyTorch's, with the layer still faster


def kernels_are_faster(dtype: torch.dtype, threads: int, tokens: int) -> bool:
    return products.is_faster(dtype, threads, tokens, _GAIN_OF_FUSING)


def prefers_kernels(dtype: torch.dtype, tokens: int, length: int, is_encoder: bool) -> bool:
    """Which library multiplies faster depends on the processor, and on whether tokens are few."""
    threads = TENSORS.threads()
    if tokens >= PANEL * threads:
        return kernels_are_faster(dtype, threads, 8 * _FEWEST_TOKENS * threads)
    if TARGET.is_apple_silicon and tokens > FEW_TOKENS and length > 1:
        return kernels_are_faster(dtype, threads, size_class(tokens))
    # A decoder's ordinary path also copies its cache, so without a matrix unit only a long prompt can be faster there.
    return not is_encoder or kernels_are_faster(dtype, threads, _FEWEST_TOKENS)


def _references(items: list[Any], index: int) -> int:
    return sys.getrefcount(items[index])


_ONLY_THE_LISTS = _references([object()], 0)


def _is_attention(kernel: Kernel) -> bool:
    return kernel.name.startswith(("attention", "code_rows", "find_groups"))


class Stack:
    def __init__(self, call: Call, x: Tensor, recording: Recording, bound: Bound) -> None:
        arguments = call.arguments
        self.packing, self.product, self._dtype = bound.packing, str(recording.product), arrays.dtype_name(x)
        self._is_encoder, self._has_cache, self.prefixes = bound.is_encoder, bool(bound.rows), bound.prefixes
        is_float = self.product != "int8"
        if is_float and not prefers_kernels(recording.dtype, self.packing.tokens, arguments.length, self._is_encoder):
            raise Misfit("PyTorch multiplies so many tokens faster on this processor")
        x = as_rows(x, (1, 0) if arguments.is_length_first else (0, 1))
        self.held: list[Any] = [x.untyped_storage()]  # all that the frame points into
        self.outputs: list[Tensor] = []
        self._places: list[tuple[Output, array.array[int]]] = []  # of each of those
        self._slots: list[Slot] = []
        self._bounds: list[Bound] = []
        self._frame = array.array("q")
        self._input = array.array("q", broadcasting(x))  # the next layer's
        self.last_output: Tensor | None = None
        self.last_type: Any = None
        self._is_few = not self._is_encoder and self.packing.batch * self.packing.length <= FEW_TOKENS
        self.is_step = self._is_few and self._has_cache and self.packing.length == 1 and self.packing.kept is None
        self._last = self._before_last = -1  # among the outputs

    def takes(self, call: Call, recording: Recording, bound: Bound) -> bool:
        """For a layer whose input is the last output."""
        if bound is self._bounds[-1]:
            return True
        is_alike = (recording.product, bool(bound.rows), bound.is_encoder) == (
            self.product,
            self._has_cache,
            self._is_encoder,
        )
        is_alike &= self._places[self._last][0].dims[0] == call.arguments.is_length_first
        is_whole = self._has_cache and self.packing.kept is None and bound.packing.kept is None  # masks are then apart
        return (
            is_alike
            and bound.prefixes is self.prefixes
            and self.packing.tokens == bound.packing.tokens
            and (is_whole or self.packing.is_like(bound.packing))
        )

    def _new_output(self, output: Output) -> int:
        packing, shape = self.packing, list(output.shape)
        shape[output.dims[0]], shape[output.dims[1]] = packing.batch, packing.length
        out = TENSORS.allocate(result(tuple(shape), arrays.DTYPE_NAMES[output.dtype], zeroed=packing.kept is not None))[
            0
        ]
        self.outputs.append(out)
        self._places.append((output, array.array("q", broadcasting(as_rows(out, output.dims)))))
        return len(self.outputs) - 1

    def add(self, call: Call, recording: Recording, bound: Bound, slots: list[Slot], storages: Any) -> list[Tensor]:
        """The layer's outputs, which are still to be computed."""
        binding, frame, places, number = recording.binding, self._frame, self._places, self._before_last
        first = recording.outputs[0]
        # The input of the layer before serves again, unless the model has kept it.
        if (
            number < 0
            or _references(self.outputs, number) != _ONLY_THE_LISTS
            or places[number][0].type is not first.type
        ):
            number = self._new_output(first)
        self._before_last, self._last, self.last_type = self._last, number, first.type
        frame += self._input
        self._input, outputs = places[number][1], [self.outputs[number]]
        self.last_output = outputs[0]
        frame += self._input
        for output in recording.outputs[1:]:
            outputs.append(self.outputs[self._new_output(output)])
            frame += places[-1][1]
        frame += binding.words
        frame += bound.words[0]
        for index, slot in enumerate(slots, 1):
            frame.extend(slot.words)
            frame += bound.words[index]
        self.held += storages, binding, call.held
        self._slots += slots
        self._bounds.append(bound)
        return outputs

    def _attentions(self) -> Iterator[tuple[Any, list[Any], Any]]:
        """Each one's spec, its scratch arrays, and the function that takes its place, if any."""
        for bound in self._bounds:
            functions = iter(bound.in_python)
            for number, node in enumerate(node for node in bound.layer.layer.nodes if node.op in BLOCKS):
                if node.op == ATTENTION:
                    given, out = arrays_of(number, node)
                    yield node.detail, [*given, out], next(functions)

    def _with_python(self, image: Image, scratch: dict[str, Tensor]) -> Iterator[Launch]:
        """It stops before each attention that Python computes, and does that stage's work in its place."""
        runs = itertools.groupby(enumerate(image.stage_kernels, 1), lambda stage: _is_attention(stage[1]))
        stages = (next(run)[0] for is_attention, run in runs if is_attention)
        for (_, rows, attend), stage in zip(self._attentions(), stages, strict=True):
            if attend:
                yield Launch(stage)
                *given, out = (scratch[str(x)][:, : self.packing.length].unflatten(2, (-1, x.dim)) for x in rows)
                with torch.no_grad():
                    out.copy_(attend(*(x.to(getattr(torch, self._dtype)) for x in given)))
                yield Launch(stage + 1, turns=range(0))
        yield Launch(len(image.stage_kernels) + 1)

    def _stage_by_stage(self, image: Image) -> Iterator[Launch]:
        """For PyTorch's profiler, which sees only what Python tells it."""
        (batch, length), specs = (self.packing.batch, self.packing.length), (spec for spec, _, _ in self._attentions())
        keys, end = length + max((slot.rows.end - slot.rows.start for slot in self._slots[:1]), default=0), 1
        for is_attention, kernels in itertools.groupby(image.stage_kernels, _is_attention):
            spec, end = next(specs) if is_attention else None, end + len(list(kernels))
            facts = spec and [(batch, spec.heads, length, spec.dim), keys, self._dtype, None]
            with arrays.labelled("attention", functools.partial(list, facts)) if spec else arrays.labelled("linear"):
                yield Launch(end)

    def launch(self, pauses: list[Paused] | None = None, scope: Any = None) -> None:
        """Only a lone layer may have pauses."""
        packing, scratch = self.packing, dict[str, Tensor]()
        tokens, bounds, _ = packing.places
        if self._has_cache:  # attention then has the cache's mask
            bounds = all_places(packing.batch, packing.length).bounds
        rounded = int if self._is_few else rounded_up
        batch = Batch(self._dtype, packing.batch, rows_per_sample(packing.batch, packing.length, self._is_encoder))
        image = stack_image(
            tuple([bound.layer for bound in self._bounds]),
            batch,
            Division(rounded(packing.tokens), TENSORS.threads(), self.product, self._is_few),
        )
        stops, launches = bool(pauses) or any(map(any, [bound.in_python for bound in self._bounds])), None
        if pauses:
            launches = with_pauses(image, pauses, scope, scratch, packing.length)
        elif stops:
            launches = self._with_python(image, scratch)
        elif private.is_profiling():
            launches = self._stage_by_stage(image)
        if launches:
            image = copy.copy(image)
            image.launches = launches  # type: ignore[assignment]
        frame = array.array("q", (packing.tokens, *TENSORS.place_of(tokens), *TENSORS.place_of(bounds))) + self._frame
        with arrays.labelled("layer" if packing.kept is None else "packed_layer"):
            if stops or image.scratch_words > _SMALL_SCRATCH:
                TENSORS.run_frame(image, frame, scratch)
            else:
                TENSORS.run_in_one_block(image, frame)
        for out, (output, _) in zip(self.outputs, self._places, strict=True) if self.prefixes else ():
            with private.without_subclasses(), torch.inference_mode():  # as the thread that made it may be
                self.prefixes.fill(as_rows(out, output.dims))  # type: ignore[union-attr]
        for slot in self._slots:
            AWAITED.pop(slot.owner, None)
            if slot.advance:
                slot.advance(packing.length)
