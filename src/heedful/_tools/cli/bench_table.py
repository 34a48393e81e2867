"""A benchmark report as a table."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from heedful._tools.diagnose.units import duration, size


def _figures(entry: dict[str, Any], is_ours: bool) -> list[str]:
    if entry["status"] != "ok":
        return ["DIFFERS" if entry["status"] == "disagrees" else "not run"]
    memory = entry["extra_memory_bytes"]
    return [
        duration(entry["seconds"]),
        "" if is_ours else f"{entry['ratio']:.2f}x",
        *(["", ""] if entry["gflops"] is None else [f"{entry['gflops']:.0f}", f"{entry['share_of_peak']:.0%}"]),
        "" if memory is None else f"{memory / 1e6:,.0f} MB",
        *([f"{entry['mean_cosine']:.5f} {entry['least_cosine']:.4f}"] if "mean_cosine" in entry else []),
    ]


def print_ring(report: dict[str, Any]) -> None:
    table = Table("ranks of one thread", "time", "speed-up", "memory of each", box=box.SIMPLE_HEAD, pad_edge=False)
    for entry, ranks, gain in (report["alone"], 1, 1), (report["ring"], report["ranks"], report["speedup"]):
        memory = "" if None in entry["memory_bytes"] else size(max(entry["memory_bytes"]))
        table.add_row(str(ranks), duration(entry["seconds"]), f"{gain:.2f}x", memory)
    title = f"{tuple(report['shape'])}, causal, zigzag, forward + backward; median of {report['rounds']} rounds"
    Console(markup=False, highlight=False).print(f"{report['cpu']['name']}: {title}", table)


def print_startup(report: dict[str, Any]) -> None:
    table = Table("case", "", "time", "ratio", "", box=box.SIMPLE_HEAD, pad_edge=False)
    for case in report["cases"]:
        ours, *others = case["contenders"].items()
        table.add_row(case["name"], ours[0], duration(ours[1]["seconds"]), "", case["description"])
        for label, entry in others:
            table.add_row("", label, duration(entry["seconds"]), f"{entry['ratio']:.2f}x")
    title = f"{report['cpu']['name']}: new processes, median of {report['rounds']} interleaved rounds"
    Console(markup=False, highlight=False).print(title, table)


def print_report(report: dict[str, Any]) -> None:
    table = Table("case", "", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    notes: dict[str, None] = {}  # each once, in order
    has_cosines = any("mean_cosine" in entry for case in report["cases"] for entry in case["contenders"].values())
    for heading in "time", "ratio", "GFLOP/s", "of peak", "memory", *["cosine"] * has_cosines:
        table.add_column(heading, justify="right", no_wrap=True)
    legend = Table.grid(padding=(0, 2))
    for case in report["cases"]:
        for index, (name, entry) in enumerate(case["contenders"].items()):
            table.add_row(
                "" if index else case["name"], name, *_figures(entry, not index), style="" if index else "bold"
            )
            if "reason" in entry:
                notes[f"{name}: {entry['reason']}"] = None
        peak = case["peak"]
        product = f" in {peak['product']}" if peak["product"] not in (None, "float32") else ""
        legend.add_row(case["name"], case["description"], f"peak {peak['value']:.0f} {peak['unit']}{product}")
    if has_cosines:
        notes["cosine: to float32's embeddings, the mean and the least."] = None

    console = Console(markup=False, highlight=False)
    machine = report["gpu"] or f"{report['cpu']['name']}, {report['threads']} threads"
    console.print(f"{machine}, median of {report['rounds']} interleaved rounds")
    console.print(table, legend)
    console.print(
        "\nratio: the peer's time over heedful's. memory: beyond inputs, outputs and gradients.", *notes, sep="\n"
    )
