"""Ring attention on ranks of one thread each, beside one such rank with the whole sequence."""

import datetime
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, spawn

from heedful._ops.attention import attention
from heedful._tools.bench.case import Run, normal_tensors, with_gradients
from heedful._tools.bench.measure import extra_memory
from heedful._tools.diagnose.checks import TOLERANCES
from heedful._tools.diagnose.timing import interleaved
from heedful.distributed import ring_attention, split_sequence


def _held_bytes(rows: Sequence[torch.Tensor], results: Sequence[torch.Tensor], run: Run) -> int | None:
    extra = extra_memory(run)
    return None if extra is None else extra + sum(x.nbytes for x in (*rows, *results))


def _measure(rank: int, shape: tuple[int, ...], rounds: int, advance: Callable[[], None]) -> dict[str, Any]:
    normal = normal_tensors("float32", trained=True)
    whole = [normal(*shape) for _ in range(4)]
    own = [split_sequence(x.detach(), split="zigzag").requires_grad_() for x in whole]

    def alone() -> Sequence[torch.Tensor]:
        return with_gradients(attention(*whole[:3], causal=True), whole[:3], whole[3].detach())

    def ring() -> Sequence[torch.Tensor]:
        return with_gradients(ring_attention(*own[:3], causal=True, split="zigzag"), own[:3], own[3].detach())

    found, expected = ring(), alone()
    pairs = ((a, split_sequence(b, split="zigzag"), b.abs().max()) for a, b in zip(found, expected, strict=True))
    if not all(((a - b).abs() <= TOLERANCES["float32"] * largest).all() for a, b, largest in pairs):
        raise RuntimeError("the ring's results differ from those of one rank")
    memory = [None] * dist.get_world_size()
    dist.all_gather_object(memory, _held_bytes(own, found, ring))
    alone_bytes = _held_bytes(whole, expected, alone) if rank == 0 else None
    dist.barrier()
    runs = {"alone": lambda: (rank or alone(), dist.barrier()), "ring": lambda: (ring(), dist.barrier())}
    seconds = interleaved(runs, rounds, advance, bursts=False)
    return {
        "speedup": median(a / b for a, b in zip(*seconds.values(), strict=True)),
        "alone": {"seconds": median(seconds["alone"]), "samples": seconds["alone"], "memory_bytes": [alone_bytes]},
        "ring": {"seconds": median(seconds["ring"]), "samples": seconds["ring"], "memory_bytes": memory},
    }


def _rank(index: int, ranks: int, folder: str, shape: tuple[int, ...], rounds: int, done: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), datetime.timedelta(hours=1), ranks, index)
    report = _measure(index, shape, rounds, lambda: None if index else done.release())
    if index == 0:
        Path(folder, "report").write_text(json.dumps(report))
    dist.destroy_process_group()


def time_ring(shape: tuple[int, ...], ranks: int, rounds: int, advance: Callable[[], None]) -> dict[str, Any]:
    """Causal, with the zigzag split, forward and backward. Memory is all that a rank holds, its inputs included."""
    done = torch.multiprocessing.get_context("spawn").Semaphore(0)
    with tempfile.TemporaryDirectory() as folder:
        processes = spawn(_rank, (ranks, folder, shape, rounds, done), ranks, join=False)
        try:
            while not processes.join(0.5):
                while done.acquire(block=False):
                    advance()
        except ProcessException as error:
            raise RuntimeError(f"a rank failed: {str(error).strip().splitlines()[-1]}") from error
        return {"shape": shape, "ranks": ranks, **json.loads(Path(folder, "report").read_text())}
