"""Before any data moves, the ranks compare their calls: one that differed would otherwise hang the others."""

import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from heedful._core.checks import type_name
from heedful._frameworks.torch import arrays
from heedful.distributed._group import Ranks

# The axis of each that has a rank's share of the sequence. All other tensors are the same on every rank.
_SLICED = {"q": -2, "k": -2, "v": -2, "log_decay": -2, "mask": -2, "bias": -2, "key_mask": -1}
_SLICED |= {"beta": -2, "channel_log_decay": -2}
_MOST_NUMBERS = 4


class Proposal(NamedTuple):
    result: Any  # of this rank's own checks
    facts: Mapping[str, Any]  # which must be the same everywhere
    numbers: Sequence[int]  # which need not, such as lengths


def check_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a PyTorch tensor, got {type_name(value)}; convert it first")
    return arrays.adopt(name, value)


def check_split(split: Any, allowed: Collection[str] = ("contiguous",)) -> str:
    if not isinstance(split, str) or split not in allowed:
        raise ValueError(f"split must be {' or '.join(map(repr, allowed))} here, got {split!r}")
    return split


def describe(x: Tensor, sliced_axis: int | None) -> str:
    sizes = [str(size) for size in x.shape]
    if sliced_axis is not None:
        sizes[sliced_axis] = "length"
    text = f"{arrays.dtype_name(x)} ({', '.join(sizes)}) on {x.device.type}"
    if sliced_axis is None:
        text += f" with checksum {zlib.crc32(x.detach().cpu().double().numpy().tobytes()):08x}"
    return text + ", taking a gradient" * arrays.requires_gradient(x)


def facts_of(call: Any, **others: Any) -> dict[str, Any]:
    """Of a checked call, whose arrays are heads-first."""
    fields = call._asdict().items()
    return {name: describe(x, _SLICED.get(name)) if isinstance(x, Tensor) else x for name, x in fields} | others


def _shared_error(reports: Sequence[Any]) -> Exception:
    for rank, report in enumerate(reports):
        if isinstance(report, tuple):
            kind, message = report
            return kind(f"on rank {rank}, {message}")
    name, rank = next(
        (name, rank) for name in reports[0] for rank, facts in enumerate(reports) if facts.get(name) != reports[0][name]
    )
    return ValueError(
        f"the ranks disagree on {name}: rank 0 has {reports[0][name]}, and rank {rank} has {reports[rank].get(name)}; "
        "all must make the same call, each on its own slice"
    )


def _meeting_place(ranks: Ranks, like: Any) -> Any:
    """The input's device, if it can be: NCCL's first call must be one that every rank makes."""
    if isinstance(like, Tensor) and like.is_cuda:
        return like.device
    return "cpu" if "gloo" in dist.get_backend_config(ranks.group) else torch.accelerator.current_accelerator()


def agree(ranks: Ranks, function: str, like: Any, propose: Callable[[], Proposal]) -> tuple[Any, list[list[int]]]:
    """The proposal's result, and each of its numbers from every rank. Or the same error on all ranks."""
    report: Any
    try:
        result, facts, numbers = propose()
        report = {name: str(fact) for name, fact in {"the function": function, **facts}.items()}
        digest = zlib.crc32(repr(report).encode())
    except Exception as error:
        report, numbers, digest = (TypeError if isinstance(error, TypeError) else ValueError, str(error)), (), -1
    device = _meeting_place(ranks, like)
    own = torch.tensor([digest, *numbers, *[0] * (_MOST_NUMBERS - len(numbers))], device=device)
    rows = [torch.empty_like(own) for _ in range(ranks.size)]
    dist.all_gather(rows, own, ranks.group)
    digests, *columns = torch.stack(rows, 1).tolist()
    if digests[0] < 0 or len(set(digests)) > 1:
        reports = [None] * ranks.size
        dist.all_gather_object(reports, report, ranks.group)
        raise _shared_error(reports)
    return result, columns[: len(numbers)]


def proposed_seed(call: Any) -> int:
    """For dropout without a seed, every rank draws one, and all use rank 0's."""
    return int(torch.randint(2**32, (), device="cpu")) if call.dropout and call.seeds is None else 0
