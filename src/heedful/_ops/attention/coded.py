"""Moving tensors into and out of a cache in int8, outside a fused layer."""

from collections.abc import Mapping

from torch import Tensor

from heedful._core.operands import ArrayType
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.programs import Program
from heedful._frameworks.torch.memory import TENSORS
from heedful._ops.attention.cpu import plan as exact
from heedful._ops.attention.cpu.int8 import plan as int8
from heedful._ops.attention.cpu.job import ForwardJob
from heedful._ops.attention.spec import FARTHEST, AttentionCall


def _plan(types: Mapping[str, ArrayType], threads: int, kernel: Kernel, segment_keys: int) -> Program:
    call = AttentionCall(types["k"], types["k"], types["v"], q_bounds=types.get("q_bounds"))
    sizes = {"segment_keys": segment_keys, "page_size": segment_keys, "page_count": types["coded_keys"].shape[2]}
    job = exact.job_for(ForwardJob, call, chunk_tiles=0, is_cache=True, **sizes).replace(k_length=FARTHEST)
    return Program([int8.coding_stage(job, call.k.shape[2], threads)._replace(kernel=kernel)], {}, threads)


def _transfer(
    kernel: Kernel, floats: list[Tensor], coded: list[Tensor], segment_keys: int, places: dict[str, Tensor]
) -> None:
    arrays = dict(zip(("k", "v", "coded_keys", "coded_values"), (*floats, *coded), strict=True))
    if floats[0].numel():
        TENSORS.launch(_plan, arrays | places, kernel, segment_keys)


def code(floats: list[Tensor], coded: list[Tensor], segment_keys: int, **places: Tensor) -> None:
    """Keys and values, (batch, heads, rows, size), become the last rows of each sequence. The caller has checked all.

    `places` are a job's `k_bounds`; or for pages, its `q_bounds`, `page_table` and `key_lengths`.
    """
    _transfer(int8.CODE_ROWS, floats, coded, segment_keys, places)


def expand(floats: list[Tensor], coded: list[Tensor], segment_keys: int, **places: Tensor) -> None:
    """The reverse of `code`."""
    _transfer(int8.EXPAND_ROWS, floats, coded, segment_keys, places)
