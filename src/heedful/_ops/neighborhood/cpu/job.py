"""What the neighborhood kernels are told, beside exact attention's job. `plan.py` explains the schedule."""

from typing import NamedTuple

from heedful._cpu.runtime.jobs import Job, Numbers
from heedful._ops.attention.cpu.job import TangentJob
from heedful._ops.neighborhood.spec import SIGNATURE

QUAD = 4  # the queries that the kernels in `quads` take at a time


class Axis(NamedTuple):
    """A Window, and what the kernels need beside it."""

    length: int
    kernel: int
    dilation: int
    stride: int
    causal: int
    box: int  # queries
    token_step: int  # between neighbors in the map
    entry_step: int  # and in `rpb`


_OPERANDS = *SIGNATURE.inputs, *SIGNATURE.gradients, *SIGNATURE.input_tangents
_OWN_OPERANDS = [name for name in _OPERANDS if name not in TangentJob.fields]


class MapJob(Job, operands=_OWN_OPERANDS):
    """The gradients of `rpb` and the extras have rows for each part."""

    entries: int  # in one head's rpb
    extra_count: int
    axes: Numbers  # three Axis records
    axis_count: int
    tile_rows: int
    band: int
    parts: int  # items for each problem: its bands in one phase, times the shares
    shares: int  # of a band's lattices; or with `shared_boxes`, of its boxes
    shared_boxes: int  # about how many there are, or 0. A share takes neighbors, whose halos overlap
    phases: int
    copies: int  # of the keys' gradients, which the bands take in turn
    phase: int = 0
    in_quads: bool = False  # the rest are only for those kernels
    corner: int = 0  # tokens from a query to the last key of its window, away from the borders
    halo_slots: int = 0  # room for a box's; this and the next two are whole vectors
    quad_slots: int = 0
    bias_stride: int = 0
    members: int = 0  # rows for each place on the first axis
