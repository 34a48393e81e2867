"""The `heedful::` operators check their own arguments, since traced and exported programs call them directly."""

import functools

import pytest
import torch
from gpu_bridge import DEVICE
from processes import python
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import heedful
from heedful._core.operation import OPERATIONS
from heedful._frameworks import framework_of
from heedful._ops.cosine.operation import UNIT_ROWS
from heedful._ops.cosine.spec import UnitRowsCall
from heedful._ops.dispatch import compute
from heedful.nn import PerformerAttention

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")


def trained(*shape):
    return torch.randn(shape, requires_grad=True)


# Between them they give every operand. No axis has length one, nor two the same length unless they must.
def exact():
    masks = {"mask": torch.rand(2, 4, 5, 7) < 0.8, "key_mask": torch.rand(2, 7) < 0.8, "q_offset": torch.tensor([1, 2])}
    scores = {"bias": trained(2, 4, 5, 7), "scale": trained(4), "sinks": trained(4), "alibi": torch.rand(2, 4)}
    inputs = trained(2, 4, 5, 8), trained(2, 2, 7, 8), trained(2, 2, 7, 6)
    return heedful.attention(*inputs, dropout=0.1, return_lse=True, **masks, **scores)


def functions():
    inputs, table = (trained(2, 4, 5, 8), trained(2, 2, 7, 8), trained(2, 2, 7, 6)), trained(9)
    mask = heedful.block_mask(lambda b, h, i, j: i + b >= j - h, 2, 4, 5, 7)
    return heedful.attention(*inputs, mask=mask, score_mod=lambda s, b, h, i, j: s + table[j], return_lse=True)


def packed():
    inputs = trained(5, 4, 8), trained(7, 2, 8), trained(7, 2, 6), torch.tensor([0, 2, 5]), torch.tensor([0, 3, 7])
    return heedful.varlen_attention(*inputs, alibi=torch.rand(2, 4), dropout=0.1, return_lse=True)


def linear():
    inputs = trained(2, 4, 5, 8), trained(2, 2, 5, 8), trained(2, 2, 5, 6)
    options = {"feature_map": "favor", "projection": torch.randn(9, 8), "causal": True, "return_state": True}
    options |= {"log_decay": -trained(2, 4, 5).abs(), "key_mask": torch.ones(2, 5, dtype=torch.bool)}
    state = heedful.linear_attention(*inputs, **options)[1]
    out, lse, state = heedful.linear_attention(*inputs, state=state, return_lse=True, **options)
    return out, lse, state["favor_values"], state["favor_totals"]


def delta():
    inputs = trained(1, 2, 5, 8), trained(1, 2, 5, 8), trained(1, 4, 5, 6), trained(1, 4, 5)
    options = {"log_decay": -trained(1, 4, 5).abs(), "channel_log_decay": -trained(1, 4, 5, 8).abs()}
    options |= {"key_mask": torch.ones(1, 5, dtype=torch.bool), "cu_seqlens": torch.tensor([0, 2, 5])}
    out, state = heedful.delta_attention(
        *inputs, state={"delta_values": trained(2, 4, 8, 6)}, return_state=True, **options
    )
    return out, state["delta_values"]


def neighborhood():
    inputs = trained(2, 5, 7, 4, 8), trained(2, 5, 7, 2, 8), trained(2, 5, 7, 2, 6)
    options = {"rpb": trained(4, 5, 5), "scale": trained(4), "key_mask": torch.rand(2, 5, 7) < 0.8}
    options |= {"extra_keys": trained(2, 3, 2, 8), "extra_values": trained(2, 3, 2, 6)}
    return heedful.neighborhood_attention(*inputs, 3, dropout=0.1, return_lse=True, **options)


def unit_rows():
    rows = trained(2, 4, 5, 8)
    return compute(framework_of(rows), UNIT_ROWS, UnitRowsCall(rows), (), None)


def sparse():
    inputs = trained(2, 4, 5, 8), trained(2, 2, 7, 8), trained(2, 2, 7, 6), torch.randint(-1, 7, (2, 2, 5, 3))
    return heedful.sparse_attention(*inputs, scale=trained(4), sinks=trained(4), return_lse=True)


