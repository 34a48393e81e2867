import ctypes
import gc
import platform
from unittest import mock

import gpu_covering
import jax
import pytest
import sampling
import torch
from gpu_bridge import DEVICE, prepare_interpreter, through_gpu
from hypothesis import HealthCheck, settings
from jax_bridge import in_jax, through_jax

import heedful
from heedful._core import fallback
from heedful._cpu.runtime import launch, verdicts
from heedful._frameworks.torch import memory
from heedful._frameworks.torch.bind_cache import forget_bindings
from heedful._models.running import stack, units
from heedful._ops import dispatch
from heedful._ops.attention.xla import tiles
from heedful._tools.diagnose import timing

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of a test's time
timing._PAUSE_SECONDS, timing._SAMPLE_SECONDS = 0, 0.002  # no test depends on a precise time
gc.set_threshold(50_000)  # the compilers make objects by the million, and each sweep crosses three frameworks
tiles.BLOCK = 64  # so that small inputs have several

_M_PERTURB = -6
# The share of the shared suite that runs on a backend which is slow to compile or to interpret.
_ONE_IN = {"reference": 3, "jax-cpu": 15, "jax-xla": 50, "triton": 25 if DEVICE == "cpu" else 1}
_OPERATIONS = [f"{kind}attention" for kind in ("", "varlen_", "paged_", "sparse_", "linear_", "neighborhood_")]


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="Leave out none of the tests that take long.")
    parser.addoption("--sample-seed", help="Take the sample of the run that printed this seed. Default: the commit.")
    parser.addoption("--at-most", type=int, help="Run only this many of the selected cases, drawn by the same seed.")
    parser.addoption("--gpu-covering", action="store_true", help="Run only the cases of `gpu_covering.py`, in order.")
    parser.addoption("--own-pool", action="store_true", help="Run tensors on heedful's portable thread pool too.")


def pytest_configure(config):
    if config.getoption("--own-pool"):
        memory.openmp_parallel = lambda: None
    if config.option.sample_seed is None and (config.option.keyword or any("::" in x for x in config.args)):
        config.option.every_case = True  # of the tests that are asked for by name
    if hasattr(config, "workerinput"):
        config.option.sample_seed = config.workerinput["sample_seed"]
    elif config.option.sample_seed is None:
        config.option.sample_seed = sampling.default_seed(config.rootpath)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """xdist's workers must all collect the same cases."""
    node.workerinput["sample_seed"] = node.config.option.sample_seed


def pytest_report_header(config):
    return "cases: all" if config.option.every_case else f"cases: a sample, --sample-seed={config.option.sample_seed}"


def _backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def _sampling_group(item):
    """(The name of the cases that this one is drawn from, n): one in n of them runs."""
    marker, backend = item.get_closest_marker("one_in"), _backend_of(item)
    by_backend = 1 if item.path.name in ("test_gpu.py", "test_fuzz.py") else _ONE_IN.get(backend, 1)
    if marker:
        return f"{item.parent.nodeid} {item.originalname} {by_backend}", marker.args[0] * by_backend
    return f"{item.parent.nodeid} {backend}", by_backend


def _keep(taken, config, items):
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in taken])
    items[:] = [item for item in items if item.nodeid in taken]


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    seed = config.option.sample_seed
    if config.option.gpu_covering:
        items[:] = gpu_covering.chosen(items, _backend_of)
    elif not config.option.every_case:
        cases = {item.nodeid: _sampling_group(item) for item in items if not item.get_closest_marker("exhaustive")}
        _keep(sampling.sample(cases, seed), config, items)
    yield  # to -k and -m
    if config.option.at_most:
        _keep(sampling.at_most(config.option.at_most, [item.nodeid for item in items], seed), config, items)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """The benchmark collects garbage before each measurement, which takes a second with all that is imported here."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


@pytest.fixture(autouse=True)
def clean_state():
    torch.manual_seed(0)
    fallback._given.clear()
    forget_bindings()  # tests replace parts of the dispatch and of the plans
    launch._image.cache_clear()
    preference = list(dispatch.BACKENDS)
    yield
    heedful.set_num_threads(None)
    assert list(dispatch.BACKENDS) == preference, "later tests would run on another backend than they mean to"


@pytest.fixture(autouse=True)
def other_backends(request, monkeypatch):
    """A test with a backend such as "jax-cpu" runs in JAX, and one with "triton" on the GPU; see the bridges."""
    backend = _backend_of(request.node)
    if backend == "triton" and DEVICE == "cpu":
        prepare_interpreter()
    if in_jax(backend) or (backend in ("triton", "native") and DEVICE != "cpu"):
        through = through_jax if in_jax(backend) else through_gpu
        for name in _OPERATIONS:
            for module in {heedful, request.module}:
                if hasattr(module, name):
                    monkeypatch.setattr(module, name, through(getattr(module, name)))


@pytest.fixture
def kernels(monkeypatch):
    """The names of the kernels that have run, once for each stage."""
    ran, run = [], launch.run
    monkeypatch.setattr(
        launch, "run", lambda image, *rest: (ran.extend(each.name for each in image.stage_kernels), run(image, *rest))
    )
    return ran


@pytest.fixture
def launches(monkeypatch):
    """Each launch of fused layers, as its kernels' names."""
    ran, image_of = [], stack.stack_image

    def noted(*arguments):
        image = image_of(*arguments)
        ran.append([kernel.name for kernel in image.stage_kernels])
        return image

    monkeypatch.setattr(stack, "stack_image", noted)
    return ran


@pytest.fixture
def fused_layers(monkeypatch):
    """The product of each layer that has run fused whole: with its attention, its projections and its MLP."""
    ran, image_of = [], stack.stack_image

    def noted(calls, batch, division):
        is_whole = [len(call.layer.details("product")) >= 6 and bool(call.attending) for call in calls]
        ran.extend([division.product] * sum(is_whole))
        return image_of(calls, batch, division)

    monkeypatch.setattr(stack, "stack_image", noted)
    return ran


@pytest.fixture
def recordings(monkeypatch):
    """The class of each module that has been recorded, once for each time."""
    made, record = [], units.record
    monkeypatch.setattr(units, "record", lambda *given: (made.append(type(given[1])), record(*given))[1])
    return made


@pytest.fixture
def always_fused(monkeypatch):
    """Even on a processor where PyTorch multiplies faster."""
    monkeypatch.setattr(stack, "kernels_are_faster", lambda *sizes: True)


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def uncompiled_peers(request):
    """Without a GPU, FlexAttention runs eagerly: it has the same results, and compiles for many seconds."""
    compiles = DEVICE != "cpu" or request.config.getoption("--every-case")
    with torch.compiler.set_stance("default" if compiles else "force_eager"):
        yield


@pytest.fixture
def poisoned_memory():
    """Have glibc fill all new memory with NaN, so that a result or scratch word that is never written shows."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_PERTURB, 0x100)  # new memory gets the complement of the low byte
    assert torch.empty(4096).isnan().all()
    yield
    libc.mallopt(_M_PERTURB, 0)


@pytest.fixture
def no_verdicts():
    """Timings start afresh, and stay out of the real cache."""
    kept = {}
    with mock.patch.object(verdicts, "cache", mock.Mock(read=kept.get, write=kept.__setitem__)):
        yield
