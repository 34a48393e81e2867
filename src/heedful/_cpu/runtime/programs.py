"""Programs: stages that run in order in one launch, and their *image*, the words that the threads read.

An image holds no address, no stride of an input, and not the run-time length. Each launch writes those into its
*frame*, side by side, and stage zero copies them to where the jobs expect them, as the image's *links* say.
"""

import array
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from heedful._core.operands import ArrayType
from heedful._core.strides import ceil_div
from heedful._cpu.runtime.jobs import (
    DTYPE_CODES,
    QUEUE_WORDS,
    RUN_TIME_LENGTH,
    Callee,
    Extension,
    Header,
    Job,
    Jobs,
    Numbers,
    Operand,
    Queue,
    word_of,
)
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.layouts import ELEMENT_BYTES, Result

FLOPS_PER_LAUNCH = 1e10  # per thread, about 0.2 s: then the launch ends, so that Python can act on Ctrl-C
ALIGNMENT = 64  # bytes: no two arrays share a cache line
_FLOPS_WORTH_A_THREAD = 5e5
_ADDRESS, _LAST_STRIDE = word_of(Operand, "address"), word_of(Operand, "column_stride")


class Stage(NamedTuple):
    """It starts when all the items of the stages before it are complete."""

    kernel: Kernel
    job: Job
    items: int
    item_flops: float


class Program(NamedTuple):
    stages: Sequence[Stage]
    results: Mapping[str, Result]  # outputs, and scratch that its threads share
    threads: int
    aliases: Mapping[str, tuple[str, Result]] = {}  # a result's name, and other axes for its memory
    # The kernels that its caller is likely to need next. If any of its own must be compiled, these are too.
    upcoming: Callable[[], Iterable[Kernel]] = tuple


class Source(NamedTuple):
    """How an input's strides, as the frame gets them, are its operand's."""

    dtype: str
    rank: int  # the operand's
    axes: tuple[int | None, ...]  # for each stride, the operand's axis; None where the input has length one
    unit: int  # of the strides, in bytes


def source_of(given: ArrayType, in_bytes: bool) -> Source:
    """For an input that has its operand's own axes."""
    axes = tuple(axis if size > 1 else None for axis, size in enumerate(given.shape))
    return Source(given.dtype, len(axes), axes, 1 if in_bytes else ELEMENT_BYTES[given.dtype])


class Launch(NamedTuple):
    """The stages from the end of the launch before it. A long stage is alone, and takes its items in several turns."""

    end_stage: int  # counting stage zero
    turns: range | None = None  # the first item of each


def _launches(stages: Sequence[Stage], threads: int) -> Iterator[Launch]:
    flops = 0.0
    for index, (_, _, items, item_flops) in enumerate(stages, 1):
        turn = threads * (1 + int(FLOPS_PER_LAUNCH / (item_flops + 1)))
        if items > turn:
            yield from (Launch(index), Launch(index + 1, range(0, items, turn)))
            flops = 0.0
            continue
        flops += ceil_div(items, threads) * item_flops
        if flops >= FLOPS_PER_LAUNCH or index == len(stages):
            yield Launch(index + 1)
            flops = 0.0


