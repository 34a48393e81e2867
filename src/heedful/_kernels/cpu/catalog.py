"""Every CPU kernel."""

from heedful._kernels.cpu.attention.plan import BACKWARD, DECODE, FORWARD
from heedful._kernels.cpu.linear.plan import STEP, SWEEP
from heedful._kernels.cpu.peak import PEAK

KERNELS = FORWARD, DECODE, BACKWARD, SWEEP, STEP, PEAK
