"""Moving arrays into and out of a cache in int8, outside a fused layer."""

from collections.abc import Mapping
from typing import NamedTuple

from heedful._core.arrays import Array
from heedful._core.operands import ArrayType
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.launch import Memory
from heedful._cpu.runtime.programs import Program
from heedful._ops.attention.cpu import plan as exact
from heedful._ops.attention.cpu.int8 import plan as int8
from heedful._ops.attention.cpu.job import ForwardJob
from heedful._ops.attention.spec import FARTHEST, AttentionCall


def _plan(types: Mapping[str, ArrayType], threads: int, kernel: Kernel, segment_keys: int) -> Program:
    call = AttentionCall(types["k"], types["k"], types["v"], q_bounds=types.get("q_bounds"))
    sizes = {"segment_keys": segment_keys, "page_size": segment_keys, "page_count": types["coded_keys"].shape[2]}
    job = exact.job_for(ForwardJob, call, chunk_tiles=0, is_cache=True, **sizes).replace(k_length=FARTHEST)
    return Program([int8.coding_stage(job, call.k.shape[2], threads)._replace(kernel=kernel)], {}, threads)


class Int8Cache(NamedTuple):
    """The floats are keys and values, (batch, heads, rows, size): the last rows of each sequence.

    `places` are a job's `k_bounds`; for pages, its `q_bounds`, `page_table` and `key_lengths`. The caller has checked
    them.
    """

    memory: Memory
    segments: list[Array]  # of the keys and of the values
    segment_keys: int

    def _transfer(self, kernel: Kernel, floats: list[Array], places: dict[str, Array]) -> None:
        arrays = dict(zip(("k", "v", "coded_keys", "coded_values"), (*floats, *self.segments), strict=True))
        if 0 not in floats[0].shape:
            self.memory.launch(_plan, arrays | places, kernel, self.segment_keys)

    def write(self, floats: list[Array], **places: Array) -> None:
        self._transfer(int8.CODE_ROWS, floats, places)

    def read(self, floats: list[Array], **places: Array) -> None:
        self._transfer(int8.EXPAND_ROWS, floats, places)
