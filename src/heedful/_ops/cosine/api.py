"""Cosine attention."""

from typing import Any

from heedful._core.arrays import Array
from heedful._core.checks import check_flag
from heedful._frameworks import Framework, framework_of
from heedful._frameworks.entry import binds, bound
from heedful._ops.attention.api import attention, check_option_names, run_attention
from heedful._ops.attention.options import dense_call
from heedful._ops.cosine.operation import UNIT_ROWS
from heedful._ops.cosine.spec import UnitRowsCall
from heedful._ops.dispatch import choose, compute


def _unit_rows(framework: Framework, rows: Array, heads_last: bool, backend: Any) -> Array:
    call = UnitRowsCall(rows, heads_last)
    if backend in (None, "cpu"):
        backend = choose(framework, UNIT_ROWS, call, (), None)
    if backend not in ("cpu", "xla"):
        return UNIT_ROWS.reference(framework, call).out
    out = compute(framework, UNIT_ROWS, call, (), backend).out
    return out.swapaxes(-2, -3) if heads_last else out


def _call_to_bind(framework: Framework, rows: Array, layout: Any) -> UnitRowsCall:
    """Attention has checked both."""
    return UnitRowsCall(rows.swapaxes(-2, -3) if layout == "blhd" else rows, layout == "blhd")


@bound(UNIT_ROWS, _call_to_bind, "layout")
def _bound_unit_rows(rows: Array, layout: Any) -> Array | None:
    """None, unless the bind cache serves the call."""


def cosine_attention(q: Array, k: Array, v: Array, *, scale: float | Array = 10.0, **attention_options: Any) -> Any:
    """`attention` with the rows of q and k normalised to unit length; a zero row stays zero.

    `scale` is the inverse temperature: a number, or a differentiable array of shape (H,).
    """
    check_option_names("cosine_attention", attention_options)
    if binds(attention, (q, k, v), {"scale": scale, **attention_options}):
        unit_q, unit_k = (_bound_unit_rows(x, layout=attention_options.get("layout", "bhld")) for x in (q, k))
        if unit_q is not None and unit_k is not None:
            return attention(unit_q, unit_k, v, scale=scale, **attention_options)
    return_lse, backend = attention_options.pop("return_lse", False), attention_options.pop("backend", None)
    precision, framework = attention_options.pop("precision", None), framework_of(q)
    call = dense_call(framework, q, k, v, scale=scale, **attention_options)
    check_flag("return_lse", return_lse)
    q, k = (_unit_rows(framework, rows, call.heads_last, backend) for rows in (call.q, call.k))
    return run_attention(framework, call._replace(q=q, k=k), return_lse, backend, precision)
