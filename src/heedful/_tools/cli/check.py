"""`heedful check`."""

import dataclasses
import json
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from heedful._tools.cli.progress import stages
from heedful._tools.diagnose.checks import Outcome, checks, run_check


def _print(outcomes: list[Outcome]) -> None:
    table = Table("operation", "on", "dtype", "output", "gradients", "", box=box.SIMPLE_HEAD, pad_edge=False)
    failed = [outcome for outcome in outcomes if not outcome.passed]
    for outcome in outcomes:
        errors = ["" if error is None else f"{error:.0e}" for error in (outcome.output_error, outcome.gradient_error)]
        verdict, style = ("pass", "") if outcome.passed else ("FAIL", "bold red")
        table.add_row(outcome.operation, outcome.platform, outcome.dtype, *errors, verdict, style=style)
    console = Console(markup=False, highlight=False)
    console.print(table, "Errors are against the reference in float64, as a share of its largest value.")
    for outcome in failed:
        console.print(f"{outcome.operation} on {outcome.platform} in {outcome.dtype}: {outcome.reason}")
    console.print(f"{len(outcomes) - len(failed)} passed, {len(failed)} failed")


def check(as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False) -> None:
    """Run each operation and its gradients on this machine's backends, and compare them with the reference."""
    Console(stderr=True).print("looking for backends ...")
    planned, outcomes = checks(), []
    with stages(len(planned)) as progress:
        for operation, platform, dtype in planned:
            progress.begin(f"{operation} on {platform.name} in {dtype}")
            outcomes.append(run_check(operation, platform, dtype))
    if as_json:
        print(json.dumps({"format": 1, "checks": [dataclasses.asdict(outcome) for outcome in outcomes]}, indent=2))
    else:
        _print(outcomes)
    if not all(outcome.passed for outcome in outcomes):
        raise typer.Exit(1)
