"""`heedful bench`."""

import fnmatch
import importlib
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from heedful._core.qkv import LARGEST_HEAD
from heedful._cpu.runtime.notice import notify
from heedful._tools.cli.bench_table import print_report, print_ring, print_startup
from heedful._tools.cli.common import Dtype, check_writable, require
from heedful._tools.cli.progress import stages
from heedful._tools.cli.sweep_output import PLOT_FORMATS, plot_sweep, print_sweep
from heedful._tools.diagnose.units import printable

if TYPE_CHECKING:  # the cases need PyTorch
    import torch

    from heedful._tools.bench.case import Case

_REPORT_FORMAT = 1
_PLOT = Path("heedful-sweep.svg")
_OWN = "A shape of your own"


def _parsed_shape(shape: str) -> tuple[int, int, int, int]:
    sizes = [size.strip() for size in shape.strip("()").replace("x", ",").split(",")]
    if len(sizes) != 4 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise typer.BadParameter(
            f"expected four positive integers, as in 1,8,1024,64; got {shape!r}", param_hint="--shape"
        )
    batch, heads, length, dim = map(int, sizes)
    if dim > LARGEST_HEAD:
        raise typer.BadParameter(f"the head size must be at most {LARGEST_HEAD}, got {dim}", param_hint="--shape")
    return batch, heads, length, dim


def _own_case(shape: str, on_gpu: bool, **options: Any) -> "Case":
    from heedful._tools.bench.exact import ExactCase
    from heedful._tools.bench.gpu import GpuCase
    from heedful._tools.bench.linear import LinearCase

    batch, heads, length, dim = _parsed_shape(shape)
    if heads % options.get("kv_heads", heads):
        raise typer.BadParameter(
            f"it must divide the {heads} heads, got {options['kv_heads']}", param_hint="--kv-heads"
        )
    if "features" in options:
        if "keys" in options or "kv_heads" in options:
            raise typer.BadParameter("it takes neither --keys nor --kv-heads", param_hint="--features")
        return LinearCase((batch, heads, length, dim), **options)
    if on_gpu:
        option = "causal" if options.pop("causal", False) else "dense"
        options.setdefault("dtype", "float32")
        return GpuCase((batch, heads, length, dim), option, **options)
    return ExactCase((batch, heads, length, dim), **options)


def _named_cases(patterns: list[str], module: str) -> dict[str, Any]:
    cases = importlib.import_module(f"heedful._tools.bench.{module}").CASES
    for pattern in patterns:
        if not fnmatch.filter(cases, pattern):
            raise typer.BadParameter(f"no case is named {pattern!r}; there are {', '.join(cases)}", param_hint="CASES")
    return {name: cases[name] for pattern in patterns for name in fnmatch.filter(cases, pattern)}


def _checked_device(name: str) -> "torch.device":
    import torch

    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise typer.BadParameter(f"expected cpu, cuda or cuda:N, got {name!r}", param_hint="--device")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise RuntimeError(f"the device {name!r} is not available: PyTorch sees {torch.cuda.device_count()} GPUs")
    return device


def _heading(rounds: int) -> dict[str, Any]:
    import torch

    from heedful._tools.bench import machine

    about = {"cpu": machine.processor(), "threads": torch.get_num_threads(), "versions": machine.versions()}
    return {"format": _REPORT_FORMAT, **about, "rounds": rounds}


