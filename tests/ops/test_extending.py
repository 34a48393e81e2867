"""Adding an option, and adding an operation, to a copy of the package."""

import shutil
import textwrap
from pathlib import Path

import pytest
from processes import python

import heedful


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(Path(heedful.__file__).parent, tmp_path / "heedful", ignore=shutil.ignore_patterns("*.pyc"))


def replace(path, old, new):
    assert path.read_text().count(old) == 1, (path, old)
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.one_in(3)
def test_a_new_option_reaches_only_the_paths_that_list_it(package):
    folder = package / "_ops/attention"
    last_field = 'label="a function")] = None\n'
    replace(folder / "spec.py", last_field, last_field + "    gain: float = 1.0\n")
    replace(folder / "reference.py", "astype(out, call.q.dtype", "astype(out * call.gain, call.q.dtype")
    replace(folder / "api.py", '    layout: str = "bhld",\n', '    layout: str = "bhld",\n    gain: float = 1.0,\n')
    replace(folder / "api.py", "layout, score_mod)\n", "layout, score_mod)._replace(gain=gain)\n")
    python(
        """
        import jax.numpy as jnp, numpy as np, pytest, torch, heedful
        from heedful._frameworks import framework_of
        from heedful._ops.attention.options import dense_call

        rows = np.random.default_rng(0).standard_normal((1, 2, 9, 8), np.float32)
        for x in torch.from_numpy(rows), rows, jnp.asarray(rows):
            plain = heedful.attention(x, x, x, backend="reference")
            heedful._core.fallback._given.clear()
            with pytest.warns(heedful.FallbackWarning, match="does not take gain"):
                np.testing.assert_allclose(heedful.attention(x, x, x, gain=2.0), 2 * plain, rtol=1e-6)
            for backend in "cpu", "triton", "xla":
                with pytest.raises(ValueError, match="does not take gain"):
                    heedful.attention(x, x, x, gain=2.0, backend=backend)

        x = torch.from_numpy(rows)
        assert heedful.explain(x, x, x).backend == "cpu"
        with pytest.raises(ValueError, match="cannot serve gain"):
            heedful.attention(x, x, x, gain=2.0, backend="native")

        # A program that was saved before the option existed still calls the operator.
        call = dense_call(framework_of(x), x, x, x)
        released, later = call[: call._fields.index("score_mod")], call[call._fields.index("score_mod") : -1]
        torch.testing.assert_close(torch.ops.heedful.attention(*released, False)[0], heedful.attention(x, x, x))
        with pytest.raises(ValueError, match="does not take gain"):
            torch.ops.heedful.attention(*released, False, *later, 2.0)
        """,
        PYTHONPATH=package.parent,
    )


