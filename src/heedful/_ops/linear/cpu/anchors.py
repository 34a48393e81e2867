"""The decay's gradient at a few tokens, found directly as the product of the state and its gradient.

The host gets it at the others by a running sum, whose rounding error would otherwise grow with the length.
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.simd.functions import exp
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.vectors import fma, load, minimum, splat, store, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.linear.cpu.job import CHUNK, FAVOR, LinearJob
from heedful._ops.linear.cpu.state import settle_state
from heedful._ops.linear.cpu.tokens import decay_before, number_at, write_from
from heedful._ops.linear.cpu.workspace import Workspace, row_address


@inline
def steps_to_anchor(job: LinearJob, work: Workspace, step: int) -> int:
    """How far a chunk from this step may go."""
    if not job.anchors.given:
        return CHUNK
    return (job.k_length - step - 1) % job.spacing + 1 if work.reversed else job.spacing - step % job.spacing


@inline
def _anchor_before(job: LinearJob, token: int) -> int:
    """Its index. Rounding up gives the end of the sequence an anchor of its own."""
    return (token + job.spacing - 1) // job.spacing


@inline
def _checkpoint_row(job: LinearJob, work: Workspace, token: int, row: int) -> int:
    return row_address(job, work, job.checkpoints, _anchor_before(job, token) * (job.value_dim + 2) + row)


@helper
def save_checkpoint(job: LinearJob, work: Workspace, token: int) -> None:
    settle_state(job, work)
    for row in range(job.value_dim + 2):
        source = work.state + row * work.stride if row <= job.value_dim else work.feature_max
        write_from(job.checkpoints, _checkpoint_row(job, work, token, row), source, whole_vectors(job.features), 1.0)


@helper
def write_anchor(job: LinearJob, work: Workspace, step: int) -> None:
    """In the reversed sweep, once the state holds the queries of all the steps before this one."""
    settle_state(job, work)
    token, decay, total = job.k_length - step, splat(decay_before(job, work, step)), 0.0
    saved, stride = Floats(_checkpoint_row(job, work, token, 0)), whole_vectors(job.features)
    feature_max = saved + (job.value_dim + 1) * stride
    for feature in range(0, job.features, LANES):
        product = splat(0.0)
        for row in range(job.value_dim + 1):
            product = fma(load(saved, row * stride + feature), load(work.state, row * work.stride + feature), product)
        exponent = (
            load(feature_max, feature) + load(work.feature_max, feature) + decay if job.feature_map == FAVOR else decay
        )
        store(work.anchor_terms, feature, product * exp(minimum(splat(1.0), exponent)))
    for feature in range(job.features):
        total += work.anchor_terms[feature]
    number_at(job, work, job.anchors, _anchor_before(job, token))[0] = total
