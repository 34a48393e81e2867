"""Comparing each operation and its gradients with the reference in float64, on every backend that is here."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from heedful._tools.diagnose.samples import Sample, samples

TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2, "float16": 5e-3}  # as a share of a result's largest value
INT8_TOLERANCE = 5e-2


class Platform(NamedTuple):
    framework: str
    device: str
    backend: str

    @property
    def name(self) -> str:
        return f"{self.framework}/{self.backend}" + ("" if self.device == "cpu" else f" ({self.device})")


@dataclass(frozen=True)
class Outcome:
    operation: str
    platform: str
    dtype: str
    passed: bool
    output_error: float | None = None
    gradient_error: float | None = None
    reason: str | None = None


def _platforms() -> list[tuple[Platform, Sequence[str]]]:
    found: list[tuple[Platform, Sequence[str]]] = [(Platform("numpy", "cpu", "cpu"), ["float32"])]
    with contextlib.suppress(ImportError, OSError):
        import torch

        from heedful._gpu import devices

        found.append((Platform("torch", "cpu", "cpu"), list(TOLERANCES)))
        found.append((Platform("torch", "cpu", "native"), ["float32"]))
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            found += [(Platform("torch", accelerator.type, name), ["float32"]) for name in ("native", "reference")]
            if devices.refusal(accelerator.type, None) is None:
                found.append((Platform("torch", accelerator.type, "triton"), list(TOLERANCES)))
    with contextlib.suppress(ImportError, OSError):
        import jax

        found.append((Platform("jax", "cpu", "cpu"), ["float32"]))
        if jax.default_backend() != "cpu":
            found.append((Platform("jax", jax.default_backend(), "xla"), ["float32"]))
    return found


def _serves(platform: Platform, sample: Sample) -> bool:
    if sample.is_only_numpy:
        return platform.framework == "numpy"
    if sample.with_tangents:
        return platform == Platform("torch", "cpu", "cpu")
    if sample.has_function:  # FlexAttention has no gradients on a CPU
        return platform.backend != "triton" and platform != Platform("torch", "cpu", "native")
    return {"native": sample.has_native_kernel, "triton": sample.has_triton_kernel}.get(platform.backend, True)


def checks() -> list[tuple[str, Platform, str]]:
    """Each operation, platform and dtype that can be checked here."""
    return [
        (operation, platform, dtype)
        for operation, sample in samples().items()
        for platform, dtypes in _platforms()
        for dtype in dtypes
        if _serves(platform, sample)
    ]


def _eighths(shape: Sequence[int], generator: np.random.Generator) -> Any:
    """Exact in every dtype, so that all of them get the same inputs."""
    return np.round(generator.standard_normal(shape) * 8) / 8


def _upstream(shape: Sequence[int]) -> Any:
    return _eighths(shape, np.random.default_rng(1))


def _in_numpy(sample: Sample, inputs: dict[str, Any], platform: Platform, dtype: str) -> list[Any]:
    arrays = {name: x.astype(dtype) for name, x in inputs.items()}
    return [sample.function(**arrays, **sample.options, backend=platform.backend)]


def _in_jax(sample: Sample, inputs: dict[str, Any], platform: Platform, dtype: str) -> list[Any]:
    import jax

    def attend(arrays: list[Any]) -> Any:
        return sample.function(**dict(zip(inputs, arrays, strict=True)), **sample.options, backend=platform.backend)

    def results(arrays: list[Any]) -> list[Any]:
        if not sample.has_gradients:
            return [attend(arrays)]
        out, pull_back = jax.vjp(attend, arrays)
        return [attend(arrays), out, *pull_back(_upstream(out.shape).astype(dtype))[0]]

    device = jax.devices(platform.device)[0]
    with jax.enable_x64(dtype == "float64"), jax.default_device(device), jax.default_matmul_precision("highest"):
        return jax.jit(results)([x.astype(dtype) for x in inputs.values()])


def _in_torch(sample: Sample, inputs: dict[str, Any], platform: Platform, dtype: str) -> list[Any]:
    import torch

    device, kind = platform.device, getattr(torch, dtype)
    trained = {name: torch.tensor(x, dtype=kind, device=device, requires_grad=True) for name, x in inputs.items()}
    options = {
        name: torch.tensor(x, device=device) if isinstance(x, np.ndarray) else x for name, x in sample.options.items()
    }
    with torch.no_grad():  # inference may take another kernel
        inferred = sample.function(**trained, **options, backend=platform.backend)
    if not sample.has_gradients:
        return [inferred.cpu().double().numpy()]
    out = sample.function(**trained, **options, backend=platform.backend)
    d_out = torch.tensor(_upstream(out.shape), dtype=kind, device=device)
    gradients = torch.autograd.grad(out, list(trained.values()), d_out, create_graph=sample.with_tangents)
    if sample.with_tangents:  # along the inputs themselves
        directions = {name: x.detach() for name, x in trained.items()}
        gradients = torch.autograd.grad(gradients, list(trained.values()), list(directions.values()))
        attend = functools.partial(sample.function, **options, backend=platform.backend)
        out = torch.func.jvp(lambda given: attend(**given), (directions,), (directions,))[1]
    return [x.detach().cpu().double().numpy() for x in (inferred, out, *gradients)]


def _results(sample: Sample, platform: Platform, dtype: str) -> list[Any]:
    """The outputs, without gradients and with them, and then the gradients; as float64 NumPy arrays."""
    generator, run = np.random.default_rng(0), {"numpy": _in_numpy, "torch": _in_torch, "jax": _in_jax}
    inputs = {name: _eighths(shape, generator) for name, shape in sample.shapes.items()}
    return [np.asarray(x, np.float64) for x in run[platform.framework](sample, inputs, platform, dtype)]


def run_check(operation: str, platform: Platform, dtype: str) -> Outcome:
    sample, title = samples()[operation], (operation, platform.name, dtype)
    try:
        found = _results(sample, platform, dtype)
        expected = _results(sample, Platform(platform.framework, "cpu", "reference"), "float64")
        errors = [float(np.abs(a - b).max() / np.abs(b).max()) for a, b in zip(found, expected, strict=True)]
    except Exception as error:  # one failure must not hide the other results
        return Outcome(*title, passed=False, reason=f"{type(error).__name__}: {error}")
    if not np.isfinite(errors).all():
        return Outcome(*title, passed=False, reason="a result holds NaN or infinity")
    tolerance = max(TOLERANCES[dtype], INT8_TOLERANCE * sample.is_int8)
    passed = max(errors) <= tolerance
    reason = None if passed else f"the error is above {tolerance:.0e}"
    return Outcome(*title, passed, max(errors[:2]), max(errors[2:], default=None), reason)