# Not shaped like (q, k, v): rows, each times a number of its own.
SCALE_ROWS = {
    "spec.py": """
        from typing import Annotated, Any, NamedTuple
        from heedful._core.operands import Input, Output
        from heedful._core.signature import Signature

        AXES = "groups", "rows", "columns"

        class Call(NamedTuple):
            x: Annotated[Any, Input(AXES, main=True, differentiable=True)]
            factors: Annotated[Any, Input(("groups", "rows", 1), main=True, differentiable=True)]

        class Outputs(NamedTuple):
            y: Annotated[Any, Output(AXES, main=True, differentiable=True)]

        SIGNATURE = Signature(Call, Outputs)
    """,
    "cpu/plan.py": """
        import math
        from heedful._cpu.runtime.jobs import Job
        from heedful._cpu.runtime.kernel import Kernel
        from heedful._cpu.runtime.layouts import result
        from heedful._cpu.runtime.plans import Plans, output_results
        from heedful._cpu.runtime.programs import Program, Stage
        from heedful._ops.scale.spec import SIGNATURE

        KERNEL = Kernel("heedful._ops.scale.cpu.rows", "scale_rows")

        class RowsJob(Job, operands=(*SIGNATURE.inputs, *SIGNATURE.outputs, *SIGNATURE.gradients)):
            rows: int
            columns: int

        def stages(call):
            return [Stage(KERNEL, RowsJob(rows=call.x.shape[-2], columns=call.x.shape[-1]), call.x.shape[-3], 1)]

        def forward(call, wanted, threads, facts):
            return Program(stages(call), output_results(SIGNATURE, call, wanted), threads)

        def backward(call, saved, wanted, threads, facts):
            results = {"d_x": result(call.x.shape), "d_factors": result(call.factors.shape, zeroed=True)}
            return Program(stages(call), results, threads)

        PLANS = Plans(SIGNATURE, forward, backward)
    """,
    "cpu/rows.py": """
        from heedful._cpu.compiler.language import inline
        from heedful._cpu.runtime.jobs import Operand, Queue
        from heedful._cpu.simd.memory import Floats
        from heedful._cpu.simd.records import record
        from heedful._cpu.simd.sharing import take_item
        from heedful._ops.scale.cpu.plan import RowsJob

        record(RowsJob)

        @inline
        def at(x: Operand, group: int, row: int, column: int) -> Floats:
            return Floats(x.address + group * x.head_stride + row * x.row_stride + column * x.column_stride)

        def scale_rows(queue: Queue, job: RowsJob) -> None:
            g = take_item(queue)
            while g >= 0:
                for i in range(job.rows):
                    for j in range(job.columns):
                        x, factor = at(job.x, g, i, j)[0], at(job.factors, g, i, 0)[0]
                        if job.y.given:
                            at(job.y, g, i, j)[0] = x * factor
                        else:
                            at(job.d_x, g, i, j)[0] = at(job.d_y, g, i, j)[0] * factor
                            at(job.d_factors, g, i, 0)[0] += at(job.d_y, g, i, j)[0] * x
                g = take_item(queue)
    """,
    "__init__.py": """
        from heedful._core.operation import Operation, Path
        from heedful._core.signature import Takes
        from heedful._frameworks import framework_of
        from heedful._ops.dispatch import compute
        from heedful._ops.scale.spec import SIGNATURE, Call, Outputs

        paths = {"cpu": Path("heedful._ops.scale.cpu.plan", Takes(SIGNATURE, ""))}
        SCALE = Operation("scale", SIGNATURE, lambda arrays, call: Outputs(call.x * call.factors), False, paths)

        def scale(x, factors):
            return compute(framework_of(x), SCALE, Call(x, factors), (), "cpu").y
    """,
}


@pytest.mark.one_in(3)
def test_a_new_operation_needs_only_its_folder_and_its_export(package):
    for name, source in SCALE_ROWS.items():
        (package / "_ops/scale" / name).parent.mkdir(parents=True, exist_ok=True)
        (package / "_ops/scale" / name).write_text(textwrap.dedent(source))
    replace(package / "__init__.py", "\n__version__", "from heedful._ops.scale import scale\n\n__version__")
    python(
        """
        import jax, numpy as np, torch, heedful
        from torch.testing import assert_close

        x, factors = inputs = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 3, 1, requires_grad=True)
        expected = x * factors, *torch.autograd.grad((x * factors).sin().sum(), inputs)
        for scale in heedful.scale, torch.compile(heedful.scale, fullgraph=True, backend="aot_eager"):
            y = scale(x, factors)
            assert_close((y, *torch.autograd.grad(y.sin().sum(), inputs)), expected)
        arrays = [each.detach().numpy() for each in inputs]
        np.testing.assert_allclose(heedful.scale(*arrays), expected[0].detach())
        gradients = jax.jit(jax.grad(lambda *inputs: jax.numpy.sin(heedful.scale(*inputs)).sum(), (0, 1)))(*arrays)
        assert_close([torch.tensor(np.array(each)) for each in gradients], list(expected[1:]))
        """,
        PYTHONPATH=package.parent,
    )
