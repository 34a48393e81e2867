"""`heedful info`."""

import importlib.util
import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from heedful._cpu.products.choice import PORTABLE
from heedful._cpu.runtime.threads import process_threads
from heedful._ops.dispatch import BACKENDS


def _torch_facts() -> tuple[dict[str, Any] | None, str]:
    """PyTorch's threads, and a line on its fused attention."""
    try:
        import torch

        from heedful._frameworks.torch import memory
    except (ImportError, OSError) as error:
        return None, f"it needs PyTorch, which does not import: {error}"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    pool = "PyTorch's OpenMP pool" if memory.openmp_parallel() else "heedful's own pool"
    devices = f"cpu and {accelerator.type}" if accelerator else "the cpu (it sees no accelerator)"
    return {"count": memory.TENSORS.threads(), "pool": pool}, f"PyTorch's fused attention, on {devices}"


def _triton_refusal() -> str | None:
    import torch

    from heedful._gpu import devices

    return devices.refusal("cuda", None) if torch.cuda.is_available() else "PyTorch sees no CUDA or ROCm device"


def _facts() -> dict[str, Any]:
    from heedful._cpu.runtime import cache
    from heedful._tools.bench import machine
    from heedful._tools.kernels import all_kernels

    torch_threads, native = _torch_facts()
    backends = {name: {"available": True, "reason": description} for name, description in BACKENDS.items()}
    if refusal := _triton_refusal() if torch_threads else native:
        backends["triton"] = {"available": False, "reason": refusal}
    backends["native"] = {"available": torch_threads is not None, "reason": native}
    if importlib.util.find_spec("jax") is None:
        backends["xla"] = {"available": False, "reason": "it needs JAX, which is not installed"}
    return {
        "versions": machine.versions(),
        "cpu": machine.processor(),
        "threads": {"numpy": {"count": process_threads(), "pool": "heedful's own pool"}, "torch": torch_threads},
        "cache": {
            "folder": str(folder) if (folder := cache.cache_dir()) else None,
            "compiled": {kernel.name: kernel.cached() is not None for kernel in all_kernels()},
        },
        "backends": backends,
    }


def _print(facts: dict[str, Any]) -> None:
    cpu, cache, table = facts["cpu"], facts["cache"], Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row(
        "versions", ", ".join(f"{name} {value or 'not installed'}" for name, value in facts["versions"].items())
    )
    table.add_row("cpu", f"{cpu['name']} ({cpu['architecture']})")
    table.add_row(
        "features", f"{' '.join(cpu['features']) or 'none listed'}; kernels use the {cpu['tile_shape']} tiles"
    )
    products = cpu["products"] | ({"bfloat16": "widened to float32"} if cpu["products"]["bfloat16"] == PORTABLE else {})
    table.add_row("products", "; ".join(f"{name}: {instruction}" for name, instruction in products.items()))
    for name, threads in facts["threads"].items():
        if threads:
            table.add_row(f"threads, {name}", f"{threads['count']}, on {threads['pool']}")
    table.add_row("cache", cache["folder"] or "none, since there is no home folder; set HEEDFUL_CACHE_DIR")
    for name, compiled in cache["compiled"].items():
        table.add_row("", f"{name}: {'compiled' if compiled else 'compiles on first use'}")
    for name, backend in facts["backends"].items():
        table.add_row(
            f"backend {name}", f"{'available' if backend['available'] else 'not available'}: {backend['reason']}"
        )
    Console(markup=False, highlight=False).print(table)


def info(as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False) -> None:
    """Show versions, CPU features, threads, the kernel cache, and which backends are available and why."""
    if as_json:
        print(json.dumps(_facts(), indent=2))
    else:
        _print(_facts())
