"""Every CPU kernel against float64. It needs no PyTorch, so an emulator can run it.

A kernel that no check reaches fails the run. Give its operation a sample in `_tools/diagnose/samples.py`, or else add
a function to CHECKS.
"""

import argparse
import random
import sys
import time
import traceback

import bare_layers
import bare_operations
import bare_products
import numpy as np

import heedful
from heedful._cpu.products.choice import PRODUCTS, instruction_for, product_for
from heedful._cpu.products.peak import PEAK, PeakJob
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.programs import Image, Program, Stage
from heedful._cpu.target import LANES, TARGET
from heedful._frameworks.numpy import MEMORY
from heedful._ops.neighborhood.reference import neighbor_pairs
from heedful._ops.neighborhood.spec import Window
from heedful._ops.windows.cpu.plan import SIDES, plan_product
from heedful._tools.kernels import all_kernels


def check_mask_summary():
    """With enough pairs for the kernel. Each block of 128 x 128 has two flags: any pair is kept, and all are."""

    def keeps(b, h, i, j):
        return (i + 100 * h >= j) & (i - j < 500)

    kept = keeps(0, *np.ogrid[:3, :1024, :768]).reshape(3, 8, 128, 6, 128)
    flags = np.stack([kept.any((2, 4)), kept.all((2, 4))], -1).reshape(1, 3, 8, 12)
    np.testing.assert_array_equal(heedful.block_mask(keeps, None, 3, 1024, 768)._blocks, flags)


def check_peak():
    """Two steps of `a += a / 2`, from each of 2 to 13. int8 reads the floats' bytes, of which only the last meet."""
    starts = np.arange(2, 14, dtype=np.float32)
    as_int8 = starts.view(np.int32) + 2 * (starts.view(np.int32) >> 24) * 0x3F
    for product in "float32", product_for("bfloat16"), "int8":
        program = Program([Stage(PEAK[product], PeakJob(steps=2), 1, 0)], {"sums": result((1, LANES))}, 1)
        ends = as_int8.view(np.float32) if product == "int8" else starts * 1.5**2
        np.testing.assert_allclose(MEMORY.run(Image(program, {}), [], 0)["sums"], ends.sum(dtype=float), rtol=1e-6)


def check_window_products():
    """Each side from the other two, against one dense matrix of the pairs."""
    windows, draw = (Window(1, 1, 1, 1, 0), Window(7, 3, 2, 1, 0), Window(9, 5, 1, 1, 0)), np.random.default_rng(0)
    sides = {name: draw.standard_normal((1, 2, 63, 15 if name == "pairs" else 3 * LANES)) for name in SIDES}
    near, dense = neighbor_pairs(np, windows, *np.ogrid[:63, :63], False)[0], np.zeros((1, 2, 63, 63))
    dense[..., near] = sides["pairs"].reshape(1, 2, -1)
    exact = dense @ sides["keys"], dense.mT @ sides["queries"], (sides["queries"] @ sides["keys"].mT)[..., near]
    for wanted, name in enumerate(SIDES):
        given = {other: x.astype(np.float32) for other, x in sides.items() if other != name}
        found = MEMORY.launch(plan_product, given, wanted, windows)[name]
        bare_operations.assert_close(name, found, exact[wanted].reshape(found.shape), "float32")


def check_xla_handler():
    import jax

    q, k, v = np.random.default_rng(0).standard_normal((3, 4, 150, 32))
    found = jax.jit(heedful.attention)(*(x.astype(np.float32) for x in (q, k, v)))
    exact = heedful.attention(q, k, v, backend="reference")
    bare_operations.assert_close("the output", np.asarray(found), exact, "float32")


CHECKS = {
    "products": bare_products.check,
    **bare_operations.CHECKS,
    **bare_layers.CHECKS,
    "mask summary": check_mask_summary,
    "window products": check_window_products,
    "peak": check_peak,
    "XLA's handler": check_xla_handler,
}


def passes(name):
    start = time.perf_counter()
    try:
        CHECKS[name]()
    except Exception:
        print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"passed {name} ({time.perf_counter() - start:.0f} s)", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of the checks to run; the default is all")
    parser.add_argument("--sample", metavar="SEED", help="run the products, and two other checks drawn by this text")
    parser.add_argument("--instructions", help="fail unless these multiply, such as fma,bfdot,smmla")
    options = parser.parse_args()
    instructions = ",".join(map(instruction_for, PRODUCTS))
    print(f"{TARGET.triple}, {TARGET.cpu}: {instructions}", flush=True)
    if options.instructions not in (None, instructions):
        sys.exit(f"expected {options.instructions}")

    names = options.names or list(CHECKS)
    if options.sample is not None:
        names = [names[0], *random.Random(options.sample + TARGET.cpu).sample(names[1:], 2)]
    heedful.set_num_threads(2)
    failed = [name for name in names if not passes(name)]
    unused = [kernel.name for kernel in all_kernels() if not kernel.address]  # a kernel is loaded by its first launch
    print(f"{len(all_kernels()) - len(unused)} of {len(all_kernels())} kernels ran")
    if failed:
        sys.exit(f"failed: {'; '.join(failed)}")
    if unused and names == list(CHECKS):
        sys.exit(f"no check reaches {', '.join(unused)}")


if __name__ == "__main__":
    main()
