"""Every named case."""

from heedful._bench import exact
from heedful._bench.case import Case

CASES: dict[str, Case] = {**exact.CASES}
QUICK = "vision", "encoder", "vision-train", "padded", "bfloat16-train", "window", "decode"
