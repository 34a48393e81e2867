"""Paged attention on JAX's other devices: exact attention's tiles, over a copy of each sample's pages."""

from heedful._core.arrays import Array
from heedful._core.operation import Wanted
from heedful._frameworks.jax import arrays
from heedful._ops.attention.xla import passes
from heedful._ops.paged.reference import gathered
from heedful._ops.paged.spec import PagedCall


def forward(call: PagedCall, wanted: Wanted) -> dict[str, Array]:
    return passes.forward(gathered(arrays, call), wanted)
