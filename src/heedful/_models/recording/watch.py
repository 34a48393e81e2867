"""Following the Python that runs during a recording: which code it is, and stopping it before any side effect."""

import contextlib
import contextvars
import dis
import functools
import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FrameType, MethodDescriptorType, ModuleType
from typing import Any

import torch

from heedful._frameworks.torch import private
from heedful._models.recording.lengths import THREAD, Unrecordable
from heedful._models.recording.walk import Reads, Walk, is_a_librarys

# Their code, and what it calls, only answers questions or hands a call to the recorder.
_TRUSTED = (
    *("heedful._models.", "heedful.hf.", "abc.", "importlib.", "inspect.", "typing."),
    *(
        "torch.overrides.",
        "torch._tensor.",
        "torch._ops.",
        "torch.autograd.grad_mode.",
        "torch.amp.",
        "torch.compiler.",
    ),
    *("torch.jit.", "torch._jit_internal.", "torch.fx._symbolic_trace.", "torch._dynamo.mutation_guard."),
)
# Their code only passes a call on. The guard knows the little that it reads.
_PASSING_ON = "torch.nn.modules.module", "torch.utils._contextlib", "contextlib", __name__
PLUMBING = "heedful.", "torch.", "contextlib", "threading"
_PURE_MODULES = "builtins", "math", "_operator", "_abc", "_functools", "itertools", "torch"
_IMPURE_BUILTINS = "print input open exec eval setattr delattr breakpoint globals vars setitem delitem iadd ior"
# Questions to PyTorch whose answers are part of a call's signature, or are the same whenever a layer runs fused.
_SETTLED = "is_grad_enabled is_autocast_enabled get_autocast_dtype get_autocast_cpu_dtype get_autocast_gpu_dtype"
_SETTLED += " get_default_dtype _get_tracing_state _is_tracing is_floating_point is_complex"
_CONTAINERS = list, dict, set, deque
_READING = "get keys values items copy index count union intersection difference issubset issuperset isdisjoint"
_READING += " __getitem__ __contains__ __len__ __iter__"
_WRITING_SLOTS = "__setattr__", "__delattr__", "__setitem__", "__delitem__", "__iadd__", "__ior__"
_DEPTHS = {"STORE_ATTR": 0, "DELETE_ATTR": 0, "STORE_SUBSCR": 1, "DELETE_SUBSCR": 1, "STORE_SLICE": 2}
Target = tuple[str, ...]  # a variable, and the attributes that lead from it to an object; empty if that is not known


def _object_at(steps: Sequence[dis.Instruction], depth: int) -> Target:
    """That these instructions leave so deep in the stack."""
    attributes: list[str] = []
    for step in reversed(steps):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        is_variable = "LOAD_FAST" in step.opname or step.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
        pushed = dis.stack_effect(step.opcode, step.arg if step.opcode >= dis.HAVE_ARGUMENT else None)
        if is_variable and depth < max(pushed, 1):
            return names[-1 - depth], *reversed(attributes)
        if depth == 0 and step.opname != "LOAD_ATTR":
            break
        attributes += names if depth == 0 else ()
        depth -= pushed
    return ()


@functools.lru_cache(1024)
def _writes(code: CodeType) -> dict[int, list[Target | None]]:
    """By line, the objects that may be changed. None is a variable of an enclosing function."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    writes: dict[Any, list[Target | None]] = {}
    for index, step in enumerate(steps):
        if step.opname in _DEPTHS:
            target: Target | None = _object_at(steps[:index], _DEPTHS[step.opname])
        elif step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            target = ()
        elif step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars:
            target = None
        elif step.opname == "BINARY_OP" and step.argrepr.endswith("=") and "STORE_FAST" in steps[index + 1].opname:
            name = steps[index + 1].argval
            target = (name if isinstance(name, str) else name[0],)
        else:
            continue
        writes.setdefault(step.positions and step.positions.lineno, []).append(target)
    return writes


def is_heedfuls(module_name: str) -> bool:
    """Its operations and layers launch kernels, which no recording can follow. The tools' models are like a user's."""
    return f"{module_name}.".startswith("heedful.") and not module_name.startswith("heedful._tools.")


def _home(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def place_in(frame: FrameType | None, line: int | None = None) -> str:
    """Of the innermost code of the model's own, from this frame outwards."""
    while frame is not None and _home(frame).startswith(PLUMBING):
        frame = frame.f_back
    if frame is None:
        return "it"
    return f"{frame.f_code.co_qualname} ({os.path.basename(frame.f_code.co_filename)}:{line or frame.f_lineno})"


