"""Each type's product against NumPy's, on the instructions in use. It needs no framework, so an emulator can run it."""

import numpy as np

from heedful._cpu.products.choice import PRODUCTS, ROTATED, instruction_for, int8_format, product_for, sums_pairs
from heedful._frameworks.numpy import _Memory
from heedful._ops.transformer.cpu.plan import Division, linear_image, rounded_up
from heedful._ops.transformer.spec import Weights

SIZES = [(1, 1, 1), (3, 65, 7), (11, 384, 50), (33, 127, 25), (70, 200, 13), (150, 64, 31)]  # tokens, inputs, outputs
HADAMARD = np.array([[(-1.0) ** (i & j).bit_count() for i in range(ROTATED)] for j in range(ROTATED)])
MIXING = np.kron(HADAMARD[: ROTATED // 2, : ROTATED // 2], np.eye(2)) if sums_pairs() else HADAMARD


class InElements(_Memory):
    """The image takes strides in elements, as PyTorch gives them."""

    def place_of(self, array):
        return array.ctypes.data, *(stride // array.itemsize for stride in array.strides)


def multiply(product, x, weight, scales=None):
    """uint16 stands for bfloat16."""
    out = np.full((len(x), len(weight)), np.nan, np.float32)
    arrays = [x, out, weight, *([] if scales is None else [scales])]
    dtypes = tuple(array.dtype.name.replace("uint16", "bfloat16") for array in arrays)
    weights = Weights(len(weight), x.shape[1], "weight", None if scales is None else "scales", dtype=dtypes[2])
    image = linear_image(Division(rounded_up(len(x)), 2, product), weights, False, dtypes)
    InElements().run(image, arrays, len(x))
    return out


def check_float(dtype, x, weight):
    bits = [(each.view(np.uint32) >> 16).astype(np.uint16) for each in (x, weight)]
    x, weight = ((each.astype(np.uint32) << 16).view(np.float32) for each in bits)
    found = multiply(product_for(dtype), *(bits if dtype == "bfloat16" else (x, weight)))
    np.testing.assert_allclose(found, x.astype(float) @ weight.T, atol=1e-5 * x.shape[1])


def multiply_int8(mixed_x, weight):
    unmixed = (mixed_x.reshape(-1, ROTATED) @ MIXING / MIXING[0].sum()).reshape(mixed_x.shape).astype(np.float32)
    stored = (weight + int8_format().weight_offset).astype(np.uint8)
    return multiply("int8", unmixed, stored, np.ones(len(weight), np.float32))


def check_int8(random, tokens, inputs, outputs):
    """Integers that use the whole range need no rounding, so the sums are exact. The extremes would saturate."""
    levels, width = int8_format().levels, inputs + -inputs % ROTATED
    x, weight = (random.integers(-levels, levels + 1, (rows, width)) for rows in (tokens, outputs))
    x[:, 0], x[0], x[-1], weight[0], weight[-1] = levels, levels, -levels, -levels, levels
    if sums_pairs():
        x[:, 1::2] = np.clip(x[:, 1::2], -levels - x[:, ::2], levels - x[:, ::2])
    np.testing.assert_allclose(multiply_int8(x, weight), x @ weight.T, rtol=1e-6, atol=0.01)

    # Equal neighbours lie halfway between two levels where their sum sets the scale, and both may round up.
    x[:] = random.choice([-levels, levels], (tokens, 1))
    found, wanted = multiply_int8(x, weight), x @ weight.T
    np.testing.assert_allclose(found, wanted, rtol=1.01 / levels if sums_pairs() else 1e-6, atol=0.01)


def check(products=PRODUCTS):
    random = np.random.default_rng(0)
    for product in products:
        for tokens, inputs, outputs in SIZES:
            if product == "int8":
                check_int8(random, tokens, inputs, outputs)
            else:
                check_float(
                    product, *(random.standard_normal((rows, inputs), np.float32) for rows in (tokens, outputs))
                )
        print(instruction_for(product))


if __name__ == "__main__":
    check()
