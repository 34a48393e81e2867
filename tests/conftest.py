import ctypes
import platform
import zlib

import jax
import pytest
import torch
from hypothesis import HealthCheck, settings
from jax_bridge import in_jax, through_jax

import heedful
from heedful._kernels.xla import tiles
from heedful._spec import fallback

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of a test's time
tiles.BLOCK = 64  # so that small inputs have several

_M_PERTURB = -6
_OPERATIONS = "attention", "varlen_attention", "linear_attention", "neighborhood_attention"


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="Run the whole shared suite on the blockwise backend.")


def pytest_collection_modifyitems(config, items):
    """Each case on "jax-xla" compiles for seconds, so by default a fixed eighth of them runs."""
    if not config.getoption("--every-case"):
        left_out = {item for item in items if "jax-xla" in item.name and zlib.crc32(item.name.encode()) % 8}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def clean_state():
    torch.manual_seed(0)
    fallback._given.clear()
    yield
    heedful.set_num_threads(None)


@pytest.fixture(autouse=True)
def jax_backends(request, monkeypatch):
    """A test with a backend such as "jax-cpu" runs in JAX; see `jax_bridge.py`."""
    if hasattr(request.node, "callspec") and in_jax(request.node.callspec.params.get("backend")):
        for name in _OPERATIONS:
            for module in {heedful, request.module}:
                if hasattr(module, name):
                    monkeypatch.setattr(module, name, through_jax(getattr(module, name)))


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
