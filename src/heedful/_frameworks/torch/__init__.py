"""The PyTorch front end."""

from heedful._frameworks.torch.arrays import *  # noqa: F403
from heedful._frameworks.torch.fused import run_on_cpu as run_on_cpu
from heedful._frameworks.torch.native import attend_natively as attend_natively
from heedful._frameworks.torch.native import native_refusal as native_refusal
