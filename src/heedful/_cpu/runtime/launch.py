"""Launching a program, and what that needs from a front end."""

import array
import functools
from collections.abc import Callable, Iterable, Mapping, MutableSequence, Sequence
from typing import Any

from heedful._core.arrays import Array
from heedful._core.operands import ArrayType
from heedful._cpu.runtime.jobs import QUEUE_WORDS, Header, Queue, word_of
from heedful._cpu.runtime.kernel import Kernel, load_together
from heedful._cpu.runtime.layouts import Result
from heedful._cpu.runtime.programs import ALIGNMENT, Image, Program, source_of
from heedful._cpu.runtime.threads import run_on_threads

PROGRAMS_KEPT = 256
RUNNER = Kernel("heedful._cpu.runtime.runner", "run_program")
_FIRST_STAGE, _END_STAGE, _KERNELS, _OUT_OF_MEMORY = (
    word_of(Header, name) for name in ("first_stage", "end_stage", "kernels", "out_of_memory")
)
_NEXT_ITEM, _END_ITEM = word_of(Queue, "next_item"), word_of(Queue, "end_item")


_array_type = functools.lru_cache(PROGRAMS_KEPT)(ArrayType)  # finding one is quicker than making one


def run(image: Image, frame: Sequence[int], openmp_parallel: Any) -> None:
    if not image.launches:
        return
    words = image.fresh_words()
    if type(frame) is array.array and 8 * len(frame) == image.frame.size:
        words[image.frame_start : image.frame_start + len(frame)] = frame
    else:
        image.frame.pack_into(words, 8 * image.frame_start, *frame)
    if not words[_KERNELS]:
        image.words[_KERNELS] = words[_KERNELS] = load_together((*image.kernels, RUNNER), image.upcoming)
    address = words.buffer_info()[0]
    for end_stage, turns in image.launches:
        words[_END_STAGE] = end_stage
        for first in (0,) if turns is None else turns:
            if turns:
                queue = end_stage * QUEUE_WORDS
                words[queue + _NEXT_ITEM], words[queue + _END_ITEM] = first, min(first + turns.step, turns.stop)
            run_on_threads(RUNNER.function, address, image.threads, openmp_parallel)
            if words[_OUT_OF_MEMORY]:
                names = " or ".join(kernel.name for kernel in image.kernels)
                raise MemoryError(f"{names} could not allocate its scratch memory")
        words[_FIRST_STAGE] = end_stage
    image.spare_words[:] = [words]


class Launcher:
    """A front end's arrays and threads."""

    arrays: Any  # its `Arrays`
    strides_in_bytes = False  # or else in elements
    runs_now = True  # or else its arrays will exist only when a compiled program runs

    def type_of(self, array: Array) -> ArrayType:
        return _array_type(self.arrays.dtype_name(array), array.shape)

    def threads(self) -> int:
        raise NotImplementedError

    def run(self, image: Image, inputs: Iterable[Array], length: int) -> dict[str, Array]:
        """The program's results."""
        raise NotImplementedError

    def launch(self, plan: Callable[..., Program], inputs: Mapping[str, Array], *arguments: Any) -> dict[str, Array]:
        """The results of the program `plan(the inputs' types, threads, *arguments)`, which is memoised."""
        types = {name: self.type_of(array) for name, array in inputs.items()}
        return self.run(self.image(plan, types, *arguments), list(inputs.values()), 0)

    def image(self, plan: Callable[..., Program], types: Mapping[str, ArrayType], *arguments: Any) -> Image:
        return _image(plan, tuple(types.items()), self.threads(), arguments, self.strides_in_bytes)


@functools.lru_cache(PROGRAMS_KEPT)
def _image(
    plan: Callable[..., Program],
    types: tuple[tuple[str, ArrayType], ...],
    threads: int,
    arguments: tuple[Any, ...],
    in_bytes: bool,
) -> Image:
    sources = {name: source_of(given, in_bytes) for name, given in types}
    return Image(plan(dict(types), threads, *arguments), sources)


class Memory(Launcher):
    """A front end whose arrays exist now."""

    def place_of(self, array: Array) -> tuple[int, ...]:
        """Its address, then its strides."""
        raise NotImplementedError

    def allocate(self, result: Result) -> tuple[Array, int]:
        """The array and its address."""
        raise NotImplementedError

    def openmp_parallel(self) -> Any:
        """What `openmp.py` makes of the OpenMP runtime that the framework has loaded, or None."""
        return None

    def run(self, image: Image, inputs: Iterable[Array], length: int) -> dict[str, Array]:
        frame = [length]
        for given in inputs:
            frame += self.place_of(given)
        return self.run_frame(image, frame)

    def run_frame(
        self, image: Image, frame: MutableSequence[int], results: dict[str, Array] | None = None
    ) -> dict[str, Array]:
        """`frame` lacks only the results. A caller that needs them between two launches gives the dict to fill."""
        results = {} if results is None else results
        for name, result in image.results.items():
            results[name], address = self.allocate(result)
            frame.append(address)
        run(image, frame, self.openmp_parallel() if image.threads > 1 else None)
        return results

    def run_in_one_block(self, image: Image, frame: MutableSequence[int]) -> None:
        """For a program whose results are all scratch, which starts as zeros or as anything."""
        block = array.array("q", (0,)) * image.scratch_words
        start = block.buffer_info()[0]
        start += -start % ALIGNMENT
        frame.extend([start + offset for offset in image.scratch_offsets])
        run(image, frame, self.openmp_parallel() if image.threads > 1 else None)