class Image:
    """Its frame is the run-time length; each input's address and strides; and each result's address."""

    def __init__(self, program: Program, inputs: Mapping[str, Source], may_be_unused: Iterable[str] = ()) -> None:
        stages = [stage for stage in program.stages if stage.items]
        is_shared = any(stage.items > 1 and stage.items * stage.item_flops > _FLOPS_WORTH_A_THREAD for stage in stages)
        self.threads, self.results = program.threads if is_shared else 1, program.results
        self.kernels = tuple(dict.fromkeys(stage.kernel for stage in stages))
        sizes = [ceil_div(x.nbytes, ALIGNMENT) * ALIGNMENT for x in program.results.values()]
        *self.scratch_offsets, end = itertools.accumulate(sizes, initial=0)  # if the results share one block
        self.scratch_words = (end + ALIGNMENT) // 8
        self.launches, self.upcoming = tuple(_launches(stages, self.threads)), program.upcoming

        self.words = array.array("q", bytes(8 * QUEUE_WORDS * (2 + len(stages))))
        self.spare_words: list[array.array[int]] = []
        self._links: list[tuple[int, int, int]] = []  # words[first] = words[second] * third
        self.frame_start = len(self.words)
        self.address_words: dict[str, int] = {}  # in the frame
        frame_words = 1 + sum(1 + len(source.axes) for source in inputs.values()) + len(program.results)
        self.frame = struct.Struct(f"{frame_words}q")
        self._append([0] * frame_words)
        self._absent = self._append([0] * len(Operand.__annotations__))
        self._operands = self._add_operands(inputs, program.aliases)
        self._unbound = set(self._operands).difference(may_be_unused)
        self._jobs: dict[Job, int] = {}
        jobs = [self._add_job(stage.job) for stage in stages]
        if stages and self._unbound:
            raise TypeError(f"no job of the program has an operand for {', '.join(sorted(self._unbound))}")

        links = self._append([word for link in self._links for word in link])
        self._set(Header, 0, end_stage=1 + len(stages), threads=self.threads, links=links, link_count=len(self._links))
        self._set(Queue, QUEUE_WORDS, end_item=1)
        self.stage_kernels = tuple(stage.kernel for stage in stages)
        for index, (stage, job) in enumerate(zip(stages, jobs, strict=True), 2):
            kernel = self.kernels.index(stage.kernel)
            self._set(Queue, index * QUEUE_WORDS, end_item=stage.items, threads=self.threads, kernel=kernel, job=job)
        del self._links, self._jobs, self._operands  # an image is kept for long

    def fresh_words(self) -> "array.array[int]":
        """For one launch. Of an earlier one's, only the queues need resetting, since stage zero writes the rest."""
        try:
            words = self.spare_words.pop()
        except IndexError:
            return self.words[:]
        words[: self.frame_start] = self.words[: self.frame_start]
        return words

    def _append(self, words: Sequence[int]) -> int:
        self.words.extend(words)
        return len(self.words) - len(words)

    def _set(self, record: type, start: int, **fields: int) -> None:
        for name, value in fields.items():
            self.words[start + word_of(record, name)] = value

    def _add_operand(self, dtype: str, strides: Sequence[int], address_word: int) -> int:
        start = self._append([True, DTYPE_CODES[dtype], 0, *reversed(strides), *[0] * (3 - len(strides))])
        self._links.append((start + _ADDRESS, address_word, 1))
        return start

    def _add_operands(self, inputs: Mapping[str, Source], aliases: Mapping[str, tuple[str, Result]]) -> dict[str, int]:
        starts, word = {}, self.frame_start + 1
        for name, (dtype, rank, axes, unit) in inputs.items():
            self.address_words[name], starts[name] = word, self._add_operand(dtype, [0] * rank, word)
            for stride_word, axis in enumerate(axes, word + 1):
                if axis is not None:
                    self._links.append((starts[name] + _LAST_STRIDE + rank - 1 - axis, stride_word, unit))
            word += 1 + len(axes)
        self.address_words |= {name: index for index, name in enumerate(self.results, word)}
        for name, (owner, layout) in {**{name: (name, x) for name, x in self.results.items()}, **aliases}.items():
            sizes, unit = zip(layout.shape, layout.strides, strict=True), ELEMENT_BYTES[layout.dtype]
            in_bytes = [stride * unit if size > 1 else 0 for size, stride in sizes]
            starts[name] = self._add_operand(layout.dtype, in_bytes, self.address_words[owner])
        return starts

    def _add_job(self, job: Job) -> int:
        if job in self._jobs:
            return self._jobs[job]
        start = self._jobs[job] = self._append([0] * len(job.fields))
        for word, (name, kind) in enumerate(job.fields.items(), start):
            if job.contents[name] is RUN_TIME_LENGTH:
                self._links.append((word, self.frame_start, 1))
            else:
                self.words[word] = self._field(kind, job.contents[name], start)
        return start

    def _field(self, kind: Any, value: Any, job_start: int) -> int:
        """What does not fit in a word lies elsewhere, and the word holds its distance from the job."""
        if kind is Operand:
            self._unbound.discard(value)
            return self._operands.get(value, self._absent) - job_start
        if kind is Numbers:
            return self._append(value) - job_start
        if kind is Jobs:
            starts = list(map(self._add_job, value))
            return self._append([start - len(self.words) for start in starts]) - job_start
        if isinstance(value, Kernel):
            self.kernels += () if value in self.kernels else (value,)
            return self._append([len(self.words), self.kernels.index(value)]) - job_start
        if isinstance(value, Job):
            return self._add_job(value) - job_start
        if kind in (Extension, Callee):
            return 0
        return struct.unpack("q", struct.pack("d", value))[0] if kind is float else value
