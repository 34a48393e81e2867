"""Run every Transformers type that builds small, and write down those that fuse: for the tests, and in the docs.

python tests/helpers/census.py [PATTERN]    # such as 'causal/*'. Other types keep their entries
"""

import fnmatch
import multiprocessing
import sys
import warnings
from pathlib import Path

LIST = Path(__file__).with_name("fused_types.txt")
PAGE = Path(__file__).parents[2] / "docs/model_types.md"
_HEADS = {
    "causal": "causal language models",
    "seq2seq": "encoder-decoders",
    "masked": "masked language models",
    "other": "vision, speech and other models",
}


def table(fused):
    rows = ["| kind | how many | types |", "|---|--:|---|"]
    for head, title in _HEADS.items():
        kinds = [kind.partition("/")[2] for kind in fused if kind.startswith(f"{head}/")]
        rows.append(f"| {title} | {len(kinds)} | {', '.join(f'`{kind}`' for kind in kinds)} |")
    return "\n".join(rows) + "\n"


def outcome_of(kind):
    import torch
    import transformers
    from any_model import Unbuildable
    from models.test_every_model import compare

    from heedful._models.running import stack

    stack.kernels_are_faster = lambda *sizes: True
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    try:
        return kind, "fused" if compare(kind, None) else "right, but not all fused"
    except Unbuildable:
        return kind, "not built"
    except Exception as error:
        return kind, f"FAILED: {error!r}"


def main(pattern="*"):
    from any_model import TYPES

    outcomes = dict.fromkeys(LIST.read_text().split(), "fused")
    with multiprocessing.get_context("spawn").Pool() as pool:
        for kind, outcome in pool.imap_unordered(outcome_of, fnmatch.filter(TYPES, pattern)):
            outcomes[kind] = outcome
            print(kind, outcome, flush=True)
    fused = [kind for kind in TYPES if outcomes.get(kind) == "fused"]
    LIST.write_text("\n".join(fused) + "\n")
    PAGE.write_text(PAGE.read_text().partition("| kind |")[0] + table(fused))
    return any(outcome.startswith("FAILED") for outcome in outcomes.values())


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # it borrows from some tests
    sys.exit(main(*sys.argv[1:]))
