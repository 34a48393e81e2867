"""The matrix product under every kernel: register tiles that broadcast one operand and stream the other."""

from typing import Any

from llvmlite import ir

from heedful._kernels.cpu.simd.language import I64, Builder, helper, primitive
from heedful._kernels.cpu.simd.memory import Floats
from heedful._kernels.cpu.simd.vectors import FLOATS, emit_fma, emit_load, emit_splat, emit_store, smaller
from heedful._kernels.cpu.target import LANES, TARGET

TILE_ROWS, TILE_VECTORS = TARGET.shape.rows, TARGET.shape.vectors


def _emit_sums(b: Builder, rows: int, vectors: int, left: Any, right: Any, steps: Any) -> list[list[Any]]:
    """The loop over the shared axis, with rows x vectors accumulators. It runs at least once."""
    (a, a_row, a_step), (panel, panel_step) = left, right
    starts = [b.gep(a, [b.mul(a_row, I64(row))]) for row in range(rows)]
    before, loop, after = b.block, b.append_basic_block("steps"), b.append_basic_block("summed")
    b.branch(loop)
    b.position_at_end(loop)
    step = b.phi(I64)
    previous = [[b.phi(FLOATS) for _ in range(vectors)] for _ in range(rows)]
    a_offset, panel_row = b.mul(step, a_step), b.gep(panel, [b.mul(step, panel_step)])
    columns = [emit_load(b, panel_row, I64(vector * LANES)) for vector in range(vectors)]
    sums = []
    for start, row in zip(starts, previous, strict=True):
        element = emit_splat(b, b.load(b.gep(start, [a_offset]), align=1))
        sums.append([emit_fma(b, element, column, total) for column, total in zip(columns, row, strict=True)])
        for phi, total in zip(row, sums[-1], strict=True):
            phi.add_incoming(FLOATS(None), before)
            phi.add_incoming(total, loop)
    following = b.add(step, I64(1))
    step.add_incoming(I64(0), before)
    step.add_incoming(following, loop)
    b.cbranch(b.icmp_signed("!=", following, steps), loop, after)
    b.position_at_end(after)
    return sums


def _emit_results(b: Builder, sums: list[list[Any]], c: Any, c_row: Any, keep: Any) -> None:
    # Adding to `c` after the loop, not before, makes a long sum a sum of short ones: less rounding error.
    slots = [
        (b.gep(c, [b.mul(c_row, I64(row))]), I64(vector * LANES), total)
        for row, totals in enumerate(sums)
        for vector, total in enumerate(totals)
    ]
    with b.if_else(b.icmp_unsigned("==", keep, ir.Constant(keep.type, None))) as (overwrite, accumulate):
        with overwrite:
            for pointer, index, total in slots:
                emit_store(b, pointer, index, total)
        with accumulate:
            factors = [emit_load(b, keep, I64(vector * LANES)) for vector in range(len(sums[0]))]
            for (pointer, index, total), factor in zip(slots, factors * len(sums), strict=True):
                emit_store(b, pointer, index, emit_fma(b, emit_load(b, pointer, index), factor, total))


def _tile_function(module: ir.Module, rows: int, vectors: int, argument_types: list[ir.Type]) -> ir.Function:
    # A function of its own, so that no value of the caller competes for the loop's registers.
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), argument_types), f"register_tile_{rows}x{vectors}")
    function.attributes.add("noinline")
    c, c_row, keep, a, a_row, a_step, panel, panel_step, steps = function.args
    b = Builder(function.append_basic_block())
    _emit_results(b, _emit_sums(b, rows, vectors, (a, a_row, a_step), (panel, panel_step), steps), c, c_row, keep)
    b.ret_void()
    return function


@primitive
def _register_tile(
    b: Builder,
    rows: int,
    vectors: int,
    c: Floats,
    c_row: int,
    keep: Floats,
    a: Floats,
    a_row: int,
    a_step: int,
    panel: Floats,
    panel_step: int,
    steps: int,
) -> None:
    """Run the tile that was generated for this many rows and vectors."""
    arguments: list[Any] = [c, c_row, keep, a, a_row, a_step, panel, panel_step, steps]
    done = b.append_basic_block("done")
    switch = b.switch(b.add(b.mul(rows, I64(TILE_VECTORS)), vectors), done)
    for height in range(1, TILE_ROWS + 1):
        for width in range(1, TILE_VECTORS + 1):
            b.position_at_end(b.append_basic_block())
            switch.add_case(height * TILE_VECTORS + width, b.block)
            b.call(_tile_function(b.module, height, width, [argument.type for argument in arguments]), arguments)
            b.branch(done)
    b.position_at_end(done)


@helper
def matmul(
    c: Floats,
    c_row: int,
    keep: Floats,
    a: Floats,
    a_row: int,
    a_step: int,
    b: Floats,
    b_step: int,
    rows: int,
    columns: int,
    steps: int,
) -> None:
    """c[i, j] = c[i, j] * keep[j] + sum over t of a[i, t] * b[t, j]. A null `keep` overwrites c.

    Elements of `a` are broadcast one by one, so it may have any strides. `columns` is a multiple of LANES and
    `steps` is at least one. `keep` holds PANEL factors; for a wider c they must all be equal.
    """
    column = 0
    while column < columns:
        left = (columns - column) // LANES
        # A last tile of one vector cannot hide the latency of its additions, so split the last two evenly.
        vectors = (left + 1) // 2 if left == TILE_VECTORS + 1 else smaller(left, TILE_VECTORS)
        for row in range(0, rows, TILE_ROWS):
            height, out = smaller(rows - row, TILE_ROWS), c + (row * c_row + column)
            _register_tile(height, vectors, out, c_row, keep, a + row * a_row, a_row, a_step, b + column, b_step, steps)
        column += vectors * LANES