def followed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For heedful's own code, when it goes back to the model's."""
    watch = THREAD.recorder.watch
    with watch.switched(True):
        sys._getframe().f_trace = _no_interest
        return function(*args, **kwargs)


def _no_interest(frame: FrameType, event: str, argument: Any) -> None:
    """A frame that has a trace function is followed, and so are those that it calls."""
    return _no_interest  # type: ignore[return-value]


class Watch:
    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.reads = module, Reads()
        self.arguments: list[Any] = []  # lists and dicts that stand for the caller's
        self._keywords: list[dict[str, Any]] = []  # each call has a new one

    @contextlib.contextmanager
    def switched(self, is_on: bool) -> Iterator[None]:
        before = sys.gettrace(), sys.getprofile()
        sys.settrace(self._on_call if is_on else None)
        sys.setprofile(self._on_c_call if is_on else None)
        try:
            yield
        finally:
            sys.settrace(before[0])
            sys.setprofile(before[1])

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_back is None or frame.f_back.f_trace is None:
            return None
        home, code = _home(frame), frame.f_code
        if home in _PASSING_ON:
            frame.f_trace_lines = False
            return _no_interest
        if f"{home}.".startswith(_TRUSTED) or THREAD.recorder.may_ignore(frame):
            return None
        if is_heedfuls(home) or home.partition(".")[0] == "logging":
            raise Unrecordable(f"calls `{home}.{code.co_name}`")
        is_new = code not in self.reads.globals
        self.reads.add(code, frame.f_globals)
        if is_new and not is_a_librarys(home):
            self._check_before_running(code)
        if code.co_flags & inspect.CO_VARKEYWORDS and not code.co_flags & inspect.CO_GENERATOR:
            self._keywords.append(frame.f_locals[inspect.getargs(code).varkw])  # type: ignore[index]
        frame.f_trace_lines = bool(_writes(code))
        return self._on_line

    def _check_before_running(self, code: CodeType) -> None:
        """Python reports no call that a partial makes, nor that of a slot or of NumPy's random functions."""
        if name := next((name for name in code.co_names if name in _WRITING_SLOTS), None):
            raise Unrecordable(f"calls `{name}`, which may have a side effect")
        if (walk := self._walk()).unwatchable:
            raise Unrecordable(f"reads a {walk.unwatchable}, which can change unseen")
        for partial in walk.partials:
            if isinstance(partial.func, BuiltinFunctionType | MethodDescriptorType):
                self._check_builtin(partial.func)

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        for target in _writes(frame.f_code).get(frame.f_lineno, ()) if event == "line" else ():
            if target is None:
                is_lasting = frame.f_code in self._walk().closures
            else:
                scope = frame.f_locals if target and target[0] in frame.f_locals else frame.f_globals
                is_known = target and target[0] in scope
                is_lasting = not is_known or self._lasts(functools.reduce(getattr, target[1:], scope[target[0]]))
            if is_lasting:
                raise Unrecordable("has a side effect")
        return self._on_line

    def _walk(self) -> Walk:
        with private.without_function_modes():
            return Walk(self.module, self.reads)

    def _lasts(self, value: Any) -> bool:
        """Whether it was there before the call. Tensors are the recorder's affair, but for their attributes."""
        if any(value is each for each in self.arguments):
            return True
        if isinstance(value, int | float | str | tuple) or any(value is each for each in self._keywords):
            return False
        return not THREAD.recorder.is_its_own(value) and self._walk().has_found(value)

    def _on_c_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and frame.f_trace == self._on_line:
            self._check_builtin(function)

    def _check_builtin(self, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        if isinstance(owner, _CONTAINERS):
            is_pure = name in _READING.split() or not self._lasts(owner)
        elif is_pure := isinstance(owner, contextvars.ContextVar):  # the recording has a copy of the context
            self.reads.variables += () if owner in self.reads.variables else (owner,)
        elif isinstance(owner, str | tuple | int | float | frozenset | type | torch.Tensor | torch.dtype):
            is_pure = True
        else:
            home = owner.__name__ if isinstance(owner, ModuleType) else getattr(function, "__module__", None) or ""
            is_pure = home.partition(".")[0] in _PURE_MODULES and name not in _IMPURE_BUILTINS.split()
            is_pure &= not name.startswith(("set_", "_set_"))
            is_question = home.startswith("torch") and name.lstrip("_").startswith(("get_", "is_"))
            if is_question and name not in _SETTLED.split():
                raise Unrecordable(f"calls `{name}`, whose answer can change unseen")
        if not is_pure:
            raise Unrecordable(f"calls `{name}`, which may have a side effect")
