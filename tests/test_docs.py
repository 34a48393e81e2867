"""Every Python sample in the README and the docs runs. A page's samples share their variables."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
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
def test_samples_run(page):
    variables = {}
    for sample in SAMPLES[page]:
        exec(compile(sample, page, "exec"), variables)
    assert "heedful" in "".join(SAMPLES[page])
