"""The kernels' language: it computes what Python does, and refuses the rest with the place and the construct."""

import ctypes
import importlib.util
import itertools
import math
import random
import struct
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from heedful._cpu.compiler import build
from heedful._cpu.compiler.types import CompileError
from heedful._cpu.products.choice import PRODUCTS
from heedful._cpu.runtime import compiling, kernel
from heedful._cpu.variant import Variant

HEADER = """\
from typing import NamedTuple
from heedful._cpu.compiler.language import helper, inline, shared
from heedful._cpu.products.product import elements_per_word
from heedful._cpu.simd.memory import Floats, Longs
from heedful._cpu.simd.vectors import Vec, splat
class Pair(NamedTuple):
    first: int
    second: int
@helper
def noted(out: Longs, x: int) -> int:
    out[0] = (out[0] * 31 + x) % 1000003
    return x
@inline
def swapped(pair: Pair, z: int) -> tuple[Pair, int]:
    return Pair(pair[1], pair.first), z - pair[-1]
"""
_numbers = itertools.count()


@pytest.fixture
def module_of(tmp_path, monkeypatch):
    def make(text):
        name = f"kernels_{next(_numbers)}"
        (path := tmp_path / f"{name}.py").write_text(HEADER + textwrap.dedent(text))
        module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location(name, path))
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        setattr(module, name, module.main)  # symbols last as long as the process
        return module

    return make


def compiled(module):
    """Its `main`, as a function of an array."""
    (entry,) = compiling.machine_code([compiling.Source(module.__name__, module.__name__)])
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel._link(entry, module.__name__))
    return lambda array: (function(array.ctypes.data), array.tolist())[1]


class Programs:
    """Random functions of a, b and c. `noted` hashes the order in which operands are evaluated."""

    def __init__(self, seed):
        self.draw = random.Random(seed)

    def expression(self, depth=3):
        pick = self.draw.choice
        if depth == 0:
            return pick(["a", "b", "c", "a", "b", "c", "True", f"({self.draw.randint(-9, 9)})"])
        x, y, z = (self.expression(self.draw.randrange(depth)) for _ in range(3))
        first, second = (pick(["<", "<=", "==", "!=", ">=", ">"]) for _ in range(2))
        forms = [f"{x} {pick('+-*&|^')} {y}", f"{x} {pick(['//', '%'])} ({y} or {pick([-1, 3])})", f"-{x}", f"not {x}"]
        forms += [f"{x} {pick(['//', '%'])} {pick([1, 2, 8, 3, 7, -1, -4, -5])}", f"{x} {pick(['<<', '>>'])} ({y} & 3)"]
        forms += [f"{x} {first} {y}", f"{x} {first} {y} {second} {z}", f"{x} if {y} else {z}", f"noted(out, {x})"]
        forms += [f"{x} and {y} or {z}", f"{x} or {y} and {z}", f"({x}, {y})[{pick([0, -1])}]", f"~({x} + 0)"]
        forms += [f"(({x}, 1) if {y} else (2, {z}))[{pick([0, 1])}]", f"{x} / 4 < {y} * 0.5"]
        return f"({pick(forms)})"

    def bounded(self):
        return f"{self.expression()} % 41 - 20"

    def statement(self, depth, in_loop):
        x, y, z = self.draw.sample("abc", 3)
        forms = ["assign", "add", "swap", "pair", "store", "return", *["if", "for", "while"] * depth]
        match self.draw.choice(forms + ["break", "continue"] * in_loop):
            case "assign":
                return [f"{x} = {y} = {self.bounded()}"]
            case "add":
                return [f"{x} += {self.bounded()}", f"{x} %= -37"]
            case "swap":
                return [f"{x}, {y}, {z} = {y}, {self.bounded()}, {x}"]
            case "pair":
                return [f"({x}, {y}), {z} = swapped(Pair({x}, {self.bounded()}), {z} % 9)"]
            case "store":
                return [f"out[1 + noted(out, {x}) % 2] += {self.bounded()}"]
            case "if":
                lines = [f"if {self.expression()}:", *self.block(depth - 1, in_loop)]
                return lines + self.draw.choice([[], ["else:", *self.block(depth - 1, in_loop)]])
            case "for":
                step = self.draw.choice(["1", "3", "-2", f"{y} % 7 - 3 or 2"])
                bounds = self.draw.choice([f"{y} % 5", f"{y} % 4, {z} % 7", f"{y} % 9 - 4, {z} % 9 - 4, {step}"])
                return [f"for {x} in range({bounds}):", *self.block(depth - 1, True)]
            case "while":
                start = [f"left{depth} = 4", f"while left{depth} and {self.expression(2)}:", f"    left{depth} -= 1"]
                return start + self.block(depth - 1, True)
            case leaving:
                return [f"if {self.expression(2)}:", "    return c, a, b" if leaving == "return" else f"    {leaving}"]

    def block(self, depth, in_loop):
        return [f"    {line}" for _ in range(self.draw.randint(1, 4)) for line in self.statement(depth, in_loop)]

    def function(self, name):
        start = ["@helper", f"def {name}(out: Longs, a: int, b: int, c: int) -> tuple[int, int, int]:"]
        return "\n".join([*start, *self.block(2, False), *self.block(2, False), "    return a, b, c\n"])


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_compute_what_python_does(seed, module_of):
    programs, count = Programs(seed), 8
    text = "".join(programs.function(f"f{index}") for index in range(count)) + "def main(out: Longs) -> None:\n"
    for index, place in enumerate(range(6, 6 + 3 * count, 3)):
        text += f"    out[{place}], out[{place + 1}], out[{place + 2}] = f{index}(out, out[3], out[4], out[5])\n"
    run = compiled(module := module_of(text))
    for _ in range(200):
        words = [0, 0, 0, *(programs.draw.randint(-20, 20) for _ in range(3)), *[0] * (3 * count)]
        found = run(np.array(words, np.int64))
        module.main(words)
        assert found == words, words[3:6]


