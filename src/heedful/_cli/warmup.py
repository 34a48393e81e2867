"""`heedful warmup`."""

import json
from typing import Annotated

import typer

from heedful._cli.progress import stages


def warmup(as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False) -> None:
    """Compile every kernel for this CPU now, so that no later call waits for it."""
    from heedful._kernels.cpu import cache
    from heedful._kernels.cpu.catalog import KERNELS

    outcomes = {}
    with stages(len(KERNELS)) as progress:
        for kernel in KERNELS:
            progress.begin(kernel.name)
            outcomes[kernel.name] = "cached"
            if cache.read(kernel.name) is None:
                kernel.compile()
                outcomes[kernel.name] = "compiled"
            if cache.read(kernel.name) is None:
                raise RuntimeError(f"cannot write to {cache.cache_dir()}; set HEEDFUL_CACHE_DIR to a writable folder")
    if as_json:
        print(json.dumps({"folder": str(cache.cache_dir()), "kernels": outcomes}, indent=2))
    else:
        compiled = list(outcomes.values()).count("compiled")
        print(f"{len(outcomes)} kernels are ready in {cache.cache_dir()}; {compiled} of them were compiled now.")
