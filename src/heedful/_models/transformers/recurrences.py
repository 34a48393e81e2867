"""heedful's forms of the functions that Transformers' hybrid models call. Each has its original's argument names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from heedful._core.checks import with_rank
from heedful._frameworks import framework_of
from heedful._frameworks.torch.memory import TENSORS
from heedful._ops.delta.api import run_delta
from heedful._ops.delta.spec import SIGNATURE, DeltaCall

_ACTIVATIONS = {None: lambda x: x, "silu": functional.silu, "swish": functional.silu}


def _recur(
    qkv: tuple[Tensor, ...], gates: dict[str, Tensor], state: Tensor | None, **options: Any
) -> tuple[Tensor, Any]:
    """From the models' layout. A decay may be positive, as in their own code."""
    dtype = qkv[0].dtype if qkv[0].dtype == qkv[1].dtype == qkv[2].dtype else torch.float32
    q, k, v = (x.transpose(1, 2).to(dtype) for x in qkv)
    own: dict[str, Any] = {name: with_rank(x.transpose(1, 2), 4, trailing=4 - x.ndim) for name, x in gates.items()}
    call = DeltaCall(q, k, v, **own, state=None if state is None else state.float(), heads_last=True, **options)
    types: dict[str, Any] = {name: TENSORS.type_of(x) for name, x in SIGNATURE.arrays(call).items()}
    SIGNATURE.check("a recurrent layer", call._replace(**types), {})
    return run_delta(framework_of(q), call, "cpu")


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    chunk_size: int = 0,
) -> tuple[Tensor, Any]:
    gates = {"beta": beta, "log_decay" if g.ndim == 3 else "channel_log_decay": g}
    options = {"normalize_qk": bool(use_qk_l2norm_in_kernel), "with_state": bool(output_final_state)}
    out, state = _recur((query, key, value), gates, initial_state, **options)
    return out.to(query.dtype), state


def mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    return_final_states: bool,
) -> Any:
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    steps, x = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit).float(), hidden_states.float()
    first = None if initial_states is None else initial_states.mT
    options = {"scale": 1.0, "erases": False, "with_state": bool(return_final_states)}
    out, last = _recur((C, B, x), {"beta": steps, "log_decay": A.float() * steps}, first, **options)
    if D is not None:
        out = (torch.addcmul if out.requires_grad else Tensor.addcmul_)(out, x, D[..., None].float())
    return (out, last.mT.contiguous()) if return_final_states else out


def _unexpanded(x: Tensor) -> Tensor:
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())] if not x.requires_grad else x


def mamba2_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    z: Tensor | None,
) -> Tensor:
    """The cache holds the kernels' state transposed, so this is three passes of PyTorch's over it."""
    dt, groups = _unexpanded(dt), B.shape[1]
    dt = dt if dt_bias is None else dt + _unexpanded(dt_bias).to(dt.dtype)
    steps, x = (functional.softplus(dt) if dt_softplus else dt).float(), hidden_states.float()
    kept = (state * (steps[..., None] * _unexpanded(A).float()).exp()).reshape(len(x), groups, -1, B.shape[-1])
    new = kept.addcmul_((steps * x).reshape(len(x), groups, -1, 1), B[:, :, None].float())
    state.copy_(new.view(state.shape))
    out = (C[:, :, None].float() @ new.mT).view(x.shape)
    out = out if D is None else torch.addcmul(out, x, D.float())
    return (out if z is None else out * functional.silu(z)).to(hidden_states.dtype)


def short_convolution(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, dilation: int = 1
) -> Tensor:
    """As a picture of one row, whose channels lie last as the projection left them. conv1d would transpose it twice."""
    x = hidden_states.to(weight.dtype)[:, :, None].contiguous(memory_format=torch.channels_last)
    padding = (weight.shape[-1] - 1) * dilation
    out = functional.conv2d(x, weight[:, None, None], bias, 1, (0, padding), (1, dilation), len(weight))
    return _ACTIVATIONS[activation](out[:, :, 0, : x.shape[-1]]).to(hidden_states.dtype)


def short_convolution_step(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    tokens = torch.cat([conv_state, hidden_states], -1).to(weight.dtype)
    conv_state.copy_(tokens[..., -conv_state.shape[-1] :])
    windows = tokens.unfold(-1, weight.shape[-1], 1)[:, :, -hidden_states.shape[-1] :]
    out = (windows.float() * weight.float()[:, None]).sum(-1)
    return _ACTIVATIONS[activation]((out if bias is None else out + bias[:, None]).to(weight.dtype)).to(
        hidden_states.dtype
    )


def _delta_trial(draw: Callable[..., Tensor], channels: tuple[int, ...]) -> dict[str, Any]:
    rows = {name: draw(2, 5, 2, 4) for name in ("query", "key", "value")}
    gates = {"g": -draw(2, 5, 2, *channels).abs(), "beta": draw(2, 5, 2).sigmoid(), "initial_state": draw(2, 2, 4, 4)}
    return rows | gates | {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


def _mamba2_trial(draw: Callable[..., Tensor]) -> dict[str, Any]:
    tokens = {"hidden_states": draw(2, 5, 4, 3), "dt": draw(2, 5, 4), "B": draw(2, 5, 2, 6), "C": draw(2, 5, 2, 6)}
    heads = {"A": -draw(4).abs(), "D": draw(4), "dt_bias": draw(4), "initial_states": draw(2, 4, 3, 6)}
    return tokens | heads | {"chunk_size": 4, "dt_softplus": True, "dt_limit": (0.3, 1.0), "return_final_states": True}


def _mamba2_step_trial(draw: Callable[..., Tensor]) -> dict[str, Any]:
    token = {name: draw(2, 4, 3) for name in ("hidden_states", "dt", "z")} | {"B": draw(2, 2, 6), "C": draw(2, 2, 6)}
    heads = {"A": -draw(4, 1, 1).abs().expand(4, 3, 6), "D": draw(4, 3), "dt_bias": draw(4, 1).expand(4, 3)}
    return token | heads | {"state": draw(2, 4, 3, 6), "dt_softplus": True}


def _convolution_trial(draw: Callable[..., Tensor]) -> dict[str, Any]:
    return {"hidden_states": draw(2, 3, 5), "weight": draw(3, 4), "bias": draw(3), "activation": "silu"}


class Form(NamedTuple):
    run: Callable[..., Any]
    trial: Callable[[Callable[..., Tensor]], dict[str, Any]]  # arguments on which it must agree with the original


_GATED = Form(delta_rule, lambda draw: _delta_trial(draw, ()))
_KIMI = Form(delta_rule, lambda draw: _delta_trial(draw, (4,)))
FORMS = {
    "torch_chunk_gated_delta_rule": _GATED,
    "torch_recurrent_gated_delta_rule": _GATED,
    "chunk_kimi_delta_attention": _KIMI,
    "recurrent_kimi_delta_attention": _KIMI,
    "mamba2_chunk_scan": Form(mamba2_scan, _mamba2_trial),
    "mamba2_selective_state_update": Form(mamba2_step, _mamba2_step_trial),
    "causal_conv1d_fn": Form(short_convolution, _convolution_trial),
    "causal_conv1d_update": Form(
        short_convolution_step, lambda draw: _convolution_trial(draw) | {"conv_state": draw(2, 3, 4)}
    ),
}


def takes_activation(name: Any) -> bool:
    return name is None or (isinstance(name, str) and name in _ACTIVATIONS)