def test_division_at_the_edges_never_traps(module_of):
    run = compiled(module_of("def main(x: Longs) -> None:\n    x[0], x[1] = x[0] // x[1], x[0] % x[1]"))
    edges = [-(2**63), -(2**63) + 1, -7, -2, -1, 0, 1, 2, 7, 2**63 - 1]
    for x, y in itertools.product(edges, edges):
        quotient, rest = divmod(x, y) if y else (0, 0)
        assert run(np.array([x, y], np.int64)) == [ctypes.c_int64(quotient).value, rest]


def test_a_range_whose_step_is_zero_is_empty(module_of):
    text = "def main(x: Longs) -> None:\n    for _ in range(x[0], x[1], x[2]):\n        x[3] += 1"
    run = compiled(module_of(text))
    assert [run(np.array([start, 5, 0, 0], np.int64))[3] for start in (0, 5, 9)] == [0, 0, 0]


def test_floats_round_to_32_bits_unless_a_literal_widens_them(module_of):
    text = """
        def main(x: Floats) -> None:
            a, b = x[0], x[1]
            x[2], x[3], x[4], x[5] = (a + b) - a, (1.0 * a + b) - a, -b / a, 1e300
            x[6], x[7], x[8], x[9], x[10] = a < b, a == b, a != b, a >= b, not b
    """
    run = compiled(module_of(text))
    for a, b in (2.0**24, 1.0), (3.0, 0.0), (1.0, math.nan), (-0.5, -0.5):
        narrow = (np.float32(a) + np.float32(b)) - np.float32(a)
        wanted = np.float32([a, b, narrow, (a + b) - a, -b / a, math.inf, a < b, a == b, a != b, a >= b, not b])
        found = run(np.float32([a, b, *[0] * 9]))
        np.testing.assert_array_equal(found, wanted)
        assert b != 0 or struct.pack("f", found[4]) == struct.pack("f", -0.0)


