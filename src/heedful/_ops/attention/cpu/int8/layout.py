"""What a segment holds. It is the same on every processor, and counted in 32-bit words.

Rows are rotated before they are rounded, which spreads each outlier over the whole row. Each has its own scale, so a
huge one spoils no other. Up to three of a segment's keys, its *anchors*, are kept in float32, and every key is rounded
as its difference from the nearest of them or from zero. So an offset that the keys share costs them no precision. An
anchor serves only itself and later keys.

    a key segment:    the anchors | for each block of n keys: n scales | for each 4 features, n words
    a value segment:                for each block of n keys: n scales | for each 4 keys, a word for each feature

The lowest two bits of a key's scale name its anchor, or are 0. The next two count the anchors up to that key.
"""

from heedful._ops.attention.cpu.job import BLOCK_KEYS

ANCHORS = 3
ALIGNMENT = 16  # of the keys in a segment, and of the features in an anchor or a value: whole vectors on any processor
SEGMENT_KEYS = 3 * BLOCK_KEYS  # unless segments are pages


def segment_bytes(keys: int, dim: int, value_dim: int) -> tuple[int, int]:
    """Of the keys' segment, and of the values'."""
    anchors = ANCHORS * (dim + -dim % ALIGNMENT)
    return 4 * (anchors + keys) + keys * (dim + -dim % 4), keys * (4 + value_dim + -value_dim % ALIGNMENT)
