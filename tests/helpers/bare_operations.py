"""The operations' kernels against their references in float64, and derivatives against differences of those.

The calls are those of `heedful check`, so an operation that has a sample there needs nothing here.
"""

import functools
from unittest import mock

import ml_dtypes
import numpy as np

from heedful._core.operands import LIKE_FIRST
from heedful._cpu.runtime.plans import CpuPath, plans_of
from heedful._frameworks import numpy as front_end
from heedful._tools.diagnose.samples import samples

TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2, "int8": 5e-2}  # those of `heedful check`
DTYPES = "float32", "float16", "bfloat16"
STEP, SECOND_STEP = 1e-7, 1e-4
ROUNDED_STEP = 4e-3


def assert_close(what, found, exact, dtype):
    error = np.abs(found.astype(float) - exact).max() / np.abs(exact).max()
    assert error <= TOLERANCES[dtype], f"{what} in {dtype} is off by {error:.2g} of its largest value"


def assert_has_slopes(what, gradient, slopes, dtype):
    """Along a standard normal direction, a slope's error is about as large as the norm of the gradient's."""
    gradient = gradient.astype(float)
    for direction, slope in slopes:
        error, norm = abs((gradient * direction).sum() - slope), np.linalg.norm(gradient)
        assert error <= TOLERANCES[dtype] * norm < np.inf, (
            f"{what} in {dtype}, of norm {norm:.2g}, is off by {error:.2g}"
        )


def summed_to(gradient, shape):
    return gradient.astype(float).sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def in_eight_bits(x):
    """Then every type holds the same values, and one run of the reference serves them all."""
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


class Trial:
    """One call of an operation, as it reaches the kernels."""

    def __init__(self, operation, call, random):
        self.operation, self.signature, self.random = operation, operation.signature, random
        self.path, given = CpuPath(plans_of(operation), front_end.MEMORY), self.signature.arrays(call)
        self.typed = [x for x in given if x in self.signature.main or self.signature.inputs[x].dtypes == LIKE_FIRST]
        self.call = call._replace(**{name: in_eight_bits(given[name]) for name in self.typed})
        self.trained = [name for name in given if name in self.signature.differentiable]
        self.out_name = next(iter(self.signature.outputs))
        self.out = self.exact_at()
        self.d_out = self.draw(self.out)

    def draw(self, like):
        return in_eight_bits(self.random.standard_normal(like.shape))

    def directions(self):
        return {name: self.draw(getattr(self.call, name)) for name in self.trained}

    def exact_at(self, *moves):
        """The main output. A move is a step, and a direction for some of the inputs."""
        given = {name: x.astype(float) for name, x in self.signature.arrays(self.call).items() if x.dtype == np.float32}
        for step, directions in moves:
            given |= {name: given[name] + step * direction.astype(float) for name, direction in directions.items()}
        return self.operation.reference(front_end, self.call._replace(**given))[0]

    def exact_tangent(self, directions):
        if getattr(self.call, "score_mod", ""):  # it rounds the scores to float32, which so small a step shows
            return (self.exact_at((ROUNDED_STEP, directions)) - self.exact_at((-ROUNDED_STEP, directions))) / (
                2 * ROUNDED_STEP
            )
        return (self.exact_at((STEP, directions)) - self.out) / STEP

    def exact_curvature(self, first, second):
        corners = [(a * b, (a * SECOND_STEP, first), (b * SECOND_STEP, second)) for a in (1, -1) for b in (1, -1)]
        return sum(sign * self.exact_at(*moves) for sign, *moves in corners) / (2 * SECOND_STEP) ** 2

    def slopes(self, derivative, count):
        """For each input, some directions, each with the slope of `d_out . out` that this derivative gives."""
        drawn = [self.directions() for _ in range(count)]
        return {
            name: [(each[name], (self.d_out * derivative({name: each[name]})).sum()) for each in drawn]
            for name in self.trained
        }

    def in_type(self, dtype):
        return self.call._replace(**{name: getattr(self.call, name).astype(dtype) for name in self.typed})

    def saved(self, dtype):
        outputs = self.path.forward(self.in_type(dtype), self.signature.for_backward)
        assert_close("the output in training", outputs[self.out_name], self.out, dtype)
        return {name: x for name, x in outputs.items() if name in self.signature.saved}

    def check_backward(self, what, dtype, known, slopes):
        wanted = tuple(name for name in self.signature.optional_gradients if name in self.trained)
        known = known | {f"d_{self.out_name}": self.d_out.astype(dtype)}
        found = self.path.backward(self.in_type(dtype), known, wanted)
        for name in self.trained:
            gradient = summed_to(found[name], getattr(self.call, name).shape)
            assert_has_slopes(f"{what} of {name}", gradient, slopes[name], dtype)

    def check_outputs(self):
        for dtype in DTYPES:
            assert_close("the output", self.path.forward(self.in_type(dtype), ())[self.out_name], self.out, dtype)

    def check_gradients(self):
        slopes = self.slopes(self.exact_tangent, 2)
        for dtype in DTYPES:
            self.check_backward("the gradient", dtype, self.saved(dtype), slopes)

    def check_tangents(self):
        directions = self.directions()
        known = self.saved("float32") | {f"t_{name}": x for name, x in directions.items()}
        moved = self.path.tangents(self.call, known)
        assert_close("the tangent", moved[f"t_{self.out_name}"], self.exact_tangent(directions), "float32")
        if self.operation.paths["cpu"].has_hessian:
            slopes = self.slopes(functools.partial(self.exact_curvature, directions), 1)
            self.check_backward("the second derivative", "float32", known | moved, slopes)


def check_sample(sample):
    random = np.random.default_rng(0)
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in sample.shapes.items()}
    with mock.patch.object(front_end, "run_kernels", wraps=front_end.run_kernels) as run_kernels:
        found = sample.function(**inputs, **sample.options, backend="cpu")
    widened = {name: x.astype(float) for name, x in inputs.items()}
    exact = sample.function(**widened, **sample.options, backend="reference")
    assert_close("the result", found, exact, "int8" if sample.is_int8 else "float32")
    if sample.is_int8:
        return

    _, operation, call, _ = run_kernels.call_args.args
    trial = Trial(operation, call, random)
    trial.check_outputs()
    if sample.has_gradients:
        trial.check_gradients()
    if sample.with_tangents:
        trial.check_tangents()


CHECKS = {name: functools.partial(check_sample, sample) for name, sample in samples().items()}
