"""Running one case: set up each contender, check that it agrees with ours, then time them all."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch
from torch import Tensor

from heedful._cpu.products.peak import multiply_add
from heedful._frameworks.torch.memory import TENSORS
from heedful._tools.bench.case import Case, Contender, Unavailable, Workload
from heedful._tools.bench.measure import extra_device_memory, extra_memory
from heedful._tools.diagnose.timing import interleaved

OURS = "heedful"
_CEILING = "ceiling"
_IN_PLACE = contextlib.nullcontext()
_CPU, _GPU_PRODUCT = torch.device("cpu"), 8192


def _difference(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """The largest difference in any result, as a share of that result's largest value; infinite for NaN."""
    pairs = ((a.float(), b.float()) for a, b in zip(ours, theirs, strict=True))
    shares = (((a - b).abs().max() / b.abs().max().clamp(min=1e-2)).nan_to_num(float("inf")) for a, b in pairs)
    return max(float(share) for share in shares)


def _accuracy(workload: Workload, results: Sequence[Tensor]) -> dict[str, float]:
    if workload.exact is None:
        return {}
    cosines = torch.cosine_similarity(results[0].double(), workload.exact.double(), dim=-1).nan_to_num(-1)
    return {"mean_cosine": float(cosines.mean()), "least_cosine": float(cosines.min())}


def _agreeing(workload: Workload, placing: Any = _IN_PLACE) -> tuple[dict[str, Contender], dict[str, dict[str, Any]]]:
    """The contenders that may be timed, and a report entry for each, timed or not."""
    with placing:
        contenders = {OURS: workload.contenders[OURS]()}
    ours = (contenders[OURS].checked_run or contenders[OURS].run)()
    entries: dict[str, dict[str, Any]] = {OURS: {"status": "ok", **_accuracy(workload, ours)}}
    for name, set_up in workload.contenders.items():
        if name == OURS:
            continue
        try:
            with placing:
                peer = set_up()
            theirs = (peer.checked_run or peer.run)()
        except Exception as error:  # a peer's failure is a result, not the end of the run
            reason = str(error) if isinstance(error, Unavailable) else f"{type(error).__name__}: {error}"
            entries[name] = {"status": "unavailable", "reason": reason.strip().splitlines()[0]}
            continue
        accuracy = _accuracy(workload, theirs) if peer.same_function else {}
        difference = (
            1 - accuracy["mean_cosine"] if accuracy else _difference(ours, theirs) if peer.same_function else None
        )
        if difference is None or difference <= workload.tolerance:
            contenders[name], entries[name] = peer, {"status": "ok", "difference": difference, **accuracy}
        else:
            measure = "in their cosine to float32" if accuracy else "of the largest value"
            reason = f"results differ by {difference:.1e} {measure}; {workload.tolerance:.0e} is allowed"
            entries[name] = {"status": "disagrees", "reason": reason}
    return contenders, entries


def _ceiling(workload: Workload, device: torch.device) -> tuple[Callable[[], Any], int]:
    """A run that goes as fast as the device can, and its bytes or FLOPs."""
    if workload.streamed:
        return lambda: [tensor.sum() for tensor in workload.streamed], sum(x.nbytes for x in workload.streamed)
    if device.type == "cpu":
        return lambda: multiply_add(TENSORS, workload.product), multiply_add(TENSORS, workload.product)
    square = torch.randn(_GPU_PRODUCT, _GPU_PRODUCT, dtype=torch.bfloat16, device=device)
    return lambda: square @ square, 2 * _GPU_PRODUCT**3


def _until_done(run: Callable[[], Any], device: torch.device) -> None:
    run()
    torch.cuda.synchronize(device)


def run_case(
    name: str, case: Case, rounds: int, quick: bool, advance: Callable[[], None], device: torch.device = _CPU
) -> dict[str, Any]:
    """The case's part of the report. `advance` is called after each round."""
    on_cpu = device.type == "cpu"
    with (placing := _IN_PLACE if on_cpu else device):
        workload = case.prepare(quick)
    contenders, entries = _agreeing(workload, placing)
    runs: dict[str, Callable[[], Any]] = {label: contender.run for label, contender in contenders.items()}
    runs[_CEILING], ceiling_work = _ceiling(workload, device)
    work = ceiling_work if workload.streamed else workload.flops
    measure = extra_memory if on_cpu else functools.partial(extra_device_memory, device=device)
    peaks = {label: None if c.own_allocator else measure(c.run) for label, c in contenders.items()}
    if not on_cpu:
        runs = {label: functools.partial(_until_done, run, device) for label, run in runs.items()}
    seconds = interleaved(runs, rounds, advance)

    def ratio(above: str, below: str) -> float:
        return median(a / b for a, b in zip(seconds[above], seconds[below], strict=True))

    for label, contender in contenders.items():
        typical, counted = median(seconds[label]), work and (label == OURS or contender.same_function)
        entries[label] |= {
            "seconds": typical,
            "samples": seconds[label],
            "ratio": ratio(label, OURS),
            "gflops": workload.flops / typical / 1e9 if counted else None,
            "share_of_peak": work / ceiling_work * ratio(_CEILING, label) if counted else None,
            "extra_memory_bytes": peaks[label],
        }
    return {
        "name": name,
        "description": case.description,
        "peak": {
            "value": ceiling_work / median(seconds[_CEILING]) / 1e9,
            "unit": "GB/s" if workload.streamed else "GFLOP/s",
            "product": workload.product if on_cpu and not workload.streamed else None,
        },
        "contenders": entries,
    }
