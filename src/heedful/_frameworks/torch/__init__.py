"""The PyTorch front end."""

from heedful._frameworks.torch.arrays import *  # noqa: F403
from heedful._frameworks.torch.bind_cache import BindCache as BindCache
from heedful._frameworks.torch.fused import run_kernels as run_kernels
from heedful._frameworks.torch.gpu import own_backend_refusal as own_backend_refusal
from heedful._frameworks.torch.raising import CALLBACKS as CALLBACKS
from heedful._frameworks.torch.raising import call_back as call_back
from heedful._frameworks.torch.raising import raise_where as raise_where
from heedful._frameworks.torch.recording import record as record
