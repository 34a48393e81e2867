"""Each type's product against NumPy's, on the instructions in use. It needs no framework, so an emulator can run it."""

import hashlib

import ml_dtypes
import numpy as np

from heedful._cpu.products import formats
from heedful._cpu.products.choice import LEVELS, PRODUCTS, RUN, instruction_for, product_for, sums_pairs
from heedful._frameworks.numpy import _Memory
from heedful._ops.transformer.cpu.plan import Division, linear_image, packing_image, rounded_up, unpacking_image
from heedful._ops.transformer.spec import Weights

SIZES = [(1, 1, 1), (3, 65, 7), (11, 384, 50), (33, 127, 25), (70, 200, 13), (150, 64, 31)]  # tokens, inputs, outputs
HADAMARD = np.array([[(-1.0) ** (i & j).bit_count() for i in range(RUN)] for j in range(RUN)])
# Of what `check_packing` packs. They are the same on every processor, and in every release.
DIGESTS = {"int8": "bc7aeaf443d1ad82", "int4": "c7e93fd08fe94cb4"}


def mixed(x):
    """As `packing.py` describes it, for rows of whole runs."""
    paired, last = np.split(x, [x.shape[1] - x.shape[1] % (2 * RUN)], 1)
    paired = (paired.reshape(-1, 2 * RUN) @ np.kron(HADAMARD, np.eye(2))).reshape(paired.shape)
    last = last.reshape(-1, RUN) @ np.kron(HADAMARD[: RUN // 2, : RUN // 2], np.eye(2)) * 2**0.5
    return np.concatenate([paired, last.reshape(len(x), -1)], 1)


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
    weights = weights if scales is None else weights._replace(run_bytes=formats.INT8_RUN)
    image = linear_image(Division(rounded_up(len(x)), 2, product), weights, False, dtypes)
    InElements().run(image, arrays, len(x))
    return out


def check_float(dtype, x, weight):
    bits = [(each.view(np.uint32) >> 16).astype(np.uint16) for each in (x, weight)]
    x, weight = ((each.astype(np.uint32) << 16).view(np.float32) for each in bits)
    found = multiply(product_for(dtype), *(bits if dtype == "bfloat16" else (x, weight)))
    np.testing.assert_allclose(found, x.astype(float) @ weight.T, atol=1e-5 * x.shape[1])


def multiply_int8(mixed_x, weight):
    unmixed = (mixed(mixed_x) / RUN).astype(np.float32)
    stored = (weight + formats.VALUE_OFFSET).astype(np.uint8)
    return multiply("int8", unmixed, stored, np.ones(len(weight), np.float32))


def check_int8(random, tokens, inputs, outputs):
    """Integers that use the whole range need no rounding, so the sums are exact. The extremes would saturate."""
    levels, width = LEVELS, inputs + -inputs % RUN
    x, weight = (random.integers(-levels, levels + 1, (rows, width)) for rows in (tokens, outputs))
    x[:, 0], x[0], x[-1], weight[0], weight[-1] = levels, levels, -levels, -levels, levels
    if sums_pairs():
        x[:, 1::2] = np.clip(x[:, 1::2], -levels - x[:, ::2], levels - x[:, ::2])
    np.testing.assert_allclose(multiply_int8(x, weight), x @ weight.T, rtol=1e-6, atol=0.01)

    # Equal neighbours lie halfway between two levels where their sum sets the scale, and both may round up.
    x[:] = random.choice([-levels, levels], (tokens, 1))
    found, wanted = multiply_int8(x, weight), x @ weight.T
    np.testing.assert_allclose(found, wanted, rtol=1.01 / levels if sums_pairs() else 1e-6, atol=0.01)


def packed(weight, form):
    """The values, the scales and any columns, of a stack of matrices."""
    (count, rows, depth), width = weight.shape, weight.shape[2] + -weight.shape[2] % RUN
    parts = [np.zeros((count, rows, form.layout(rows, depth).row_bytes), np.uint8), np.zeros((count, rows), np.float32)]
    parts += [np.zeros((count, width), ml_dtypes.bfloat16)] * form.has_columns
    image = packing_image(form, weight.shape, weight.dtype.name, 2)
    InElements().run(image, [weight, *parts, *formats.nearest_entries()], rows)
    return parts


def unpacked(values, scales, columns=1.0):
    """One matrix in float64, by the words of `formats.py`."""
    if np.ndim(columns):
        runs = values.reshape(len(values), -1, formats.INT4_RUN).astype(int)
        codes, names = np.concatenate([runs[..., :32] & 15, runs[..., :32] >> 4], -1), runs[..., 32:]
        values = formats.tables()[np.tile(names.repeat(16, -1), 2), codes].reshape(len(values), -1)
    else:
        values = values.astype(int) - formats.VALUE_OFFSET
    return mixed(values * scales[:, None].astype(float)) * np.asarray(columns, float)


def check_packing(form):
    numbers = np.arange(37 * 450, dtype=np.uint64).reshape(1, 37, 450)
    weight = (sum(numbers**2 * factor % 1009 for factor in (3, 101, 577)).astype(np.float32) - 1512) / 512
    weight[..., ::7] *= 4
    parts = packed(weight, form)
    digest = hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]
    assert digest == DIGESTS[form.name], digest
    exact = unpacked(*(part[0] for part in parts))[:, :450]
    assert np.linalg.norm(exact - weight) < {"int8": 0.01, "int4": 0.08}[form.name] * np.linalg.norm(weight)
    found, chosen = np.full((1, 3, 450), np.nan, np.float32), np.array([36, 0, 5], np.int64)
    InElements().run(unpacking_image(form, 3, 450, "float32", 2), [found, *parts, chosen], 3)
    np.testing.assert_allclose(found[0], exact[chosen], atol=1e-4)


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
        for form in formats.FORMATS.values() if product == "int8" else ():
            check_packing(form)
        print(instruction_for(product))


if __name__ == "__main__":
    check()
