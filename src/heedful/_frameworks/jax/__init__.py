"""The JAX front end."""

from heedful._frameworks.jax.arrays import *  # noqa: F403
from heedful._frameworks.jax.derivatives import own_backend_refusal as own_backend_refusal
from heedful._frameworks.jax.derivatives import run_kernels as run_kernels
from heedful._frameworks.jax.recording import record as record
