"""What the delta rule's kernels are told.

The state's columns never meet. So a *strip* of them, which fits in the first-level cache, takes a *segment* of tokens
one by one. That is four multiply-adds for each element and token, about what a chunked form needs, and no decay is ever
divided by: harsh ones cost neither time nor accuracy.
"""

from heedful._cpu.runtime.jobs import Job, Numbers
from heedful._cpu.target import LANES
from heedful._ops.delta.spec import SIGNATURE

STRIP, SEGMENT = 2 * LANES, 16


class DeltaJob(Job, operands=(*SIGNATURE.inputs, *SIGNATURE.outputs, *SIGNATURE.gradients)):
    batch_shape: Numbers  # innermost first
    batch_axes: int
    sequences: int
    heads: int
    group: int  # v's heads for each head of q and k
    length: int
    dim: int
    value_dim: int
    scale: float
    normalize_qk: bool
    erases: bool
    span: int = SEGMENT  # backward, the tokens between the checkpoints that are kept for a whole sequence
    parts: int = 1  # the items among which a head's strips are shared out
