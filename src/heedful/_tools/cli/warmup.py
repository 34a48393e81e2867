"""`heedful warmup`."""

import contextlib
import json
from typing import Annotated

import typer

from heedful._tools.cli.progress import stages


def warmup(as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False) -> None:
    """Compile every kernel for this CPU now, so that no later call waits for it."""
    from heedful._cpu.runtime import cache, compiling
    from heedful._tools.diagnose.checks import checks, run_check
    from heedful._tools.diagnose.samples import samples
    from heedful._tools.kernels import all_kernels

    kernels = all_kernels()
    missing = [kernel for kernel in kernels if cache.read(kernel.name) is None]
    codes = compiling.machine_code([kernel.source for kernel in missing])
    with stages(len(kernels)) as progress, contextlib.closing(codes):
        for kernel in kernels:
            progress.begin(kernel.name)
            if kernel in missing and not (cache.write(kernel.name, next(codes)) and cache.read(kernel.name)):
                raise RuntimeError(f"{cache.why_unwritable()}; set HEEDFUL_CACHE_DIR to a writable folder")
    for operation, platform, dtype in checks():
        if samples()[operation].has_function and platform.backend == "cpu":
            run_check(operation, platform, dtype)  # which compiles its functions, so that `check` need not
    outcomes = {kernel.name: "compiled" if kernel in missing else "cached" for kernel in kernels}
    if as_json:
        print(json.dumps({"folder": str(cache.cache_dir()), "kernels": outcomes}, indent=2))
    else:
        print(f"{len(outcomes)} kernels are ready in {cache.cache_dir()}; {len(missing)} of them were compiled now.")
