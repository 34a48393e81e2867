"""The delta rule's recurrence in float64, and holding heedful to it."""

import torch

import heedful
from oracles.attention import assert_accurate


def recurrence(q, k, v, beta, log_decay=None, channel_log_decay=None, state=None, key_mask=None, scale=None,
               normalize_qk=False, erases=True):  # fmt: skip
    """(out, state), a token at a time. Half precision is widened, as a sum must be."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k = (x.to(wide).repeat_interleave(v.shape[-3] // x.shape[-3], -3) for x in (q, k))
    if normalize_qk:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    decay = torch.zeros_like(k) + (0 if log_decay is None else log_decay[..., None])
    decay = decay + (0 if channel_log_decay is None else channel_log_decay)
    state, outputs = k.new_zeros(*v.shape[:-2], k.shape[-1], v.shape[-1]) + (0 if state is None else state), []
    for t in range(v.shape[-2]):
        new, key = state * decay[..., t, :, None].exp(), k[..., t, :, None]
        error = v[..., t, None, :] - erases * (key * new).sum(-2, keepdim=True)
        new = new + beta.expand(v.shape[:-1])[..., t, None, None] * key * error
        state = new if key_mask is None else torch.where(key_mask[..., t, None, None, None], new, state)
        outputs.append((q[..., t, :, None] * state).sum(-2) * (q.shape[-1] ** -0.5 if scale is None else scale))
    return (torch.stack(outputs, -2) if outputs else v * 1).to(dtype), state


def inputs(length=70, dim=20, value_dim=37, decay="both", harshness=0.2, batch=(2,), with_state=True):
    found = {
        "q": torch.randn(*batch, 2, length, dim),
        "k": torch.nn.functional.normalize(torch.randn(*batch, 2, length, dim), dim=-1),
        "v": torch.randn(*batch, 4, length, value_dim),
        "beta": 2 * torch.rand(*batch, 4, length),
        "log_decay": -harshness * torch.rand(*batch, 4, length),
        "channel_log_decay": -harshness * torch.rand(*batch, 4, length, dim),
        "state": torch.randn(*batch, 4, dim, value_dim),
    }
    left_out = {"none": "log_decay channel_log_decay", "token": "channel_log_decay", "channel": "log_decay", "both": ""}
    return {name: x for name, x in found.items() if name not in left_out[decay].split() + ["state"] * (not with_state)}


def ours(path, state=None, **arguments):
    state = None if state is None else {"delta_values": state}
    out, state = heedful.delta_attention(**arguments, state=state, return_state=True, backend=path)
    return out, state["delta_values"]


def results(function, given, dtype=None, **options):
    given = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in given.items()}
    outputs, generator = function(**given, **options), torch.Generator().manual_seed(1)
    upstream = [(torch.randint(-8, 9, x.shape, generator=generator) / 8).to(x.dtype) for x in outputs]
    gradients = torch.autograd.grad(outputs, list(given.values()), upstream, materialize_grads=True)
    return dict(zip(("out", "state", *(f"d_{name}" for name in given)), (*outputs, *gradients), strict=True))


def check(path, given, dense=recurrence, run=ours, **options):
    found = results(lambda **arguments: run(path, **arguments), given, **options)
    exact, naive = results(dense, given, torch.float64, **options), results(dense, given, **options)
    for name, got in found.items():
        assert_accurate(name, got, exact[name], naive[name], given["q"].dtype)
