"""A benchmark report as a table."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from heedful._diagnose.units import duration


def _figures(entry: dict[str, Any], is_ours: bool) -> list[str]:
    if entry["status"] != "ok":
        return ["DIFFERS" if entry["status"] == "disagrees" else "not run"]
    memory = entry["extra_memory_bytes"]
    return [
        duration(entry["seconds"]),
        "" if is_ours else f"{entry['ratio']:.2f}x",
        *(["", ""] if entry["gflops"] is None else [f"{entry['gflops']:.0f}", f"{entry['share_of_peak']:.0%}"]),
        "" if memory is None else f"{memory / 1e6:,.0f} MB",
    ]


def print_report(report: dict[str, Any]) -> None:
    table = Table("case", "", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    notes: dict[str, None] = {}  # each once, in order
    for heading in "time", "ratio", "GFLOP/s", "of peak", "memory":
        table.add_column(heading, justify="right", no_wrap=True)
    legend = Table.grid(padding=(0, 2))
    for case in report["cases"]:
        for index, (name, entry) in enumerate(case["contenders"].items()):
            table.add_row(
                "" if index else case["name"], name, *_figures(entry, not index), style="" if index else "bold"
            )
            if "reason" in entry:
                notes[f"{name}: {entry['reason']}"] = None
        legend.add_row(case["name"], case["description"], f"peak {case['peak']['value']:.0f} {case['peak']['unit']}")

    console = Console(markup=False, highlight=False)
    console.print(
        f"{report['cpu']['name']}, {report['threads']} threads, median of {report['rounds']} interleaved rounds"
    )
    console.print(table, legend)
    console.print(
        "\nratio: the peer's time over heedful's. memory: beyond inputs, outputs and gradients.", *notes, sep="\n"
    )