def paged():
    cache = torch.randn(9, 3, 2, 8), torch.randn(9, 3, 2, 6), torch.randint(9, (7, 10)), torch.randint(30, (7,))
    options = {"scale": torch.rand(4), "sinks": torch.rand(4), "alibi": torch.rand(7, 4)}
    return [heedful.paged_attention(torch.randn(11, 4, 8), *cache, cu_seqlens_q=torch.arange(8), **options)]


@functools.cache
def recorded(example):
    """The last forward call and any first backward one, each as (the operator's name, its arguments by name)."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator.namespace == "heedful" and operator._opname != "check_values":
                names = [argument.name for argument in operator._schema.arguments]
                values = [x.detach() if torch.is_tensor(x) else x for x in arguments]
                calls.append((operator._opname, dict(zip(names, values, strict=False))))
            return operator(*arguments, **keywords or {})

    with Recorder():
        total = sum(x.sum() for x in example())
        if not total.requires_grad:
            return calls
        total.backward()
    return calls[len(calls) // 2 - 1 : len(calls) // 2 + 1]


def call(name, arguments, prefix=""):
    if prefix:
        arguments = {key: x.to(DEVICE) if torch.is_tensor(x) else x for key, x in arguments.items()}
    return getattr(torch.ops.heedful, prefix + name)(**arguments)


def misfits(x):
    yield x[None]
    yield x.flatten()
    yield x.to(torch.int16)
    yield x.double()
    for axis, length in enumerate(x.shape):
        yield x.new_ones(*x.shape[:axis], length + 2, *x.shape[axis + 1 :])


# Longer in an axis that no other argument shares: v's width, and the packed rows of q.
FREE_AXES = {("attention", "v", (2, 2, 7, 8)), ("attention", "v", (2, 7, 8)), ("attention", "q", (4, 7, 8))}
FREE_AXES |= {("paged_attention", "v_pages", (9, 3, 2, 8)), ("paged_attention", "q", (1, 4, 13, 8))}
FREE_AXES |= {("paged_attention", "page_table", (7, 1, 1, 12))}  # and the table's width
FREE_AXES |= {("sparse_attention", "v", (2, 2, 7, 8)), ("sparse_attention", "indices", (2, 2, 5, 5))}
FREE_AXES |= {("sparse_attention_backward", "indices", (2, 2, 5, 5))}
both_kernels = pytest.mark.parametrize("prefix", ["", "triton_"])


@both_kernels
@pytest.mark.parametrize("example", [exact, packed, paged, linear, neighborhood])
def test_each_tensor_is_held_to_its_axes_and_dtype(example, prefix):
    for name, arguments in recorded(example):
        call(name, arguments)
        for key, x in arguments.items():
            for misfit in misfits(x) if torch.is_tensor(x) else ():
                if (name, key, misfit.shape) not in FREE_AXES:
                    with pytest.raises((TypeError, ValueError), match=f"^heedful::{prefix}"):
                        call(name, {**arguments, key: misfit}, prefix)


def test_a_functions_tensors_are_held_to_their_axes_and_dtypes():
    for name, arguments in recorded(functions):
        for key in "score_floats", "score_integers", "mask_floats", "mask_integers", "blocks", "indices":
            *others, longer_row = misfits(arguments[key])  # a table may have any length
            for misfit in *others, None, *[longer_row] * (key in ("blocks", "indices")):
                with pytest.raises((TypeError, ValueError), match=r"^heedful::"):
                    call(name, {**arguments, key: misfit})


@pytest.mark.parametrize("example", [delta, sparse])
def test_those_without_a_triton_kernel_hold_their_tensors_to_axes_and_dtypes(example):
    for name, arguments in recorded(example):
        call(name, arguments)
        for key, x in arguments.items():
            for misfit in misfits(x) if torch.is_tensor(x) else ():
                if (name, key, misfit.shape) not in FREE_AXES:
                    with pytest.raises((TypeError, ValueError), match=r"^heedful::"):
                        call(name, {**arguments, key: misfit})


def test_the_gradient_of_unit_rows_is_held_to_their_axes_and_dtype():
    name, arguments = recorded(unit_rows)[1]
    call(name, arguments)
    for misfit in misfits(arguments["d_out"]):
        with pytest.raises((TypeError, ValueError), match=r"^heedful::"):
            call(name, {**arguments, "d_out": misfit})


def test_the_examples_and_the_declarations_cover_every_array():
    given = {}
    for name, arguments in (
        recorded(example)[0]
        for example in (exact, functions, delta, packed, paged, linear, neighborhood, unit_rows, sparse)
    ):
        given.setdefault(name, set()).update(key for key, x in arguments.items() if torch.is_tensor(x))
    given["int8_attention"] = given["attention"]  # they have one declaration
    for name, operation in OPERATIONS.items():
        assert given[name] == set(map(operation.signature.schema_name, operation.signature.inputs))


@both_kernels
@pytest.mark.parametrize(
    ("example", "changes", "message"),
    [
        (exact, {"left": -1}, "left must"),
        (exact, {"right": 2**63 - 1}, "right must"),
        (exact, {"q_offset": 2**63 - 1}, "q_offset must"),
        (exact, {"scale": float("nan")}, "scale must"),
        (exact, {"softcap": 0.0}, "softcap must"),
        (exact, {"dropout": 1.5}, "dropout must"),
        (exact, {"seeds": None}, "dropout needs seeds"),
        (exact, {"first_key": -1}, "first_key must"),
        (packed, {"k_bounds": None}, "q_bounds needs k_bounds"),
        (packed, {"mask": torch.ones(1, 1, 1, dtype=torch.bool)}, "mask must be None"),
        (linear, {"feature_map": "tanh"}, "feature_map must"),
        (linear, {"feature_map": "relu"}, "peaks must"),
        (linear, {"peaks": None}, "peaks must"),
        (linear, {"totals": None}, "values needs totals"),
        (linear, {"causal": False}, "log_decay needs causal"),
        (neighborhood, {"lengths": [5, 8]}, "q must have shape"),
        (neighborhood, {"lengths": [-5, -7]}, r"lengths\[0\] must"),
        (neighborhood, {"lengths": [35]}, "one to three axes"),
        (neighborhood, {"kernels": [3, 5]}, "rpb must have shape"),
        (neighborhood, {"kernels": [6, 3], "rpb": None}, r"kernels\[0\] must|needs rpb"),
        (neighborhood, {"dilations": [2, 1]}, r"dilations\[0\] must"),
        (neighborhood, {"strides": [1, 0]}, r"strides\[1\] must"),
        (neighborhood, {"causal": [0, 2]}, r"causal\[1\] must"),
        (neighborhood, {"extra_values": None}, "extra_keys needs extra_values"),
    ],
)
def test_scalars_and_combinations_are_checked(example, changes, message, prefix):
    for name, arguments in recorded(example):
        with pytest.raises(ValueError, match=message):
            call(name, arguments | changes, prefix)


@pytest.mark.parametrize(
    ("example", "absent"), [(exact, "bias"), (exact, "d_out"), (exact, "k"), (linear, "new_peaks")]
)
def test_a_backward_pass_needs_what_it_reads(example, absent):
    name, arguments = recorded(example)[1]
    with pytest.raises(TypeError, match=f"{absent}.*got None"):
        call(name, {**arguments, absent: None})


def test_a_trace_serves_other_lengths_and_refuses_what_does_not_fit():
    def attend(q, k):
        return heedful.attention(q, k, k, bias=bias)

    bias = torch.randn(1, 2, 1, 12)
    traced = torch.jit.trace(attend, (torch.randn(2, 2, 9, 8), torch.randn(2, 2, 12, 8)))
    q, k = torch.randn(3, 2, 20, 8), torch.randn(3, 2, 12, 8)
    assert_close(traced(q, k), attend(q, k))
    with pytest.raises(RuntimeError, match="bias must have shape"):
        traced(q, torch.randn(3, 2, 6000, 8))
    with pytest.raises(RuntimeError, match="k must have shape"):
        traced(torch.randn(4000, 2, 9, 8), k)


@pytest.mark.one_in(3)
def test_one_import_is_enough_to_load_an_exported_program(tmp_path):
    layer, x = PerformerAttention(8, 2, local_heads=1, num_features=4).eval(), torch.randn(1, 5, 8)
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "layer.pt2")
    torch.save((x, layer(x)), tmp_path / "example.pt")
    python(f"""
import torch
import heedful.nn
x, expected = torch.load({str(tmp_path / "example.pt")!r})
torch.testing.assert_close(torch.export.load({str(tmp_path / "layer.pt2")!r}).module()(x), expected)
""")
