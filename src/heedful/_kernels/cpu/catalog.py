"""Every CPU kernel."""

from heedful._kernels.cpu.attention import plan as exact
from heedful._kernels.cpu.encoder import plan as encoder
from heedful._kernels.cpu.ffi import targets as ffi
from heedful._kernels.cpu.linear import plan as linear
from heedful._kernels.cpu.neighborhood import plan as neighborhood
from heedful._kernels.cpu.peak import PEAK

KERNELS = (
    exact.FORWARD,
    exact.DECODE,
    exact.BACKWARD,
    exact.SINGLE_FORWARD,
    exact.SINGLE_BACKWARD,
    linear.SWEEP,
    linear.STEP,
    neighborhood.FORWARD,
    neighborhood.BACKWARD,
    encoder.HEAD,
    encoder.TAIL,
    ffi.HANDLER,
    ffi.WORKER,
    PEAK,
)
