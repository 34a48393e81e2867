"""Write the tables in docs/benchmarks.md and the README, and the two charts, from the reports in this folder.

    python docs/benchmarks/render.py [--avx2] [REPORT.json ...]

Each report, from `heedful bench --json` of named cases or of `--sweep`, first replaces the stored figures for what it
measured. In a page, a table follows a comment that says what it holds, such as `<!-- cases: vision encoder -->`.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from heedful._tools.cli.sweep_output import plot_sweep
from heedful._tools.diagnose.units import duration

Report = dict[str, Any]
FOLDER = Path(__file__).parent
PAGES = FOLDER.parent / "benchmarks.md", FOLDER.parents[1] / "README.md"
_OURS, _STOCK = "heedful", "sdpa"


class Headline(NamedTuple):
    job: str
    case: str
    stock: str = _STOCK


HEADLINES = (
    Headline("generation in int8, SmolLM2-135M", "smol-int8"),
    Headline("generation in int8, Qwen3-0.6B's size", "qwen-int8"),
    Headline('MiniLM in int8, batches of 32, padding="skip"', "int8-minilm-32"),
    Headline("(1,8,4096,64)", "long"),
    Headline("(1,8,4096,64) in bfloat16", "long-bfloat16"),
    Headline("(1,8,4096,64), training with dropout", "dropout-train"),
    Headline("one new token, 32 heads on 8, 8,192 keys", "decode"),
    Headline("causal FAVOR+, 256 features, 16,384 tokens", "linear-16k"),
    Headline("the gated delta rule, 2,048 tokens", "delta", stock="transformers"),
    Headline("7 x 7 neighborhoods on a 56 x 56 map", "na2d"),
)
_PEER_NAMES = {
    "sdpa": "stock",
    "transformers": "stock",
    "sdpa-folded": "SDPA with the heads folded",
    "flex": "compiled FlexAttention",
    "nested": "PyTorch's nested tensors",
    "sorted": "stock, sorted by length",
    "chunked-loop": "a chunked loop in PyTorch",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "openvino-int8": "OpenVINO's int8",
    "llama.cpp-Q8_0": "llama.cpp's Q8_0",
    "llama.cpp-Q8_0-flash": "llama.cpp's Q8_0",
}


def _stored(kind: str) -> Report:
    return json.loads((FOLDER / f"{kind}.json").read_text())


def _write(kind: str, report: Report) -> None:
    """With a line for each case, so that a change to it can be read."""
    (FOLDER / f"{kind}.json").write_text(re.sub(r' ?(\{"(?:name|length)":)', r"\n\1", json.dumps(report)) + "\n")


def store(path: Path, kind: str) -> None:
    """Keep a report, to four digits."""
    report = json.loads(path.read_text(), parse_float=lambda text: float(f"{float(text):.4g}"))
    if "points" in report:
        return _write("sweep", report)
    earlier = _stored(kind) if (FOLDER / f"{kind}.json").exists() else report
    if differing := [key for key in ("cpu", "gpu", "threads") if earlier[key] != report[key]]:
        sys.exit(f"{path} has another {differing[0]} than {kind}.json; delete that to start on a new machine")
    cases = {case["name"]: case for case in earlier["cases"] + report["cases"]}
    return _write(kind, report | {"cases": list(cases.values())})


def _case(name: str, kind: str = "cases") -> Report:
    return {case["name"]: case for case in _stored(kind)["cases"]}[name]


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x"


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.0f} MB"


def _peers(case: Report) -> list[tuple[str, Report]]:
    """Those that were timed: other libraries before heedful's own variants, and the fastest first."""
    timed = [(name, entry) for name, entry in case["contenders"].items() if name != _OURS and "ratio" in entry]
    return sorted(timed, key=lambda peer: (peer[0].startswith(_OURS), peer[1]["ratio"]))


def _table(headings: str, alignments: str, rows: Iterable[Iterable[str]]) -> Iterator[str]:
    yield f"| {headings} |"
    yield "|" + "".join("--:|" if side == ">" else "---|" for side in alignments)
    for row in rows:
        yield f"| {' | '.join(row)} |"


def _cases(*names: str) -> Iterator[str]:
    def row(case: Report) -> list[str]:
        ours, of_what = case["contenders"][_OURS], " of bandwidth" * (case["peak"]["unit"] == "GB/s")
        return [
            f"`{case['name']}`",
            case["description"],
            duration(ours["seconds"]),
            f"{ours['share_of_peak']:.0%}{of_what}" if ours["share_of_peak"] else "",
            _megabytes(ours["extra_memory_bytes"]),
            ", ".join(f"{name} {_times(entry['ratio'])}" for name, entry in _peers(case)),
        ]

    headings = "case | job | heedful | of peak | memory | the peers' time over heedful's"
    return _table(headings, "<<>>><", map(row, map(_case, names)))


