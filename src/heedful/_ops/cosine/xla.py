"""Rows of unit length on JAX's other devices, where XLA fuses the reference."""

from collections.abc import Mapping

from heedful._core.arrays import Array
from heedful._core.operation import Wanted
from heedful._frameworks.jax import arrays
from heedful._frameworks.jax.scanning import gradients_of_formula
from heedful._ops.cosine.reference import unit_rows as formula
from heedful._ops.cosine.spec import SIGNATURE, UnitRowsCall


def forward(call: UnitRowsCall, wanted: Wanted) -> dict[str, Array]:
    return formula(arrays, call)._asdict()


def backward(call: UnitRowsCall, saved: Mapping[str, Array], wanted: Wanted) -> dict[str, Array]:
    return gradients_of_formula(formula, SIGNATURE, call, saved, wanted)
