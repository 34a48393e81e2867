"""All that heedful takes from PyTorch's private API.

Each name comes with what takes its place in a release that lacks it: public code that is slower, or an answer that
turns off the path which needs the name. `MISSING` lists those names, and a test expects it to be empty.
"""

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules

from heedful._frameworks.torch import trees

LOOKED_UP: list[str] = []
MISSING: list[str] = []


def _find(path: str, instead: Any) -> Any:
    LOOKED_UP.append(path)
    try:
        return pkgutil.resolve_name(f"torch.{path}")
    except (ImportError, AttributeError):
        MISSING.append(path)
        return instead


def _has(*paths: str) -> bool:
    """For values that change, and so are read when they are needed."""
    return all([_find(path, _Nothing) is not _Nothing for path in paths])  # noqa: C419


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *arguments, **keywords: answer


class _Nothing:
    """A class without instances."""


class _ForProfile:
    """What only `heedful.profile` uses. It refuses to run without it."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(f"heedful.profile does not work with PyTorch {torch.__version__}, which lacks {MISSING}")

    def __call__(self, *arguments: Any) -> Any:
        return self.result


# The functions themselves, even if a program has put heedful in their place
SDPA = _find("_C._nn.scaled_dot_product_attention", torch.ops.aten.scaled_dot_product_attention)
LINEAR = _find("_C._nn.linear", torch.ops.aten.linear)
LIBRARY_FILE = torch._C.__file__
TRACING_TENSORS = (
    _find("_subclasses.fake_tensor.FakeTensor", _Nothing),
    _find("_subclasses.functional_tensor.FunctionalTensor", _Nothing),
)
DefaultDevice = _find("utils._device.DeviceContext", _Nothing)
Dropout = _find(
    "nn.modules.dropout._DropoutNd", (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
)
EventType = _find("_C._profiler._EventType", _ForProfile())
tree_map = _find("utils._pytree.tree_map", trees.tree_map)
tree_map_only = _find("utils._pytree.tree_map_only", trees.tree_map_only)
tree_leaves = _find("utils._pytree.tree_leaves", trees.tree_leaves)
tree_flatten_with_path = _find("utils._pytree.tree_flatten_with_path", _ForProfile())
keystr = _find("utils._pytree.keystr", _ForProfile())
# It changes with every change to a dict that was not empty.
dict_version = _find("_C._dynamo.guards.dict_version", lambda table: object())

# What PyTorch is doing at the moment
is_jit_tracing = _find("_C._is_tracing", lambda: isinstance(torch.empty(0, device="cpu").size(0), Tensor))
is_profiling = _find("_C._autograd._profiler_enabled", _always(False))
is_any_autocast_enabled = _find("_C._is_any_autocast_enabled", _always(True))
dispatch_mode_count = _find("_C._len_torch_dispatch_stack", _always(1))
function_mode_count = _find("_C._len_torch_function_stack", _always(1))
function_modes = _find("overrides._get_current_function_mode_stack", _always([None]))
_transforms = _find("_C._functorch.get_interpreter_stack", None)
are_transforms_active = _find("_C._are_functorch_transforms_active", lambda: _transforms is None or bool(_transforms()))
GRAD, FUNCTIONALIZE, _JVP = "Grad", "Functionalize", "Jvp"


def active_transforms() -> list[str]:
    if _transforms is None:  # the combination that the reference alone can serve
        return [GRAD, FUNCTIONALIZE, _JVP, _JVP] if are_transforms_active() else []
    return [layer.key().name for layer in _transforms() or ()]


def count_jvp_levels() -> int:
    return active_transforms().count(_JVP)


_HAS_DUAL_LEVEL = _has("autograd.forward_ad._current_level")
_unpack_dual = _find("_unpack_dual", None)


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0 if _HAS_DUAL_LEVEL else True


def has_tangent(tensor: Tensor) -> bool:
    """Inside a dual level. The public function takes three times as long."""
    if is_batched_gradient(tensor):
        return False
    if _unpack_dual is None or not _HAS_DUAL_LEVEL:
        return forward_ad.unpack_dual(tensor).tangent is not None
    return _unpack_dual(tensor, forward_ad._current_level)[1] is not None


_running_node = _find("_C._current_autograd_node", _always(True))  # with both gone, no call counts towards a redraw
_graph_task_id = _find("_C._current_graph_task_id", lambda: -1 if _running_node() is None else 0)
_takes_tangents = _find("_C._is_fwd_grad_enabled", torch.is_grad_enabled)
_top_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", lambda _: (object(), _Nothing))


def is_in_backward_pass() -> bool:
    return _graph_task_id() != -1


def is_inside_function() -> bool:
    """In the forward pass of an autograd.Function, such as a reentrant checkpoint."""
    return not (_takes_tangents() or torch.is_inference_mode_enabled())


def saved_tensor_hooks() -> Any:
    """The innermost pair, or None."""
    return _top_hooks(True)


_partitioner = _find("_functorch.config", None)
_SETTINGS = "activation_memory_budget", "aggressive_recomputation", "ban_recompute_not_in_allowlist"
_HAS_SETTINGS = _has(*[f"_functorch.config.{name}" for name in _SETTINGS])


def partitioner_may_recompute(graph_meta: Mapping[str, Any]) -> bool:
    return (
        not _HAS_SETTINGS
        or _partitioner.activation_memory_budget < 1
        or _partitioner.aggressive_recomputation
        or not _partitioner.ban_recompute_not_in_allowlist
        or "_region_activation_memory_budget" in graph_meta.get("custom", {})
    )


def bare_apply(function: Any) -> Callable[..., Any]:
    """A Function's `apply`, without the Python around it that serves torch.func."""
    return super(torch.autograd.Function, function).apply


