"""Every Python sample in the README and the docs runs. A page's samples share their variables."""

import json
import re
import runpy
import shlex
from pathlib import Path

import census
import pytest
import typer

from heedful._tools.bench.catalog import CASES
from heedful._tools.cli import app

ROOT = Path(__file__).parents[2]
SAMPLES = {
    page.name: samples
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (samples := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.pretrained] * ("from_pretrained" in "".join(SAMPLES[page])))
        for page in SAMPLES
    ],
)
def test_samples_run(page, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)  # as torchrun would
    variables = {}
    for sample in SAMPLES[page]:
        exec(compile(sample, page, "exec"), variables)
    assert "heedful" in "".join(SAMPLES[page])


def test_the_commands_in_shell_samples_parse():
    """Some take minutes; `test_cli.py` runs each kind at a small size."""
    pages = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    lines = re.findall(r"^heedful (.*)", "".join(re.findall(r"^```sh\n(.*?)^```", pages, re.S | re.M)), re.M)
    assert len(lines) > 10
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        typer.main.get_command(app).commands[name].make_context(name, words)


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], (page.name, anchor)


def test_the_measured_tables_are_the_stored_reports():
    render = runpy.run_path(ROOT / "docs/benchmarks/render.py")
    for page in render["PAGES"]:
        text = page.read_text()
        emptied = re.sub(r"(?<=-->\n)(\|.*\n)+", "", text)
        assert emptied != text
        assert render["with_tables"](emptied) == text, f"run docs/benchmarks/render.py for {page.name}"


def test_the_table_of_models_lists_the_types_that_are_tested_to_fuse():
    assert census.PAGE.read_text().endswith(census.table(census.LIST.read_text().split()))


def test_each_benchmark_case_is_stored_and_stands_at_most_once():
    page = (ROOT / "docs/benchmarks.md").read_text()
    tabled = " ".join(re.findall(r"^<!-- cases:(.*) -->", page, re.M)).split()
    assert len(tabled) == len(set(tabled))
    assert set(tabled) <= set(CASES)
    stored = {case["name"] for case in json.loads((ROOT / "docs/benchmarks/cases.json").read_text())["cases"]}
    assert set(CASES) - stored <= {"linearized-t5-tuning-4k"}  # its peer needs over 12 GB


def test_the_reference_has_every_public_signature_and_the_sites_has_their_docstrings():
    script = runpy.run_path(ROOT / "docs/reference.py")
    assert script["reference"]() == script["PAGE"].read_text(), "run docs/reference.py"
    assert "- `exact_layers`: how many of the layers" in script["reference"](is_whole=True)
