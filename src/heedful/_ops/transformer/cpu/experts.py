"""The stages of a mixture of experts.

Its pairs are sorted by expert, and the layers' own kernels take each expert's as a block of tokens. So only the chosen
experts are read, each once. Every pair has its own row of results, and a last stage adds up each token's.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from heedful._cpu.runtime.jobs import RUN_TIME_LENGTH
from heedful._cpu.runtime.layouts import Result, result
from heedful._cpu.runtime.programs import Stage
from heedful._cpu.target import padded
from heedful._ops.transformer.cpu.job import GROUP_WORDS, RoutingJob
from heedful._ops.transformer.cpu.plan import ROUTE, Division
from heedful._ops.transformer.cpu.scratch import Rows, Scratch
from heedful._ops.transformer.spec import Experts

_FLOPS_PER_ELEMENT = 20  # that waits for memory


def _in_whole_vectors(scratch: Scratch, name: str, slots: int, width: int) -> str:
    """An array with a row for each pair."""
    name = f"{name}, {slots} x {width}"
    scratch.results[name] = result((scratch.samples * scratch.length, slots, padded(width)))
    return name


def stages_of(
    spec: Experts,
    arrays: tuple[Sequence[Any], Rows],
    plans: tuple[Sequence[Any], Sequence[Rows]],
    scratch: Scratch,
    division: Division,
    names: Mapping[str, str],
) -> Iterator[Stage]:
    """`arrays` are the block's, and `plans` those of one expert, with its scratch. `division` is of the pairs."""
    ((x, choices, weights), out), rows = arrays, scratch.samples * scratch.length
    results = _in_whole_vectors(scratch, "results", spec.slots, out.dim)
    own = {str(each): _in_whole_vectors(scratch, each.name, spec.slots, each.dim) for each in plans[1]}
    own |= {"x": f"{x} for pairs", "out0": results}
    scratch.aliases[own["x"]] = str(x), Result("float32", (rows, 1, x.dim), (padded(x.dim), 0, 1), None)
    tables = {"pairs": (division.tokens, 2), "groups": (division.groups, GROUP_WORDS)}
    pairs, groups = (f"{name} {shape}" for name, shape in tables.items())
    scratch.results |= {f"{name} {shape}": result(shape, "int64") for name, shape in tables.items()}

    sizes = {"length": scratch.length, "experts": spec.experts, "slots": spec.slots, "width": padded(out.dim)}
    job = RoutingJob(tokens=RUN_TIME_LENGTH, choices=str(choices), **sizes)
    sizes = {"group_count": division.groups, "most_pairs": division.most_pairs}
    yield Stage(ROUTE, job.replace(pairs=pairs, groups=groups, **sizes), 1, _FLOPS_PER_ELEMENT * division.tokens)
    for plan in plans[0]:
        stage = division.stage(plan, {**names, **own})
        yield stage._replace(job=stage.job.replace(places=pairs, groups=groups))
    parts = min(division.tokens // spec.slots, 4 * division.threads)
    job = job.replace(weights=str(weights), results=results, out=str(out), parts=parts)
    yield Stage(ROUTE, job, parts, _FLOPS_PER_ELEMENT * division.tokens * out.dim / parts)
