"""How evenly the benchmark's cases would divide among many threads. It is calculated from their programs: none runs.

    python tests/helpers/thread_shares.py [CASE ...]

It prints the busiest thread's work over an even share. A stage's items count as equal, and end before the next stage's
begin.
"""

import math
import sys
from unittest import mock

import heedful
from heedful._cpu.runtime import launch, programs
from heedful._frameworks.torch.bind_cache import forget_bindings
from heedful._tools.bench import delta, exact, forward_mode, linear, neighborhood, paged

THREADS = 16, 64, 192
CASES = exact.CASES | forward_mode.CASES | paged.CASES | linear.CASES | delta.CASES | neighborhood.CASES


def busiest_over_even(run, threads):
    stages, make_image = [], programs.Image.__init__

    def recording(image, program, inputs):
        make_image(image, program, inputs)
        image.stages = program.stages

    heedful.set_num_threads(threads)
    forget_bindings()
    launch._image.cache_clear()
    with (
        mock.patch.object(programs.Image, "__init__", recording),
        mock.patch.object(launch, "run", lambda image, *rest: stages.extend(image.stages)),
    ):
        run()
    heedful.set_num_threads(None)
    busiest = sum(math.ceil(stage.items / threads) * stage.item_flops for stage in stages)
    return busiest * threads / sum(stage.items * stage.item_flops for stage in stages)


if __name__ == "__main__":
    print(f"{'threads':20}", *(f"{threads:6}" for threads in THREADS))
    for name in sys.argv[1:] or CASES:
        run = CASES[name].prepare(True).contenders["heedful"]().run
        print(f"{name:20}", *(f"{busiest_over_even(run, threads):6.2f}" for threads in THREADS), flush=True)
