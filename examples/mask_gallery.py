"""Draw the pictures of docs/functions.md, by running the gallery's own code."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

import heedful

DOCS = Path(__file__).parent.parent / "docs"
HEADS, LENGTH = 4, 512


def main() -> None:
    torch.manual_seed(0)
    entries = re.findall(r"```python\n([^`]*)```\n\n!\[.*\]\((.*)\)", (DOCS / "functions.md").read_text())
    for code, picture in entries:
        variables = {"torch": torch, "heedful": heedful, "heads": HEADS, "length": LENGTH}
        exec(code, variables)
        zeros = torch.zeros(2, HEADS, LENGTH, 1)
        weights = heedful.attention_weights(zeros, zeros, **variables["options"])[0, 0].detach()
        shades = (weights / weights.amax(-1, keepdim=True))[::2, ::2].numpy()
        plt.imsave(DOCS / picture, np.pad(shades, 1, constant_values=0.5), cmap="Blues", vmin=0, vmax=1.2)


if __name__ == "__main__":
    main()
