"""A profile's result, as text, as plain data and as a page."""

import dataclasses
import io
import json
from importlib import resources
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from heedful._tools.diagnose.profile.findings import findings_of, verdict_of
from heedful._tools.diagnose.profile.measurements import MEMORY_PARTS, TIME_PARTS, Calls, Measurements, Side
from heedful._tools.diagnose.units import duration, printable, size

_FORMAT = 1
_CALLS_SHOWN = 6
PLAIN_TEXT: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}  # a name is never a command to Rich


def _costliest(side: Side) -> list[Calls]:
    return sorted(side.calls, key=lambda calls: -calls.seconds)[:_CALLS_SHOWN]


def _precision(side: Side) -> str:
    return side.packed_in or side.dtype


def _short(kernel: str) -> str:
    return printable(kernel).replace("aten::_scaled_dot_product_", "sdpa: ").replace("aten::_", "").replace("_", " ")


def _table(*headings: str, left: int = 1) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < left else "right", overflow="fold")
    return table


class Report:
    """`verdict` is one sentence. Each of the `findings` has a stable `code` and a `message`."""

    def __init__(self, measurements: Measurements, title: str | None = None) -> None:
        self._found, self.title = measurements, title or measurements.baseline.name
        self.findings = findings_of(measurements)
        self.verdict, self.speedup = verdict_of(measurements, self.findings), measurements.speedup

    def to_dict(self) -> dict[str, Any]:
        """Only what JSON can hold. Times are in seconds, and memory in bytes."""
        found, fields = self._found, dataclasses.asdict(self._found)
        for name, side in found.sides.items():
            fields[name] |= {"seconds": side.seconds, "peak_bytes": side.peak_bytes}
        head = {"format": _FORMAT, "model": self.title, "verdict": self.verdict, "speedup": found.speedup}
        head |= {"spread": found.spread, "attention_limit": found.attention_limit}
        return json.loads(json.dumps({**head, "findings": list(map(dataclasses.asdict, self.findings)), **fields}))

    def _summary(self) -> list[str]:
        found = self._found
        place = f"{found.threads} CPU threads" if found.device == "cpu" else found.device
        lines = [
            f"{self.title}: {found.task} on {found.inputs}; {place}, {len(found.baseline.samples)} interleaved rounds.",
            f"Weights: {' and '.join(dict.fromkeys(map(_precision, found.sides.values())))}.",
            f"Outputs: {found.difference.detail}.",
        ]
        if found.baseline.calls:
            lines.append(f"Faster attention alone could give at most {found.attention_limit:.2f}x.")
        for name, side in found.sides.items():
            if phases := side.phases:
                lines.append(
                    f"The {name} takes {duration(phases.prefill_seconds)} to its first token, and then decodes "
                    f"{1 / phases.token_seconds:,.1f} a second: {phases.bandwidth_share:.0%} of the bandwidth limit."
                )
        lines += [f"{code} did not run: {reason}" for code, reason in found.failed_options.items()]
        return list(map(printable, lines))

    def _option_rows(self) -> list[tuple[str, ...]]:
        return [
            (
                x.code,
                duration(x.seconds),
                f"{x.speedup:.2f}x",
                "not comparable" if x.difference is None else f"{x.difference:.2g}",
            )
            for x in self._found.options
        ]

    def print_to(self, console: Console) -> None:
        sides = self._found.sides
        figures, calls = _table("", *sides), _table("attention", "shape", "kernel", "calls", "time", left=3)
        figures.add_row("time", *(duration(side.seconds) for side in sides.values()), style="bold")
        for part in TIME_PARTS:
            cells = (f"{duration(side.time[part])} {side.time[part] / side.seconds:4.0%}" for side in sides.values())
            figures.add_row(f"  {part.replace('_', ' ')}", *cells)
        figures.add_row("peak memory", *(size(side.peak_bytes) for side in sides.values()), style="bold")
        for part in MEMORY_PARTS:
            if part != "gradients" or self._found.task == "training":
                figures.add_row(f"  {part}", *(size(side.memory[part]) for side in sides.values()))
        for name, side in sides.items():
            for index, each in enumerate(_costliest(side)):
                calls.add_row(
                    "" if index else name, each.shape, _short(each.kernel), str(each.count), duration(each.seconds)
                )
            if len(side.calls) > _CALLS_SHOWN:
                calls.add_row("", f"and {len(side.calls) - _CALLS_SHOWN} more shapes")
        console.print(self.verdict, style="bold", soft_wrap=True)
        options = _table("option", "time", "speed-up", "difference")
        for row in self._option_rows():
            options.add_row(*row)
        tables = [part for table in (options, figures, calls) if table.rows for part in ("", table)]
        console.print("", *self._summary(), *tables, sep="\n")
        for finding in self.findings:
            console.print(f"\n{finding.code}", style="bold")
            console.print(printable(finding.message))

    def __str__(self) -> str:
        text = io.StringIO()
        self.print_to(Console(file=text, width=120, color_system=None, force_jupyter=False, **PLAIN_TEXT))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    __repr__ = __str__

    def _page(self, whole: bool) -> str:
        import jinja2

        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
        environment.filters |= {"duration": duration, "size": size, "printable": printable}
        template = environment.from_string(resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8"))
        return template.render(
            report=self,
            found=self._found,
            summary=self._summary(),
            options=self._option_rows(),
            costliest=_costliest,
            whole=whole,
        )

    def to_html(self) -> str:
        """One page, with no script and nothing to fetch."""
        return self._page(whole=True)

    def _repr_html_(self) -> str:
        return self._page(whole=False)
