"""A sweep as tables and as a plot."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from heedful._tools.diagnose.units import duration, size

PLOT_FORMATS = ".svg", ".png", ".pdf"
_STYLES = {  # colours that the colour-blind can tell apart
    "sdpa": ("#555555", "--"),
    "sdpa-window": ("#999999", ":"),
    "exact": ("#0072b2", "-"),
    "window": ("#009e73", "-"),
    "neighborhood": ("#e69f00", "-"),
    "linear": ("#d55e00", "-"),
}


def _break_even(entry: dict[str, Any], lengths: list[int]) -> str:
    if entry["length"] is None:
        return f"{entry['kind']} does not beat {entry['rival']} at {lengths[-1]:,} tokens"
    where = "at every length" if entry["length"] == lengths[0] else f"from about {entry['length']:,} tokens"
    return f"{entry['kind']} beats {entry['rival']} {where}"


def print_sweep(report: dict[str, Any]) -> None:
    console, points = Console(markup=False, highlight=False), report["points"]
    console.print(
        f"{report['cpu']['name']}, {report['threads']} threads, median of {report['rounds']} interleaved rounds"
    )
    console.print(report["description"])
    columns: list[tuple[str, str, Callable[[Any], str]]] = [
        ("time", "seconds", duration),
        ("memory", "memory_bytes", size),
    ]
    for title, key, unit in columns:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading in title, *_STYLES:
            table.add_column(heading, justify="right", no_wrap=True)
        for point in points:
            values = (point["kinds"].get(name, {}).get(key) for name in _STYLES)
            table.add_row(f"{point['length']:,}", *("" if value is None else unit(value) for value in values))
        console.print(table)
    console.print("memory: the peak beyond the inputs. sdpa-window: SDPA with the window as a mask.\n")
    for entry in report["break_evens"]:
        console.print(_break_even(entry, [point["length"] for point in points]))


def plot_sweep(report: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure, points = Figure(figsize=(10, 4.2), layout="constrained"), report["points"]
    lengths, panels = [point["length"] for point in points], figure.subplots(1, 2)
    for axes, key, unit, label in zip(
        panels, ("seconds", "memory_bytes"), (1e-3, 1e6), ("time, ms", "peak memory beyond the inputs, MB"), strict=True
    ):
        for name, (colour, dashes) in _STYLES.items():
            known = [(p["length"], p["kinds"][name][key] / unit) for p in points if p["kinds"].get(name, {}).get(key)]
            if known:
                axes.loglog(*zip(*known, strict=True), dashes, color=colour, marker="o", markersize=3, label=name)
        axes.set(xlabel="tokens", title=label)
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    panels[0].legend(frameon=False)
    turns = [_break_even(entry, lengths) for entry in report["break_evens"] if entry["kind"] == "linear"]
    panels[0].text(0.98, 0.03, "\n".join(turns), transform=panels[0].transAxes, ha="right", color=_STYLES["linear"][0])
    figure.suptitle(f"{report['description']}. {report['cpu']['name']}, {report['threads']} threads", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=150)
