"""All that heedful takes from PyTorch's private API. A test names whichever of these a new release lacks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import guards
from torch._C._functorch import TransformType
from torch._C._profiler import _EventType
from torch._functorch import config as partitioner
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules
from torch.nn.modules.dropout import _DropoutNd
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _pytree
from torch.utils._device import DeviceContext

SDPA = torch._C._nn.scaled_dot_product_attention  # the function itself, even if a program has put heedful in its place
LINEAR = torch._C._nn.linear
LIBRARY_FILE = torch._C.__file__
TRACING_TENSORS = FakeTensor, FunctionalTensor
DefaultDevice, Dropout, EventType = DeviceContext, _DropoutNd, _EventType
tree_map, tree_map_only, tree_leaves = _pytree.tree_map, _pytree.tree_map_only, _pytree.tree_leaves
dict_version = guards.dict_version  # it changes with every change to a dict that was not empty
tree_flatten_with_path, keystr = _pytree.tree_flatten_with_path, _pytree.keystr

# What PyTorch is doing at the moment
is_jit_tracing = torch._C._is_tracing
is_profiling = torch._C._autograd._profiler_enabled
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
are_transforms_active = torch._C._are_functorch_transforms_active
dispatch_mode_count = torch._C._len_torch_dispatch_stack
function_mode_count, function_modes = torch._C._len_torch_function_stack, _get_current_function_mode_stack
GRAD, FUNCTIONALIZE = TransformType.Grad, TransformType.Functionalize


def active_transforms() -> set[TransformType]:
    return {layer.key() for layer in torch._C._functorch.get_interpreter_stack() or ()}


def count_jvp_levels() -> int:
    return sum(layer.key() == TransformType.Jvp for layer in torch._C._functorch.get_interpreter_stack() or ())


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def has_tangent(tensor: Tensor) -> bool:
    """Inside a dual level. The public function takes three times as long."""
    return torch._unpack_dual(tensor, forward_ad._current_level)[1] is not None


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_inside_function() -> bool:
    """In the forward pass of an autograd.Function, such as a reentrant checkpoint."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def saved_tensor_hooks() -> Any:
    """The innermost pair, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def partitioner_may_recompute(graph_meta: Mapping[str, Any]) -> bool:
    return (
        partitioner.activation_memory_budget < 1
        or partitioner.aggressive_recomputation
        or not partitioner.ban_recompute_not_in_allowlist
        or "_region_activation_memory_budget" in graph_meta.get("custom", {})
    )


def bare_apply(function: Any) -> Callable[..., Any]:
    """A Function's `apply`, without the Python around it that serves torch.func."""
    return super(torch.autograd.Function, function).apply


# Tensors
dispatch_keys = torch._C._dispatch_keys
is_zero_tensor = Tensor._is_zerotensor
is_grad_wrapper, is_wrapper = torch._C._functorch.is_gradtrackingtensor, torch._C._functorch.is_functorch_wrapped_tensor
unwrapped, unwrap_if_dead = torch._C._functorch.get_unwrapped, torch._C._functorch.unwrap_if_dead


def dispatch_key_bits(name: str) -> int:
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr()


def version_of(tensor: Tensor) -> int:
    """It rises with every change in place that autograd sees."""
    return tensor._version


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Given tensors, it tells whether they have these ones' types, dtypes, devices, shapes and strides. It may also
    say no in another autograd mode."""
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def materialized(causal_bias: Any, device: torch.device) -> Tensor:
    return causal_bias._materialize(device)


# Modules
LOAD_OWN_STATE = nn.Module._load_from_state_dict.__name__


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def pre_hooks_of(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_pre_hooks


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Callable[..., Any]], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def hooks_of(module: nn.Module) -> Iterable[Callable[..., Any]]:
    """Those on its output, with the ones that every module has."""
    return *module._forward_hooks.values(), *all_modules._global_forward_hooks.values()


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(
        all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks or all_modules._global_backward_hooks
    )


def twin_without_hooks(module: nn.Module, kind: type, children: dict[str, Any], parameters: dict[str, Any]) -> Any:
    """Of that class, with the module's attributes, these children and parameters, and no hooks on its output."""
    twin: Any = object.__new__(kind)
    vars(twin).update(
        vars(module), _modules=children, _parameters=parameters, _forward_hooks=type(module._forward_hooks)()
    )
    return twin


def has_packed_projections(attention: nn.MultiheadAttention) -> bool:
    return attention._qkv_same_embed_dim
