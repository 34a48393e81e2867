"""The PyTorch front end."""

from heedful._frameworks.torch.arrays import *  # noqa: F403
from heedful._frameworks.torch.fused import KERNEL_BACKENDS as KERNEL_BACKENDS
from heedful._frameworks.torch.fused import run_kernels as run_kernels
from heedful._frameworks.torch.native import attend_natively as attend_natively
from heedful._frameworks.torch.native import native_refusal as native_refusal