def test_a_branch_that_a_constant_rules_out_is_not_translated(module_of):
    text = """
        SIZES, IS_WIDE = (3, 5), False
        def main(x: Longs) -> None:
            if IS_WIDE and x[1]:
                print([])
            x[0] = SIZES[1] ** 2 if not IS_WIDE else missing
    """
    assert compiled(module_of(text))(np.zeros(1, np.int64)) == [25]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("y = [x[0]]", "`[x[0]]`: List is not in the kernels' language"),
        ("x[0] = (y := 1)", "`(y := 1)`: NamedExpr is not in"),
        ("assert x[0]", "`assert x[0]`: Assert is not in"),
        ("x[0] = x[1] in (1, 2)", "`x[1] in (1, 2)`: In is not in"),
        ("x[0] = min(x[1], 2)", "`min(x[1], 2)`: min is neither a @helper, an @inline nor a @primitive"),
        ("x[0] = missing", "`missing`: it is not defined"),
        ("noted(x, 0.5)", "`noted(x, 0.5)`: noted takes (Longs, int), got (Longs, float)"),
        ("noted(x, x=1)", "`noted(x, x=1)`: a call must name its function, and pass its arguments by position"),
        ("y = splat(1.0) + 1", "`splat(1.0) + 1`: there is no such operation on (Vec, int)"),
        ("y = x[0] ** 2", "`x[0] ** 2`: there is no such operation on (int, int)"),
        ("x[0] = 1 << 63", "`x[0] = 1 << 63`: 9223372036854775808 is not a value"),
        ("x[0] = 1 // 0", "`1 // 0`: integer division or modulo by zero"),
        ("x[0] = Pair(1, 2).third", "`Pair(1, 2).third`: Pair has no field `third`"),
        ("x[0] = (1, 2)[x[1]]", "`(1, 2)[x[1]]`: only a pointer can be indexed, or a tuple by a constant"),
        ("a, b = 1, 2, 3", "`a, b = (1, 2, 3)`: 3 values cannot be unpacked into 2"),
        ("for y in (1, 2): pass", "`for y in (1, 2):`: a `for` loop must be over a `range`"),
        ("return 1", "`return 1`: expected None, got int"),
        ("if x[0]: y = 1\nx[0] = y", "`y`: it is not assigned on every path"),
        ("for y in range(x[0]): pass\nx[0] = y", "`y`: it is not assigned on every path"),
        ("y = 1\nif x[0]: y = x\nx[0] = y", "`y`: it is Longs on one path and int on another"),
        ("y = 0\nwhile x[0]: y += 0.5", "`while x[0]:`: `y` is int before the loop, but float in it"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_construct(lines, message, module_of):
    module = module_of(text := "def main(x: Longs) -> None:\n" + textwrap.indent(lines, "    "))
    with pytest.raises(CompileError) as error:
        compiled(module)
    assert str(error.value).startswith(f"{module.__file__}:{len((HEADER + text).splitlines())}: in main, {message}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("@helper\ndef f(x: int) -> int:\n    if x: return 1", "in f, `def f.*can end without returning int"),
        ("@helper\ndef f(x: int) -> str:\n    return x", "in f, `def f.*str is not a type that kernels have"),
        ("@shared\ndef f(x: int) -> int:\n    return elements_per_word()", "in f, .*it depends on the product"),
        ("@helper\ndef f(x) -> int:\n    return x", "f does not annotate `x`"),
    ],
)
def test_an_error_in_a_helper_names_it(text, message, module_of):
    with pytest.raises(CompileError, match=rf"kernels_\d+\.py:\d+: {message}"):
        compiled(module_of(f"{text}\ndef main(x: Longs) -> None:\n    f(x[0])"))


def test_a_shared_helper_is_compiled_once_for_all_products(module_of, monkeypatch):
    module = module_of(
        "@shared\ndef twice(x: int) -> int:\n    return 2 * x\ndef main(x: Longs) -> None:\n    x[0] = twice(x[0])"
    )
    prepared = mock.Mock(wraps=build.prepared)
    monkeypatch.setattr(build, "prepared", prepared)
    kernels = tuple(kernel.Kernel(module.__name__, module.__name__, Variant(product)) for product in PRODUCTS)
    for each in kernels:
        del kernel.KERNELS[each.name]
    monkeypatch.setenv("HEEDFUL_CACHE_DIR", module.__file__ + ".cache")
    kernel.load_together(kernels[:2])
    kernel.load_together(kernels[2:])
    assert prepared.call_count == len(kernels) + 1
    words = np.ones(1, np.int64)
    for each in kernels:
        each.function(words.ctypes.data)
        assert len(compiling.units_in(each.cached())) == 2
    assert words[0] == 8


def test_the_example_in_the_docs(module_of):
    page = (Path(__file__).parents[2] / "docs/kernels.md").read_text()
    example = page.split("```py\n")[1].split("```")[0]
    run = compiled(module_of(f"{example}def main(x: Floats) -> None:\n    x[0] = sum_of_squares(x, 64)"))
    assert run(np.arange(64, dtype=np.float32))[0] == sum(x * x for x in range(64))


def test_a_file_that_has_changed_since_its_import_is_refused(module_of):
    module = module_of("def main(x: Longs) -> None:\n    x[0] = 1")
    with open(module.__file__, "w") as file:
        file.write(HEADER + "def main(x: Longs) -> None:\n    x[0] = 2")
    with pytest.raises(CompileError, match="the source of main has changed since it was imported"):
        compiled(module)
