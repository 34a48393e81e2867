"""`heedful warmup`."""

import json
from collections.abc import Iterable
from typing import Annotated

import typer

from heedful._tools.cli.progress import stages


def _followed(outcomes: Iterable[tuple[str, str]], count: int) -> dict[str, str]:
    finished = {}
    with stages(count) as progress:
        for name, outcome in outcomes:
            progress.begin(name)
            finished[name] = outcome
    return finished


def _for_this_cpu() -> dict[str, str]:
    from heedful._tools.diagnose.checks import checks, run_check
    from heedful._tools.diagnose.samples import samples
    from heedful._tools.kernels import all_kernels
    from heedful._tools.warming import fill

    outcomes = _followed(fill(all_kernels()), len(all_kernels()))
    for operation, platform, dtype in checks():
        if samples()[operation].has_function and platform.backend == "cpu":
            run_check(operation, platform, dtype)  # which compiles its functions, so that `check` need not
    return outcomes


def _for_every_cpu() -> dict[str, str]:
    from heedful._cpu import portable, target
    from heedful._tools.warming import fill_level, kernels_of

    if not (levels := portable.levels(target.TARGET)):
        raise RuntimeError(f"there are portable kernels only for x86-64 and 64-bit Arm, not for {target.TARGET.triple}")
    outcomes = ((f"{level}/{name}", outcome) for level in levels for name, outcome in fill_level(level))
    return _followed(outcomes, sum(len(kernels_of(level)) for level in levels.values()))


def warmup(
    portable: Annotated[bool, typer.Option("--portable", help="For every common CPU of this architecture.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Compile every kernel for this CPU now, so that no later call waits for it."""
    from heedful._cpu.runtime import cache

    outcomes = _for_every_cpu() if portable else _for_this_cpu()
    if as_json:
        print(json.dumps({"folder": str(cache.cache_dir()), "kernels": outcomes}, indent=2))
    else:
        compiled = list(outcomes.values()).count("compiled")
        print(f"{len(outcomes)} kernels are ready in {cache.cache_dir()}; {compiled} of them were compiled now.")
