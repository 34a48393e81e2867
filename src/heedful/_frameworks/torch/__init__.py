"""The PyTorch front end."""

from heedful._frameworks.torch.arrays import *  # noqa: F403
from heedful._frameworks.torch.fused import run_kernels as run_kernels
from heedful._frameworks.torch.gpu import own_backend_refusal as own_backend_refusal
from heedful._frameworks.torch.native import attend_natively as attend_natively
from heedful._frameworks.torch.native import native_refusal as native_refusal
from heedful._frameworks.torch.preference import native_is_faster as native_is_faster
