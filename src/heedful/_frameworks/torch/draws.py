"""Random integers that a compiled backward pass sees as the forward pass did.

To fit `activation_memory_budget`, the compiler's partitioner may repeat any operation in the backward pass, and at a
budget of zero it keeps nothing but the graph's inputs. It restores the generator's state only for a draw that is
marked for recomputation, as those in a checkpoint are. A real checkpoint will not do: the compiler refuses one that
holds a draw in a graph with no backward pass. So the mark is made here, when that graph is traced.
"""

import torch
from torch import Tensor
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from heedful._frameworks.torch import private

_LIBRARY = torch.library.Library("heedful", "FRAGMENT")
_RANDINT = torch.ops.aten.randint.generator  # Inductor replaces the other overloads by its own, and loses the mark


def _may_repeat_draws(graph: torch.fx.Graph) -> bool:
    has_backward_pass = any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))
    return has_backward_pass and private.partitioner_may_recompute(traceback.get_current_meta())


def draw(like: Tensor, end: int) -> Tensor:
    tracing, device = get_proxy_mode(), like.device
    if tracing is None or not _may_repeat_draws(tracing.tracer.graph):
        return torch.randint(end, (), dtype=torch.int64, device=device)
    drawn = _RANDINT(end, (), generator=None, dtype=torch.int64, device=device)
    node = tracing.tracer.graph.find_nodes(op="call_function", target=_RANDINT)[-1]
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    node.meta.pop("ac_graph_id", None)  # or the mark could be taken off, at the border between two checkpoints
    return drawn


# Dynamo keeps it whole, and it runs as Python when the forward and backward graphs are traced together.
_LIBRARY.define("random_integer(Tensor like, int end) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
_LIBRARY.impl("random_integer", draw, "CompositeImplicitAutograd")
