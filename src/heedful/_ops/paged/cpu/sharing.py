"""Decoding in which pages that neighbouring sequences share are read once for all of them."""

import math
from typing import Any

from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.layouts import Result, result
from heedful._cpu.runtime.programs import Stage
from heedful._cpu.target import PANEL, padded
from heedful._ops.attention.cpu.job import DECODE_ROWS
from heedful._ops.attention.cpu.plan import ITEMS_PER_THREAD, UNBOUNDED
from heedful._ops.paged.cpu.job import GroupingJob

FIND_GROUPS = Kernel("heedful._ops.paged.cpu.grouping", "find_groups")


def with_shared_pages(own: Stage, tiled: Kernel, threads: int) -> tuple[list[Stage], dict[str, Result]]:
    """In place of a decoding stage without a window or ALiBi, whose queries are rows of one array; with their scratch.

    A group's queries attend to its shared pages together. Each then merges that with its own keys.
    """
    given: dict[str, Any] = own.job.contents
    batch, group, kv_heads = given["batch_shape"], given["group"], given["kv_heads"]
    count, rows = math.prod(batch) * given["sequences"], (1, kv_heads * group, given["q_length"])
    is_few, splits = (
        count * group <= DECODE_ROWS,
        threads // math.gcd(kv_heads, threads) if kv_heads < ITEMS_PER_THREAD * threads else 1,
    )
    members, problems = min((DECODE_ROWS if is_few else PANEL) // group, count), count * kv_heads
    scratch = {
        "group_bounds": result((*batch, 1, 1, given["sequences"] + 1), "int64"),
        "shared_lengths": result((count, 1, 1, 1), "int64"),
        "own_starts": result((count, 1, 1, 1), "int64"),
        "earlier_out": result((*rows, given["value_dim"])),
        "earlier_lse": result((*rows, 1)),
        "partials": result((problems * splits, max(members * group, DECODE_ROWS), padded(given["value_dim"]) + 2)),
        "arrivals": result((problems,), "int64", zeroed=True),
    }
    names = {field: f"shared {field} {x.shape}" for field, x in scratch.items()}
    found = {field: names[field] for field in ("group_bounds", "shared_lengths", "own_starts")}
    grouping = GroupingJob(**given | {"chunk_tiles": 0}, **found, count=count, most_members=members)
    together = own.job.replace(
        q_bounds=names["group_bounds"],
        key_lengths=names["shared_lengths"],
        right=UNBOUNDED,
        sinks=None,
        out=names["earlier_out"],
        lse=names["earlier_lse"],
        partials=names["partials"],
        arrivals=names["arrivals"],
        chunk_tiles=1,
        splits=splits,
    )
    merging = own.job.replace(
        key_starts=names["own_starts"], earlier_out=names["earlier_out"], earlier_lse=names["earlier_lse"]
    )
    flops = own.items * own.item_flops / (problems * splits)
    stages = [
        Stage(FIND_GROUPS, grouping, 1, 0),
        Stage(own.kernel if is_few else tiled, together, problems * splits, flops),
    ]
    return [*stages, own._replace(job=merging)], {names[field]: x for field, x in scratch.items()}
