"""Measuring a swap, and saying why it did or did not help. PyTorch is imported only when `profile` is called.

`subject` makes runs that leave the caller's things alone. `operators` traces one, `calls` finds the attention in it,
and `breakdown` adds it up. `probes`, `phases` and `options` are further timings. `findings` reads the `measurements`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from heedful._tools.diagnose.profile.report import Report


def profile(
    model: "nn.Module",
    inputs: Any,
    *,
    candidate: "nn.Module | None" = None,
    train: bool = False,
    generate: int | None = None,
    explore: bool = False,
    data: Any = None,
) -> "Report":
    """Time a PyTorch model beside a candidate, and explain the result. Neither is changed, nor is any random state.

    Args:
        inputs: a tensor, a tuple of arguments or a dict of keywords. For a SentenceTransformer or a CrossEncoder, also
            a list of texts, or of pairs.
        candidate: the model to compare with; by default an accelerated copy.
        train: time the forward and backward pass in training mode. Otherwise, inference in eval mode.
        generate: time the model's `generate` for this many greedy tokens.
        explore: also time the model accelerated, in bfloat16, int8 and int4, and give the line of code for each.
        data: as for `linearize`. The candidate is then a copy that is linearized on it and accelerated, and the report
            gives its change in loss, and the length from which it pays.

    Returns:
        A report, with `str()`, `.to_dict()`, `.to_html()` and `.findings`. It shows as a page in a notebook.
    """
    from heedful._tools.diagnose.profile.session import measure

    return measure(model, inputs, candidate, train, generate, explore=explore, data=data)
