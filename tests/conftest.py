import ctypes
import platform

import pytest
import torch
from hypothesis import HealthCheck, settings

import heedful
from heedful._spec import fallback

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

_M_PERTURB = -6


@pytest.fixture(autouse=True)
def clean_state():
    torch.manual_seed(0)
    fallback._given.clear()
    yield
    heedful.set_num_threads(None)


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
