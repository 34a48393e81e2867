"""Skipping padding where the kernels do not run, as in training and on a GPU.

A recording has shown that the layer keeps its tokens apart. So its own code can take them packed into one row, with a
mask that tells heedful's attention where they belong.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from heedful._gpu import devices
from heedful._models.patches import has_hooks
from heedful._models.recording.arguments import Typed
from heedful._models.recording.lengths import BATCH, TOKENS, primes_in
from heedful._models.recording.record import Output, Recording
from heedful._models.recording.sides import Misfit, Side, leaves
from heedful._models.running.calls import Call
from heedful._models.running.packing import Packing
from heedful._models.running.padding import keeps_padding
from heedful._ops.stand_in import OwnAttention
from heedful._ops.transformer.spec import OWN_KEYS

SKIPS = "it ran its own code on the real tokens only"
_NOT_FUSED = "it was training, or gradients were enabled"


def may_skip(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Quickly, whether the call could have any padding to skip."""
    if keeps_padding(module) or not (args and hasattr(args[0], "device")):
        return False
    has_padding = [x.has_padding() for x in (*args, *kwargs.values()) if getattr(type(x), "stands_for_tensor", False)]
    if not any(has_padding) and kwargs.get("src_key_padding_mask") is None:
        return False
    return not devices.is_capturing(args[0].device)


def _packed(packing: Packing, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """As one sample, if it has a row for each token."""
    if sum(bool(primes_in(size)) for size in shape[2:]) or TOKENS not in shape[:2] or len(shape) < 2:
        return x
    dim = shape.index(TOKENS)
    rows = x.movedim(dim, 1)
    return packing.pack(rows.expand(packing.batch, *rows.shape[1:])).unsqueeze(1 - dim)


def run(call: Call, x: Tensor, recording: Recording, module: nn.Module, function: Callable[..., Any]) -> Any:
    attended, arguments = recording.deciding, call.arguments
    is_simple = len(recording.attentions) == len(recording.outputs) == 1
    is_simple &= all(type(each) is not Side or each.argument for each in leaves(recording.results))
    is_simple &= not recording.asks_for_sizes
    if not (attended and is_simple and attended.spec.keys == OWN_KEYS and attended.takes_packing):
        raise Misfit(_NOT_FUSED)
    seen, packing = call.seen(recording, attended, module)
    shapes = [arguments.types[x.side.argument].shape if x.side.argument else () for x in recording.rows.values()]
    are_rows_given = all(shape[:2] in ((1, TOKENS), (BATCH, TOKENS)) for shape in shapes)
    if (
        packing.kept is None
        or seen.mask is not None
        or not are_rows_given
        or any(map(has_hooks, list(module.modules())[1:]))
    ):
        raise Misfit(_NOT_FUSED)

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return packing.attend(q[0], k[0], v[0], seen.window, seen.bias, **options)[None]

    def leaf(kind: Any, place: int) -> Any:
        value = arguments.leaves[place] if place else x
        is_rows = place == 0 or any(rows.side.argument == place for rows in recording.rows.values())
        return _packed(packing, value, arguments.types[place].shape) if kind is Typed and is_rows else value

    args, kwargs = arguments.rebuilt(leaf)
    with OwnAttention(attend):
        found = function(module, *args, **kwargs)
    dim = recording.outputs[0].dims[0]
    padded = [
        packing.pad(x.squeeze(dim)).movedim(0, dim).contiguous() if type(kind) is Output else x
        for x, kind in zip(leaves(found), leaves(recording.results), strict=True)
    ]
    return tuple(padded) if isinstance(found, tuple) else padded[0]