def _cosines(*names: str) -> Iterator[str]:
    cases = [_case(name)["contenders"] for name in names]
    rows = ([name, *(f"{case[name]['mean_cosine']:.4f}" for case in cases)] for name in cases[0] if name != _STOCK)
    return _table(" | ".join(["contender", *(f"`{name}`" for name in names)]), "<" + ">" * len(names), rows)


def _machine() -> Iterator[str]:
    report = _stored("cases")
    cpu, peaks = report["cpu"], [case["peak"] for case in report["cases"]]
    rates = {
        product: median(values)
        for product in cpu["products"]
        if (values := [peak["value"] for peak in peaks if peak["product"] == product])
    }
    bandwidths = [peak["value"] for peak in peaks if peak["unit"] == "GB/s"]
    facts = {
        "processor": f"{cpu['name']} ({cpu['architecture']}, {cpu['tile_shape']}), {report['threads']} threads",
        "peak, GFLOP/s": ", ".join(f"{rate:,.0f} in {product}" for product, rate in rates.items()),
        "bandwidth, GB/s": f"{min(bandwidths):.0f} to {max(bandwidths):.0f}",
        "versions": ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version),
    }
    return _table(" | ".join(facts), "<<<<", [facts.values()])


def _break_evens() -> Iterator[str]:
    rows = (
        [entry["kind"], entry["rival"], "never" if entry["length"] is None else f"{entry['length']:,}"]
        for entry in _stored("sweep")["break_evens"]
    )
    return _table("kind | beats | from L", "<<>", rows)


def _gains(headline: Headline) -> tuple[float, str, float]:
    """Over the best peer, which is named, and over stock."""
    case = _case(headline.case)
    name, best = _peers(case)[0]
    return best["ratio"], _PEER_NAMES.get(name, name), case["contenders"][headline.stock]["ratio"]


def _headlines() -> Iterator[str]:
    rows = []
    for headline in HEADLINES:
        over_best, peer, over_stock = _gains(headline)
        in_avx2 = _case(headline.case, "avx2")["contenders"][headline.stock]["ratio"]
        rows.append([headline.job, _times(over_best), peer, _times(over_stock), _times(in_avx2)])
    return _table("job | over the best peer | which is | over stock | the same in AVX2", "<><>>", rows)


_TABLES: dict[str, Callable[..., Iterator[str]]] = {
    "cases": _cases,
    "cosines": _cosines,
    "machine": _machine,
    "break-evens": _break_evens,
    "headlines": _headlines,
}


def with_tables(page: str) -> str:
    def filled(found: re.Match[str]) -> str:
        return found["comment"] + "".join(f"{line}\n" for line in _TABLES[found["kind"]](*found["names"].split()))

    return re.sub(r"^(?P<comment><!-- (?P<kind>[\w-]+):?(?P<names>[^>]*) -->\n)(\|.*\n)*", filled, page, flags=re.M)


def plot_headlines(path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.4), layout="constrained")
    axes, places = figure.subplots(), range(len(HEADLINES))
    over_best, peers, over_stock = zip(*map(_gains, HEADLINES), strict=True)
    series = (
        ("over the best peer", over_best, -0.2, "#0072b2", [f", {peer}" for peer in peers]),
        ("over stock PyTorch or Transformers", over_stock, 0.2, "#bbbbbb", [""] * len(peers)),
    )
    for label, gains, shift, colour, notes in series:
        axes.barh([y + shift for y in places], [gain - 1 for gain in gains], 0.4, left=1, color=colour, label=label)
        for y, gain, note in zip(places, gains, notes, strict=True):
            axes.text(max(gain, 1) * 1.03, y + shift, _times(gain) + note, va="center", fontsize=8)
    axes.set(xscale="log", xlim=(0.8, 6 * max(over_stock)), xlabel="how many times as fast heedful is")
    axes.set_xticks(ticks := [1, 2, 4, 8, 16, 32], [f"{tick}x" for tick in ticks])
    axes.set_yticks(places, [headline.job for headline in HEADLINES], fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.minorticks_off()
    axes.invert_yaxis()
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="*", type=Path)
    parser.add_argument("--avx2", action="store_true", help="they are of the headline cases, held to AVX2")
    arguments = parser.parse_args()
    for path in arguments.reports:
        store(path, "avx2" if arguments.avx2 else "cases")
    for page in PAGES:
        page.write_text(with_tables(page.read_text()))
    plot_sweep(_stored("sweep"), FOLDER / "sweep.png")
    plot_headlines(FOLDER / "headlines.png")


if __name__ == "__main__":
    main()
