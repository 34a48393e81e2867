"""Install heedful into a clean environment outside the checkout, and run its main job there."""

import argparse
import os
import re
import subprocess
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CHECK = """
import importlib.util, sys, numpy as np, heedful
assert heedful.__file__.startswith(sys.prefix), heedful.__file__
assert [name for name in ("torch", "jax") if importlib.util.find_spec(name)] == {frameworks}
"""
JOBS = {
    "bare": "x = np.ones((2, 99, 8), np.float32); assert np.allclose(heedful.attention(x, x, x, causal=True), 1)",
    "torch": """
import torch
layer = torch.nn.TransformerEncoderLayer(32, 4, batch_first=True)
report = heedful.profile(layer, torch.randn(2, 99, 32))
assert "same outputs" in report.to_html(), report
""",
    "hf": "".join(re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.S | re.M)),
    "jax": """
import heedful.flax, jax
from flax import nnx
assert heedful.flax.Attention(32, 4, rngs=nnx.Rngs(0))(jax.numpy.ones((2, 99, 32))).shape == (2, 99, 32)
""",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extra", choices=JOBS)
    parser.add_argument("pins", nargs="*", help="More requirements, such as torch==2.11.0.")
    parser.add_argument("--source", help="A wheel, a source archive, or git for the last commit. Default: a new wheel.")
    arguments = parser.parse_args()
    frameworks = {"bare": [], "hf": ["torch"]}.get(arguments.extra, [arguments.extra])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        venv.create(Path(folder, "env"), with_pip=True)
        interpreter = Path(folder, "env", "Scripts" if os.name == "nt" else "bin", "python")
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

        def python(*words: str | Path) -> None:
            subprocess.run([interpreter, *words], cwd=folder, env=environment, check=True)

        if arguments.source == "git":
            source = f"git+{ROOT.as_uri()}"
            python("-m", "pip", "install", "--quiet", "pip>=24.1")  # older ones refuse a URL without a host
        elif arguments.source:
            source = Path(arguments.source).resolve().as_uri()
        else:
            python("-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
            (wheel,) = Path(folder).glob("heedful-*-py3-none-any.whl")
            source = wheel.as_uri()
        name = f"heedful[{arguments.extra}]" if frameworks else "heedful"
        python("-m", "pip", "install", "--quiet", "--no-compile", f"{name} @ {source}", *arguments.pins)
        python("-m", "heedful", "warmup")
        python("-c", CHECK.format(frameworks=frameworks) + JOBS[arguments.extra])
        python("-m", "heedful", "check")


if __name__ == "__main__":
    main()