# Tensors
_KEY_NAMES = "CPU CUDA ADInplaceOrView AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA Negative Conjugate ZeroTensor"
# Without these, no tensor is known to be plain memory, and no kernel runs.
HAS_DISPATCH_KEYS = _has(
    "_C._dispatch_keys", "_C.DispatchKeySet.raw_repr", *[f"_C.DispatchKey.{name}" for name in _KEY_NAMES.split()]
)
dispatch_keys: Any = torch._C._dispatch_keys if HAS_DISPATCH_KEYS else _always(SimpleNamespace(raw_repr=_always(-1)))
is_wrapper = _find("_C._functorch.is_functorch_wrapped_tensor", lambda tensor: are_transforms_active())
unwrapped = _find("_C._functorch.get_unwrapped", None)
is_grad_wrapper = _find("_C._functorch.is_gradtrackingtensor", _always(False)) if unwrapped else _always(False)
unwrap_if_dead = _find("_C._functorch.unwrap_if_dead", lambda tensor: tensor)
# What `is_grads_batched` and `vectorize` pass to a backward pass. It takes few kinds of view, and cannot be detached.
is_batched_gradient = _find("_C._functorch.is_legacy_batchedtensor", _always(False))
_HAS_VERSION = _has("Tensor._version")


def dispatch_key_bits(name: str) -> int:
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr() if HAS_DISPATCH_KEYS else 0


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


assert_async = _find("_assert_async", _assert_now)  # it does not wait for the device


def version_of(tensor: Tensor) -> Any:
    """It changes with every change in place that autograd sees."""
    return tensor._version if _HAS_VERSION else object()


# Storages that are marked copy-on-write. Without any of these, no weight can be watched, and none gets a packed copy.
_MISSING_BEFORE = len(MISSING)
is_marked = _find("_C._is_cow_tensor", _always(False))
_lazy_clone, _use_count = _find("_lazy_clone", None), _find("_C._storage_Use_Count", None)
_data_address = _find("_C._data_address", None)  # of its storage
CAN_MARK = len(MISSING) == _MISSING_BEFORE
_swap_memory = _find("UntypedStorage._swap_data_ptr_", None)


def address_to_read(tensor: Tensor) -> int:
    """Unlike `data_ptr`, it leaves the mark."""
    if not is_marked(tensor):
        return tensor.data_ptr()
    return _data_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize


def mark(tensor: Tensor) -> bool:
    """Whether its memory takes the mark."""
    try:
        _lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def has_other_tensors(storage: Any) -> bool:
    """Than one. Its Python object counts too."""
    return _use_count(storage._cdata) > 2


