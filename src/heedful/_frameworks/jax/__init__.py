"""The JAX front end."""

from heedful._frameworks.jax.arrays import *  # noqa: F403
from heedful._frameworks.jax.derivatives import own_backend_refusal as own_backend_refusal
from heedful._frameworks.jax.derivatives import run_kernels as run_kernels
from heedful._frameworks.jax.native import attend_natively as attend_natively
from heedful._frameworks.jax.native import native_is_faster as native_is_faster
from heedful._frameworks.jax.native import native_refusal as native_refusal
