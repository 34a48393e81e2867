"""The program for a stack of layers: one launch, however many they are."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from heedful._cpu.products.choice import product_for
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.launch import PROGRAMS_KEPT
from heedful._cpu.runtime.programs import Image, Program, Source
from heedful._ops.transformer.cpu import experts
from heedful._ops.transformer.cpu.attending import CODED, Attending
from heedful._ops.transformer.cpu.blocks import arrays_of, stages_of
from heedful._ops.transformer.cpu.passes import Manner, Plan, Sink, plan_stage
from heedful._ops.transformer.cpu.plan import FEW_TOKENS, Division, any_strides, rounded_up
from heedful._ops.transformer.cpu.schedule import schedule
from heedful._ops.transformer.cpu.scratch import Rows, Scratch
from heedful._ops.transformer.spec import ATTENTION, OWN_KEYS, ROWS, Experts, Layer, Node, Pause


@dataclass(frozen=True, eq=False)
class LayerCall:
    """All that a program knows of a layer. Equal ones share the object, so that a stack's key is quick to hash."""

    layer: Layer
    arrays: tuple[tuple[str, str, int], ...]  # each one's name, dtype and rank, but for attention's
    attending: tuple[Attending, ...]  # for each attention

    def sources(self) -> Iterator[tuple[str, Source]]:
        """In the order of the frame."""
        yield from ((name, any_strides(dtype, rank)) for name, dtype, rank in self.arrays)
        for spec, told in zip(self.layer.details(ATTENTION), self.attending, strict=True):
            yield from told.sources(spec).items()


layer_call = functools.lru_cache(PROGRAMS_KEPT)(LayerCall)


class Batch(NamedTuple):
    dtype: str
    samples: int
    length: int  # at least the true one


class PauseAt(NamedTuple):
    end_stage: int  # of the launch before it
    number: int
    given: list[str]  # scratch arrays
    out: str


class StackImage(Image):
    pauses: list[PauseAt]


@functools.lru_cache(PROGRAMS_KEPT)
def planned(
    layer: Layer, manner: Manner, has_coded_cache: bool = False
) -> tuple[list[Plan | tuple[int, Node]], list[Rows]]:
    """Its stages, of which a block's is its number and its node; and the scratch arrays between them."""
    stages, sinks = schedule(layer, not manner.is_shared), defaultdict[int, list[Sink]](list)
    homes = {index: node.detail for index, node in enumerate(layer.nodes) if node.op == ROWS}
    blocks, scratch = [index for index in stages if isinstance(index, int)], []
    for number, index in enumerate(blocks):
        given, out = arrays_of(number, layer.nodes[index], has_coded_cache)
        for operand, array in zip(layer.nodes[index].operands, given, strict=True):
            sinks[operand].append(array if isinstance(array, Sink) else Sink(str(array)))
        homes[index] = str(out)
        scratch += [array for array in (*given, out) if isinstance(array, Rows)]
    for number, index in enumerate(layer.outputs):
        sinks[index].append(Sink(f"out{number}"))
    for computed in (
        {index for phase in stage for index in phase.nodes()} for stage in stages if isinstance(stage, list)
    ):
        for source in sorted({source for index in computed for source in layer.nodes[index].sources()} - computed):
            if source not in homes and layer.nodes[source].operands:
                scratch.append(kept := Rows(f"kept {len(scratch)}", 1, layer.nodes[source].size))
                homes[source] = str(kept)
                sinks[source].append(Sink(str(kept)))
    return [
        (blocks.index(stage), layer.nodes[stage])
        if isinstance(stage, int)
        else plan_stage(layer, stage, homes, sinks, manner)
        for stage in stages
    ], scratch


def _program(
    calls: Iterable[LayerCall], batch: Batch, division: Division
) -> tuple[Program, dict[str, Source], list[PauseAt]]:
    # Beside int8, attention keeps the model's precision: a head with huge scores suffers more from bfloat16.
    heads_dtype = product_for(batch.dtype) if division.product == "int8" else division.product
    scratch, stages = Scratch(batch.samples, batch.length, heads_dtype, division.threads), []
    sources, pauses = dict[str, Source](), list[PauseAt]()
    for number, call in enumerate(calls):
        own = dict(call.sources())
        names = {name: f"{number}.{name}" for name in own}
        sources |= {names[name]: source for name, source in own.items()}
        told = {spec.name: told for spec, told in zip(call.layer.details(ATTENTION), call.attending, strict=True)}
        plans, arrays = planned(call.layer, division.manner, any(x.keys_dtype == CODED for x in call.attending))
        for rows in arrays:
            scratch.add(rows)
        for plan in plans:
            if isinstance(plan, Plan):
                stages.append(division.stage(plan, names))
            elif isinstance(spec := plan[1].detail, Experts):
                pairs = division.of_pairs(spec.experts, spec.slots)
                stages += experts.stages_of(
                    spec, arrays_of(*plan), planned(spec.layer, pairs.manner), scratch, pairs, names
                )
            elif isinstance(spec, Pause):
                (given, out), before = arrays_of(*plan), sum(stage.items > 0 for stage in stages)
                pauses.append(PauseAt(1 + before, spec.number, list(map(str, given)), str(out)))
            else:
                stages += stages_of(scratch, *plan, told, names.get)
    return Program(stages, scratch.results, division.threads, scratch.aliases), sources, pauses


def _step_kernels(calls: tuple[LayerCall, ...], batch: Batch, division: Division) -> Iterable[Kernel]:
    """A prompt that fills a cache is mostly followed by steps of one token."""
    if all(spec.keys == OWN_KEYS for call in calls for spec in call.layer.details(ATTENTION)):
        return ()
    is_few = batch.samples <= FEW_TOKENS
    step = division._replace(tokens=batch.samples if is_few else rounded_up(batch.samples), is_few=is_few)
    program, sources, _ = _program(dict.fromkeys(calls), batch._replace(length=1), step)
    return Image(program, sources, may_be_unused=sources).kernels


@functools.lru_cache(PROGRAMS_KEPT)
def stack_image(calls: tuple[LayerCall, ...], batch: Batch, division: Division) -> StackImage:
    """Its inputs are `places`, `bounds`, and then each layer's sources."""
    program, sources, pauses = _program(calls, batch, division)
    shared = {"places": any_strides("int64", 2), "bounds": any_strides("int64", 4)}
    upcoming = functools.partial(_step_kernels, calls, batch, division)
    image = StackImage(program._replace(upcoming=upcoming), shared | sources, may_be_unused=shared | sources)
    image.pauses = pauses
    return image