def swap_memory(tensor: Tensor, other: Any) -> None:
    """Give it that storage's memory: for all that view its own, in a release that can."""
    if _swap_memory is None:
        tensor.data = tensor.new_empty(0).set_(other, tensor.storage_offset(), tensor.shape, tensor.stride())
    else:
        _swap_memory(tensor.untyped_storage(), other)


def address_of_record(value: Any) -> int:
    """Of the C++ object behind a tensor or a storage."""
    return getattr(value, "_cdata", 0)


# Recording a layer, and putting off its launch. Without any of these, every layer runs its own code.
_MISSING_BEFORE = len(MISSING)
without_memory = _find("Tensor._make_wrapper_subclass", None)  # a tensor of the given class and shape
NO_TORCH_FUNCTION = _find("_C._disabled_torch_function_impl", None)
without_subclasses = _find("_C.DisableTorchFunctionSubclass", None)
without_function_modes = _find("_C.DisableTorchFunction", None)
push_dispatch_mode = _find("_C._push_on_torch_dispatch_stack", None)
_pop_dispatch_mode, _dispatch_mode_at = (
    _find("_C._pop_torch_dispatch_stack", None),
    _find("_C._get_dispatch_stack_at", None),
)


class DispatchMode(_find("utils._python_dispatch.TorchDispatchMode", _Nothing)):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first operator would import Dynamo, which takes a second


CAN_RECORD = HAS_DISPATCH_KEYS and len(MISSING) == _MISSING_BEFORE


def leave_dispatch_mode(mode: Any) -> None:
    """Whatever has been entered since stays."""
    count = dispatch_mode_count()
    for index in range(count - 1, -1, -1):
        if _dispatch_mode_at(index) is mode:
            for other in [_pop_dispatch_mode(None) for _ in range(index, count)][-2::-1]:
                push_dispatch_mode(other)
            return


_TensorBase = _find("_C.TensorBase", _Nothing)


def as_called(function: Any) -> Any:
    """For `__torch_function__`. It gets what Tensor has under a method's name, even a wrapper that has just run."""
    if type(function) is not FunctionType or function.__globals__.get("__name__", "").startswith("torch."):
        return function
    names = (name for name, value in vars(Tensor).items() if value is function and hasattr(_TensorBase, name))
    return next((getattr(_TensorBase, name) for name in names), function)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | dict(kwargs)
    return [given[x.name] for x in declared if x.alias_info and x.alias_info.is_write and given.get(x.name) is not None]


# Modules. Their own tables are read only by `accelerate`, which leaves a model as it was if it fails.
NAMES_OF_A_CALL = "_call_impl", "_wrapped_call_impl", "_compiled_call_impl"
_HAS_GLOBAL_HOOKS = _has(
    *[f"nn.modules.module._global_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")]
)
_HAS_COMPILED_CALL = _has("nn.Module._compiled_call_impl")


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def is_compiled_in_place(module: nn.Module) -> bool:
    return not _HAS_COMPILED_CALL or module._compiled_call_impl is not None


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def pre_hooks_of(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_pre_hooks


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Callable[..., Any]], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def hooks_of(module: nn.Module) -> Iterable[Callable[..., Any]]:
    """Those on its output, with the ones that every module has."""
    shared = all_modules._global_forward_hooks.values() if _HAS_GLOBAL_HOOKS else [_always(None)]
    return *module._forward_hooks.values(), *shared


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def global_hook_tables() -> list[dict[int, Any]]:
    """Those that apply to every module."""
    kinds = "forward", "forward_pre", "backward", "backward_pre"
    return [getattr(all_modules, f"_global_{kind}_hooks", {0: None}) for kind in kinds]


def has_global_hooks() -> bool:
    return any(global_hook_tables())


def is_called_plainly(module: nn.Module) -> bool:
    """Nothing on the instance comes between a call and its class's `forward`."""
    own = vars(module)
    return not (
        own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own or own.get("_compiled_call_impl")
    )


def tables_of_parts(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers, module._modules


def container_like(container: nn.Module) -> nn.Module:
    """A new one with the same members, as a slice of all of them gives."""
    twin = type(container)()
    twin._modules.update(container._modules)
    return twin


def has_packed_projections(attention: nn.MultiheadAttention) -> bool:
    return attention.in_proj_weight is not None
