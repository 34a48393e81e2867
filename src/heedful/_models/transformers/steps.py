"""What follows a decoder's layers in a step of Transformers' `generate`."""

from collections.abc import Iterator
from types import FrameType

from torch import nn

from heedful._frameworks.torch import private
from heedful._models.patches import is_unobserved
from heedful._models.transformers.stock import is_pretrained

_LIBRARIES = "transformers.", "torch.nn."


def tail_of(model: nn.Module) -> Iterator[nn.Module]:
    """The final norms and output heads of the models in it that generate. A wrong guess is never called there."""
    for part in model.modules():
        head = is_pretrained(part) and part.can_generate() and part.get_output_embeddings()  # type: ignore[operator]
        if isinstance(head, nn.Linear):
            yield head
            yield from (x for x in part.get_decoder().children() if type(x).__name__.endswith("Norm"))  # type: ignore[operator]


def _calls_only_libraries(module: nn.Module) -> bool:
    children = (x for x in private.children_of(module).values() if x is not None)
    return all(type(x).__module__.startswith(_LIBRARIES) and is_unobserved(x) for x in children)


def is_under_generate(frame: FrameType | None) -> bool:
    """With none but the libraries' own code in between. That computes on the states before anyone else gets them."""
    while frame is not None and (home := frame.f_globals.get("__name__", "")).startswith(_LIBRARIES):
        if home == "transformers.generation.utils":
            return not private.has_global_hooks()
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(caller, nn.Module) and not _calls_only_libraries(caller):
            return False
        frame = frame.f_back
    return False
