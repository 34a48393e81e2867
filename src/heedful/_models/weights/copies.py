"""Packed copies of weights, which follow every change to their originals."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from heedful._cpu.products.formats import FORMATS, INT8, Format
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.storage import PLAIN_TYPES
from heedful._models.patches import memory_of
from heedful._models.weights.edits import Edits, edits_of, is_watched_by
from heedful._models.weights.kinds import is_packable, is_transposed, weight_names
from heedful._models.weights.matrices import Packed, pack
from heedful._models.weights.tensors import PackedWeight

QUANTIZES = "_heedful_quantizes"  # set on each module whose weights get copies, to their format's name
_UNUSED = (
    "ran in {} and not in {}, because gradients were enabled; for that, call it under torch.no_grad() or "
    "torch.inference_mode()"
)
_copies: "weakref.WeakValueDictionary[tuple[Any, ...], Copy]" = weakref.WeakValueDictionary()  # by their origins
_unsaid_of_copies = [True]  # the warning of all the models that were copied or unpickled


def _view_of(weight: Tensor) -> tuple[Any, ...]:
    return weight.storage_offset(), weight.dtype, weight.shape, weight.stride()


class Copy:
    def __init__(self, packed: Packed, edits: Edits, view: tuple[Any, ...]) -> None:
        self.packed, self.edits, self.edits_before, self._view = packed, edits, edits.value, view

    def is_of(self, weight: Tensor, form: Format) -> bool:
        is_unedited = (
            type(weight) in PLAIN_TYPES and is_watched_by(weight, self.edits) and self.edits.value == self.edits_before
        )
        return is_unedited and form is self.packed.form and _view_of(weight) == self._view


def chosen_format(owner: nn.Module) -> Format | None:
    name = vars(owner).get(QUANTIZES)
    return INT8 if name is True else FORMATS.get(name)  # type: ignore[arg-type]  # format 2 of pickles has True


def may_use_copies(module: nn.Module) -> bool:
    """In a call that needs no gradient. A reentrant checkpoint's only seems so, and must match its repeat."""
    return not (module.training and private.is_inside_function())


def copy_of(owner: nn.Module, name: str) -> Copy | None:
    """Of one of its parameters, if that is to have one. Modules that share the parameter share the copy."""
    weight, form = private.own_parameters(owner).get(name), chosen_format(owner)
    if form is None or weight is None:
        return None
    memory = memory_of(owner)
    if (copy := memory.get(name)) and copy.is_of(weight, form):
        return copy
    if name not in weight_names(owner):
        return None
    if not is_packable(weight) or (edits := edits_of(weight)) is None:
        memory.pop(name, None)
        return None
    turns = is_transposed(owner)
    origin = id(edits), edits.value, _view_of(weight), form, turns
    if (copy := _copies.get(origin)) is None:
        copy = _copies[origin] = Copy(
            pack(weight.detach().mT if turns else weight.detach(), form), edits, _view_of(weight)
        )
    memory[name] = copy
    return copy


def packed_for(owner: nn.Module, name: str, *inputs: Tensor | None) -> Packed | None:
    """What a call with these other inputs takes in place of this parameter, if anything."""
    weight: Any = private.own_parameters(owner).get(name)
    if type(weight) is PackedWeight:
        return weight.whole(is_transposed(owner))
    if (form := chosen_format(owner)) is None or weight is None or not may_use_copies(owner):
        return None
    if any(arrays.requires_gradient(x) for x in (weight, *inputs) if x is not None):
        _note_gradients(owner, weight.dtype, form)
        return None
    return copy.packed if (copy := copy_of(owner, name)) else None


def expect_copies(modules: list[nn.Module]) -> None:
    """These are one model's, and share one warning."""
    unsaid = [True]
    for memory in map(memory_of, modules):
        memory["unsaid"] = unsaid
        memory.pop("unused", None)


def _note_gradients(owner: nn.Module, dtype: torch.dtype, form: Format) -> None:
    memory = memory_of(owner)
    memory["unused"] = _UNUSED.format(arrays.DTYPE_NAMES.get(dtype, dtype), form.name)
    if unsaid := memory.get("unsaid", _unsaid_of_copies):
        unsaid.clear()
        warnings.warn(f"a model that heedful has quantised {memory['unused']}", stacklevel=3)


def note_on(model: nn.Module) -> str | None:
    notes = (memory_of(module).get("unused") for module in model.modules() if chosen_format(module))
    return next((f"a call {note}" for note in notes if note), None)
