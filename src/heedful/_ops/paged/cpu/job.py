"""What the paged decoding kernels are told, beside exact attention's job. `decode.py` explains the schedule."""

from heedful._cpu.runtime.jobs import Job

MOST_BLOCK_ROWS = 1024  # of keys, over all of an item's heads


class DecodeJob(Job):
    heads: int  # the key/value heads of one item; it divides their number
    block_keys: int
