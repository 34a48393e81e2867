"""What the kernel that finds shared pages is told, beside the job of the attention that it is for."""

from heedful._cpu.runtime.jobs import Operand
from heedful._ops.attention.cpu.job import ForwardJob

LEAST_SHARED_KEYS = 32


class GroupingJob(ForwardJob):
    """A *group* is some neighbouring sequences of one query each, whose first pages are the same.

    It fills in these operands, of which the first two describe each group as one sequence. Any other is a group alone,
    and shares nothing.
    """

    group_bounds: Operand
    shared_lengths: Operand
    own_starts: Operand
    count: int  # of the sequences
    most_members: int
