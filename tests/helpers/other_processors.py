"""Samples of the suite as other x86 and Arm processors would run it: in their tile shapes, and without VNNI.

Compiling is most of the cost, so each tile shape takes one family of kernels, which the seed selects.
"""

import argparse
import os
import random
import subprocess
import sys
from pathlib import Path

import sampling

from heedful._cpu.target import TARGET, TILE_SHAPES

FOLDER = Path(__file__).parents[1]
FAMILIES = {
    "attention": ["ops/test_attention.py", "ops/test_guarantees.py", "ops/test_varlen.py"],
    "paged": ["ops/test_paged.py"],
    "linear": ["ops/test_linear.py"],
    "neighborhood": ["ops/test_neighborhood.py", "ops/test_neighborhood_quads.py"],
    "delta": ["ops/test_delta.py"],
    "layers": ["models/test_generation.py", "models/test_generation_hybrid.py"],
}
INT8 = ["cpu/test_products.py::test_this_processors_products", "models/test_quantize.py", "models/test_generation.py"]
ON_THE_KERNELS = "not (reference or native or jax or triton or compile or transform or pretrained or int8)"
CASES = 40


def passes(shape, tests, *options):
    print(f"\n{shape}: {' '.join(tests)}", flush=True)
    command = sys.executable, "-m", "pytest", "--quiet", "--own-pool", *options, *(FOLDER / name for name in tests)
    environment = os.environ | {"HEEDFUL_ISA": shape, "HEEDFUL_WITHOUT": "avx512vnni,avxvnni"}
    return subprocess.run(command, env=environment).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample-seed", default=sampling.default_seed(FOLDER), help="the default is the commit")
    parser.add_argument("--every-family", action="store_true", help="in each shape, and with no limit on the cases")
    options = parser.parse_args()
    seed = f"--sample-seed={options.sample_seed}"
    limit, draw = [] if options.every_family else [f"--at-most={CASES}"], random.Random(options.sample_seed)
    print(seed)

    outcomes = [passes("avx2", INT8, seed, "-k", "products or any_width or outlier or (int8 and distilgpt2)")]
    for shape in sorted(TILE_SHAPES.keys() - {TARGET.shape.name}):
        families = list(FAMILIES.values()) if options.every_family else [draw.choice(list(FAMILIES.values()))]
        outcomes += [passes(shape, tests, seed, *limit, "-k", ON_THE_KERNELS) for tests in families]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