def _sweep(shape: str, rounds: int, as_json: bool, plot: Path | None, **options: Any) -> None:
    from heedful._tools.bench.sweep import Sweep, break_evens, lengths_up_to

    if plot:
        if plot.suffix not in PLOT_FORMATS:
            raise typer.BadParameter(f"its name must end in one of {', '.join(PLOT_FORMATS)}", param_hint="--plot")
        check_writable(plot, "--plot")
        require("matplotlib", "the plot", "bench")
    sweep, points = Sweep(_parsed_shape(shape), **options), []
    lengths = lengths_up_to(sweep.shape[2])
    with stages(len(lengths), rounds) as progress:
        for length in lengths:
            progress.begin(f"{length:,} tokens")
            points.append(sweep.point(length, rounds, progress.advance))
    report = {
        **_heading(rounds),
        "description": sweep.description,
        "points": points,
        "break_evens": break_evens(points),
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_sweep(report)
    if plot:
        plot_sweep(report, plot)
        Console(stderr=True, markup=False, highlight=False).print(f"the plot is in {plot}")


def _ring(shape: str, ranks: int, rounds: int, as_json: bool) -> None:
    from heedful._tools.bench.ring import time_ring

    sizes = _parsed_shape(shape)
    with stages(1, rounds) as progress:
        progress.begin(f"{ranks} ranks")
        report = _heading(rounds) | {"threads": 1} | time_ring(sizes, ranks, rounds, progress.advance)
    print(json.dumps(report, indent=2)) if as_json else print_ring(report)


def _list(cases: dict[str, Any], as_json: bool) -> None:
    descriptions, table = {name: case.description for name, case in cases.items()}, Table.grid(padding=(0, 2))
    for row in descriptions.items():
        table.add_row(*row)
    print(json.dumps(descriptions, indent=2)) if as_json else Console(highlight=False).print(table)


def _startup(names: list[str], beside: Path | None, rounds: int, as_json: bool) -> None:
    from heedful._tools.bench.startup import time_startup

    if beside and not (beside / "heedful" / "__init__.py").is_file():
        raise typer.BadParameter(f"{beside} does not hold a package named heedful", param_hint="--beside")
    report: dict[str, Any] = _heading(rounds) | {"cases": []}
    with stages(len(names), rounds) as progress:
        for name in names:
            progress.begin(name)
            report["cases"].append(time_startup(name, beside, rounds, report["threads"], progress.advance))
    print(json.dumps(report, indent=2)) if as_json else print_startup(report)


def _packing(rounds: int, as_json: bool) -> None:
    from heedful._tools.bench.packing import figures

    require("gguf", "the comparison with Q4_0", "llama-cpp")
    with stages(1, 1) as progress:
        progress.begin("packed weights")
        found = list(figures(rounds))
    table = Table("model", "", "", "", box=None)
    for subject, what, value, unit in found:
        table.add_row(subject, what, f"{value:,.4g}", unit)
    report = _heading(rounds) | {"figures": [figure._asdict() for figure in found]}
    print(json.dumps(report, indent=2)) if as_json else Console(highlight=False).print(table)


def _run(cases: dict[str, "Case"], rounds: int, quick: bool, device: "torch.device") -> dict[str, Any]:
    import torch

    from heedful._tools.bench.runner import run_case

    results = []
    try:
        with stages(len(cases), rounds) as progress:
            for name, case in cases.items():
                progress.begin(name)
                results.append(run_case(name, case, rounds, quick, progress.advance, device))
    except (Exception, KeyboardInterrupt) as error:
        if not results:
            raise
        reason = printable(f"{type(error).__name__}: {error}")  # what has been measured is still reported
        notify(f"stopped at {list(cases)[len(results)]}, by {reason}")
    gpu = None if device.type == "cpu" else torch.cuda.get_device_name(device)
    return {**_heading(rounds), "gpu": gpu, "cases": results}


def bench(
    cases: Annotated[
        list[str] | None, typer.Argument(help="Names or patterns, such as '*-train'. Default: all.")
    ] = None,
    list_cases: Annotated[bool, typer.Option("--list", help="List the cases and stop.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="A few short cases and five rounds: under a minute.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
    rounds: Annotated[int | None, typer.Option(min=5, help="Rounds to take the median of. Default: 9.")] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="For all contenders. Default: PyTorch's.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, or cuda, which has cases of its own.")] = "cpu",
    ranks: Annotated[
        int | None, typer.Option(min=2, max=256, help="Time ring attention on this many processes, at --shape.")
    ] = None,
    random: Annotated[
        int | None, typer.Option(min=1, help="Time this many random shapes and options beside SDPA.")
    ] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Time each kind of attention against length, up to --shape's L.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"The sweep's plot. Default: {_PLOT}, or none with --json.")
    ] = None,
    startup: Annotated[
        bool, typer.Option("--startup", help="Time first calls in new processes. It has cases of its own.")
    ] = False,
    packing: Annotated[
        bool, typer.Option("--packing", help="Measure packed weights' accuracy, memory and time to load.")
    ] = False,
    beside: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="With --startup, also time the version of heedful in there.")
    ] = None,
    shape: Annotated[str | None, typer.Option(metavar="B,H,L,D", help="Time this shape.", rich_help_panel=_OWN)] = None,
    keys: Annotated[int | None, typer.Option(min=1, help="Keys, if not L.", rich_help_panel=_OWN)] = None,
    kv_heads: Annotated[int | None, typer.Option(min=1, help="Key heads, if not H.", rich_help_panel=_OWN)] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: float32.", rich_help_panel=_OWN)] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Hide later keys.", rich_help_panel=_OWN)] = False,
    train: Annotated[bool, typer.Option("--train", help="Add the backward pass.", rich_help_panel=_OWN)] = False,
    features: Annotated[
        int | None, typer.Option(min=1, help="Time FAVOR+ with this many features.", rich_help_panel=_OWN)
    ] = None,
) -> None:
    """Time heedful beside each installed peer, after checking that their results agree."""
    require("torch", "the benchmark", "bench")
    import torch

    from heedful._tools.bench.catalog import QUICK
    from heedful._tools.bench.exact import random_case

    given = {"keys": keys, "kv_heads": kv_heads, "dtype": dtype and dtype.value, "causal": causal, "train": train}
    own = {name: value for name, value in (given | {"features": features}).items() if value}
    if threads:
        torch.set_num_threads(threads)
    place = _checked_device(device)
    on_gpu = place.type != "cpu"
    if packing:
        if (
            cases
            or list_cases
            or on_gpu
            or quick
            or ranks
            or random
            or sweep
            or plot
            or startup
            or beside
            or shape
            or own
        ):
            raise typer.BadParameter("it takes only --rounds, --threads and --json", param_hint="--packing")
        return _packing(rounds or 5, as_json)
    if startup:
        if on_gpu or quick or ranks or random or sweep or plot or shape or own:
            raise typer.BadParameter(
                "it takes only cases, --beside, --list, --rounds, --threads and --json", param_hint="--startup"
            )
        chosen = _named_cases(cases or ["*"], "startup")
        return _list(chosen, as_json) if list_cases else _startup(list(chosen), beside, rounds or 5, as_json)
    if beside:
        raise typer.BadParameter("it needs --startup", param_hint="--beside")
    if on_gpu and (sweep or ranks or keys or kv_heads):
        raise typer.BadParameter("it takes no --sweep, --ranks, --keys or --kv-heads", param_hint="--device")
    if random and (cases or on_gpu or ranks or sweep or shape):
        raise typer.BadParameter("it takes no cases, --device, --ranks, --sweep or --shape", param_hint="--random")
    if ranks:
        if cases or list_cases or own or sweep or plot or threads:
            raise typer.BadParameter("it takes only --shape, --quick, --rounds and --json", param_hint="--ranks")
        return _ring(shape or f"1,8,{2048 if quick else 16384},64", ranks, rounds or 5, as_json)
    if sweep:
        if cases or list_cases or keys or kv_heads:
            raise typer.BadParameter("it takes no cases, --list, --keys or --kv-heads", param_hint="--sweep")
        shape = shape or f"1,8,{2048 if quick else 16384},64"
        return _sweep(shape, rounds or (5 if quick else 9), as_json, plot or (None if as_json else _PLOT), **own)
    if plot:
        raise typer.BadParameter("it needs --sweep", param_hint="--plot")
    if own and shape is None:
        raise typer.BadParameter(
            "it describes a shape of your own; add --shape", param_hint=f"--{next(iter(own))}".replace("_", "-")
        )
    patterns = cases or ([] if shape is not None else list(QUICK) if quick and not on_gpu else ["*"])
    chosen = _named_cases(patterns, "gpu" if on_gpu else "catalog")
    if random:
        chosen = {f"random-{seed}": random_case(seed) for seed in range(random)}
    if shape is not None:
        chosen["custom"] = _own_case(shape, on_gpu, **own)
    if list_cases:
        return _list(chosen, as_json)

    report = _run(chosen, rounds or (5 if quick else 9), quick, place)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    statuses = {entry["status"] for case in report["cases"] for entry in case["contenders"].values()}
    if "disagrees" in statuses or len(report["cases"]) < len(chosen):
        raise typer.Exit(1)
