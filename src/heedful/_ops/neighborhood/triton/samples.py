"""The calls on which a new variant of neighborhood attention is checked and timed."""

import math

from heedful._gpu import samples
from heedful._ops.attention.triton.samples import with_mild_options
from heedful._ops.neighborhood.spec import SIGNATURE, NeighborhoodCall, Window

_MOST_TOKENS = 1500  # the reference forms every pair
_SPARE = {1: 200, 2: 10, 3: 3}  # tokens beside one window, by the number of axes


def _shortened(windows: list[Window]) -> list[Window]:
    return [x._replace(length=min(x.length, x.kernel * x.dilation + _SPARE[len(windows)])) for x in windows]


def _narrowed(window: Window, kernel: int) -> Window:
    kernel = min(window.kernel, kernel)
    return window._replace(kernel=kernel, dilation=min(window.dilation, 2), stride=min(window.stride, kernel))


def _sample(call: NeighborhoodCall, windows: list[Window], heads: dict[str, int], batch: int) -> NeighborhoodCall:
    lengths, kernels, dilations, strides, _ = zip(*windows, strict=True)
    sizes = heads | {"queries": math.prod(lengths), "extras": 5}
    sizes |= {"keys": sizes["queries"], "entries": math.prod(2 * kernel - 1 for kernel in kernels)}
    sample = samples.resized(SIGNATURE, call, sizes, batch)
    return with_mild_options(sample._replace(lengths=lengths, kernels=kernels, dilations=dilations, strides=strides))


def checked_sample(call: NeighborhoodCall, infers: bool) -> NeighborhoodCall:
    """A window that is too large for the reference is checked by a smaller one of the same form."""
    windows = _shortened(call.windows)
    if math.prod(window.length for window in windows) > _MOST_TOKENS:
        windows = _shortened([_narrowed(window, {1: 400, 2: 13, 3: 4}[len(windows)]) for window in windows])
    return _sample(call, windows, samples.head_counts(call.q.shape[-3], call.k.shape[-3]), batch=2)


def timed_sample(call: NeighborhoodCall) -> NeighborhoodCall:
    """Its map has about 4,096 tokens, or just holds one window."""
    side = round(4096 ** (1 / len(call.lengths)))
    windows = [window._replace(length=max(side, window.kernel * window.dilation)) for window in call.windows]
    return _sample(call, windows, samples.timed_head_counts(call.q.shape[-3], call.k.shape[-3]), batch=1)
