"""Reversible changes to modules.

A module gets new behaviour by becoming an instance of a subclass of its own class. Unlike a `forward` set on the
instance, that survives `deepcopy`, pickling, `DataParallel` and `torch.compile`. A *patch* is a function from a class
to the methods that override its own; `pickles.py` names them all.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from heedful._core.checks import type_name
from heedful._frameworks.torch import private
from heedful._frameworks.transformers import IMPLEMENTATION, is_collecting_hook
from heedful._models import pickles

_RECORD, MEMORY = "_heedful_changes", "_heedful_memory"


class _Memory(dict[str, Any]):
    def __reduce__(self) -> Any:
        return type(None), ()


def memory_of(module: nn.Module) -> dict[str, Any]:
    """What heedful has worked out about this very module. A copy or a pickle of the module leaves it behind."""
    memory = vars(module).get(MEMORY)
    if memory is None or memory["owner"] != id(module):
        memory = vars(module)[MEMORY] = _Memory(owner=id(module))
    return memory


def forget(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(MEMORY, None)


class _LikeItsBase(type):
    """Tools look a layer's class up in a table, as PyTorch's quantisation does. They find the subclass too."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or vars(cls).get("_heedful_base") is other

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_heedful_base", cls))


class _Change(NamedTuple):
    target: Any  # None is the module that holds the change, which must not refer to itself if it is to be freed at once
    name: str
    existed: bool
    before: Any

    def __reduce__(self) -> Any:
        """A patched class cannot be pickled. The change before this one leads back to its base in any case."""
        before = vars(self.before).get("_heedful_base", self.before) if self.name == "__class__" else self.before
        return _unpickled_change, (*self[:3], before)

    def undo(self, owner: nn.Module) -> None:
        target = owner if self.target is None else self.target
        if self.name == IMPLEMENTATION and getattr(target, self.name) != "heedful":
            return  # the user has chosen another since
        if self.existed:
            setattr(target, self.name, self.before)
        elif hasattr(target, self.name):
            delattr(target, self.name)


class _PreHook(NamedTuple):
    """A hook that heedful added. Undoing it leaves those that the user has added since."""

    target: None
    hook: Callable[..., None]
    name: str = "_forward_pre_hooks"

    def undo(self, owner: nn.Module) -> None:
        hooks = private.pre_hooks_of(owner)
        for key in [key for key, hook in hooks.items() if hook is self.hook]:
            del hooks[key]


def _unpickled_change(*fields: Any) -> _Change:
    if fields[1] == IMPLEMENTATION:  # the config names an implementation that must be registered
        importlib.import_module("heedful.hf")
    return _Change(*fields)


def checked_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type_name(model)}")
    return model


def _blank(base: type, patches: tuple[str, ...]) -> Any:
    return object.__new__(_subclass(base, patches))


@functools.cache
def _subclass(base: type, patches: tuple[str, ...]) -> type:
    def reduce(module: nn.Module, protocol: int) -> Any:
        return _blank, (base, patches), module.__getstate__()

    def for_torchscript(module: nn.Module) -> Any:
        twin: Any = object.__new__(base)
        twin.__dict__ = module.__dict__
        return twin

    own = {
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": for_torchscript,
        "__module__": base.__module__,  # torch.fx tells PyTorch's own layers by it
        "_heedful_base": base,
        "_heedful_patches": patches,
    }
    parent = _subclass(base, patches[:-1]) if patches[1:] else base
    metaclass = _LikeItsBase if base in (nn.Linear, nn.LayerNorm) or base.__name__ == "Conv1D" else type(base)
    return metaclass(base.__name__, (parent,), {**pickles.resolved(pickles.PATCHES[patches[-1]])(parent), **own})


def original_class(module: nn.Module) -> type:
    return vars(type(module)).get("_heedful_base", type(module))


def patches_of(module: nn.Module) -> tuple[str, ...]:
    return getattr(type(module), "_heedful_patches", ())


def may_run_fused(module: nn.Module) -> bool:
    return (patches := patches_of(module)) != () and patches[-1] in ("fused", "encoder layer")


def has_hooks(module: nn.Module) -> bool:
    """Other than heedful's, and those with which Transformers collects outputs."""
    before, after = private.forward_hook_tables(module)
    if before and not all(str(getattr(hook, "__module__", "")).startswith("heedful.") for hook in before.values()):
        return True
    return private.has_backward_hooks(module) or (bool(after) and not all(map(is_collecting_hook, after.values())))


def is_unobserved(module: nn.Module) -> bool:
    """No code of the user's comes between a call and its class's `forward`."""
    if private.is_called_plainly(module):
        return True
    return not (has_hooks(module) or "forward" in vars(module) or private.is_compiled_in_place(module))


def changed_names(module: nn.Module) -> list[str]:
    return [change.name for change in vars(module).get(_RECORD, ())]


def undo_all(model: nn.Module) -> None:
    wrapped = [(name, x) for name, x in model.named_modules() if patches_of(x) and original_class(x) is type(x)]
    for name, module in wrapped:
        if type(module).__bases__ != (nn.Linear,):
            raise ValueError(
                f"{name or 'the model'} has since become a {type(module).__name__}, as under a parametrization; "
                "undo that before restoring"
            )
    for _, module in wrapped:  # a parametrization gave this linear layer a class of its own, which it keeps
        type(module).__bases__ = (nn.Linear,)
        vars(module)[_RECORD] = [change for change in vars(module)[_RECORD] if change.name != "__class__"]
    forget(model)
    for module in model.modules():
        for change in reversed(vars(module).pop(_RECORD, ())):
            change.undo(module)


class Changes:
    """Each change is recorded on a module, for `undo_all`."""

    def __init__(self) -> None:
        self.owners: list[nn.Module] = []

    def _record(self, owner: nn.Module, target: Any, name: str) -> None:
        change = _Change(None if target is owner else target, name, hasattr(target, name), getattr(target, name, None))
        vars(owner).setdefault(_RECORD, []).append(change)
        self.owners.append(owner)

    def set(self, owner: nn.Module, target: Any, name: str, value: Any) -> None:
        self._record(owner, target, name)
        setattr(target, name, value)

    def add_buffer(self, module: nn.Module, name: str, value: Any) -> None:
        self._record(module, module, name)
        module.register_buffer(name, value)

    def add_pre_hook(self, module: nn.Module, hook: Callable[..., None]) -> None:
        if hook not in private.pre_hooks_of(module).values():
            vars(module).setdefault(_RECORD, []).append(_PreHook(None, hook))
            self.owners.append(module)
            module.register_forward_pre_hook(hook)

    def patch(self, module: nn.Module, patch: str) -> None:
        if patch not in (earlier := patches_of(module)):
            patches = tuple(name for name in pickles.PATCHES if name == patch or name in earlier)
            self.set(module, module, "__class__", _subclass(original_class(module), patches))

    def undo(self) -> None:
        while self.owners:
            owner = self.owners.pop()
            vars(owner)[_RECORD].pop().undo(owner)
            if not vars(owner)[_RECORD]:
                del vars(owner)[_RECORD]


@contextlib.contextmanager
def all_or_nothing() -> Iterator[Changes]:
    changes = Changes()
    try:
        yield changes
    except BaseException:
        changes.undo()
        raise


@contextlib.contextmanager
def temporarily() -> Iterator[Changes]:
    with all_or_nothing() as changes:
        yield changes
        changes.undo()
