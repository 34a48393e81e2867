"""What the kernels are told. An item is a part of one problem's queries."""

from heedful._cpu.runtime.jobs import Job, Numbers
from heedful._ops.sparse.spec import SIGNATURE

BLOCK_KEYS = 128  # a multiple of every LANES


class SparseJob(Job, operands=(*SIGNATURE.inputs, *SIGNATURE.outputs, *SIGNATURE.gradients)):
    """Backward, each part has its own copy of `d_k` and `d_v`. `d_scales` and `d_sinks` get a term for each row."""

    batch_shape: Numbers  # innermost first
    batch_axes: int
    kv_heads: int
    group: int
    q_length: int
    k_length: int
    chosen: int
    dim: int
    value_dim: int
    scale: float
    softcap: float  # 0: none
    prefetches: bool
    parts: int
    first_query: int  # of those that this stage takes
    end_query: int
