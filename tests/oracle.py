"""The dense formula of attention, written apart from the product, and the accuracy rule."""

import math

import torch

import heedful

BACKENDS = ["cpu", "reference", "jax-cpu", "jax-xla", "triton"]
NUMPY_BACKENDS = None, "cpu", "reference"
slack = {None: 1}  # a factor on the accuracy rule, by result; only the fuzz sets one
DIFFERENTIABLE = ("bias", "scale", "sinks", "log_decay")


def formula(q, k, v, *, mask=None, key_mask=None, bias=None, causal=False, window=None, q_offset=None, scale=None,
            softcap=None, alibi=None, sinks=None, dropout=0.0, kept=None):  # fmt: skip
    """(out, lse) in the inputs' own dtype, heads first."""
    heads, queries, keys = q.shape[-3], q.shape[-2], k.shape[-2]
    k, v = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = q @ k.mT * (scale.to(q.dtype).reshape(-1, 1, 1) if torch.is_tensor(scale) else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    offset = torch.as_tensor(keys - queries if q_offset is None else q_offset)[..., None, None, None]
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - offset
    if alibi is not None:
        scores = scores - (alibi.double()[..., None, None] * ahead.abs()).to(q.dtype)
    if bias is not None:
        scores = scores + bias.to(q.dtype)

    left, right = window or (None, None)
    hidden = scores == -math.inf
    for condition in (
        None if mask is None else ~mask,
        None if key_mask is None else (key_mask == 0)[..., None, None, :],
        ahead > 0 if causal else None,
        None if left is None else ahead < -left,
        None if right is None else ahead > right,
    ):
        hidden = hidden if condition is None else hidden | condition
    extra = torch.full((heads,), -math.inf) if sinks is None else sinks
    extra = extra.to(q.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
    logits = torch.cat([scores.masked_fill(hidden, -math.inf), extra], -1)
    empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    weights = logits.softmax(-1).masked_fill(empty, 0)[..., :-1]
    if dropout:
        weights = weights * kept / (1 - dropout) if dropout < 1 else weights * 0
    peak = logits.amax(-1, keepdim=True).detach()
    lse = peak + (logits - peak).exp().sum(-1, keepdim=True).log()
    return weights @ v, lse.masked_fill(empty, -math.inf)[..., 0]


def kept_weights(shape, dropout, seed):
    """The dropout mask for weights of this shape, as the reference draws it."""
    *rows, keys = shape
    q, k = torch.zeros(*rows, 1), torch.zeros(*rows[:-1], keys, 1)
    return heedful.attention_weights(q, k, dropout=dropout, seed=seed) > 0


def results(function, q, k, v, options, dtype=None, trained=DIFFERENTIABLE):
    """out, lse and the gradients of a fixed random function of both, by name."""
    inputs = {"q": q, "k": k, "v": v} | {name: options[name] for name in trained if torch.is_tensor(options.get(name))}
    inputs = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in inputs.items()}
    out, lse = function(**(options | inputs))
    generator = torch.Generator().manual_seed(1)
    outputs = [x for x in (out, lse) if x is not None]
    # Exact in every dtype, so that all of them differentiate the same function.
    upstream = [(torch.randint(-16, 17, x.shape, generator=generator) / 8).to(x.dtype) for x in outputs]
    gradients = torch.autograd.grad(outputs, list(inputs.values()), upstream, materialize_grads=True)
    return {"out": out, "lse": lse} | {f"d_{name}": x for name, x in zip(inputs, gradients, strict=True)}


def assert_accurate(name, got, exact, naive, dtype):
    """At most twice the error of the formula in the same dtype (gradients: three times), plus a rounding floor."""
    assert got.shape == exact.shape, name
    got, exact, naive = (x.detach().double() for x in (got, exact, naive))
    finite = exact.isfinite()
    assert torch.equal(got[~finite], exact[~finite]), name
    if finite.any():
        size = max(exact[finite].abs().max().item(), 1)
        naive_error = (naive - exact)[finite].nan_to_num(0, 0, 0).abs().max().item()
        roundings = 2 if dtype.itemsize == 2 else 16
        if name in ("d_scale", "d_sinks", "d_bias", "d_log_decay", "d_rpb"):  # sums of many terms that cancel
            roundings *= 8
        elif name in (
            "d_q",
            "d_k",
            "d_extra_keys",
        ):  # from the difference of two dot products, each larger than the result
            roundings *= 4
        allowed = (3 if name.startswith("d_") else 2) * naive_error + roundings * torch.finfo(dtype).eps * size
        allowed *= slack.get(name, slack[None])
        error = (got - exact)[finite].abs().max().item()
        assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def assert_all_accurate(runs, exact, naive, dtype):
    for run in runs:
        assert run["out"].dtype == dtype
        for name, got in run.items():
            if got is not None:
                assert_accurate(name, got, exact[name], naive[name], dtype)


def check(q, k, v, backend=None, layout="bhld", **options):
    """Hold heedful's results to the accuracy rule: with gradients, without them, and from NumPy."""
    with_lse = backend != "native"

    def ours(q, k, v, **options):
        if layout == "blhd":
            q, k, v = (x.swapaxes(-2, -3) for x in (q, k, v))
        found = heedful.attention(q, k, v, **options, layout=layout, return_lse=with_lse, backend=backend)
        out, lse = found if with_lse else (found, None)
        return out.swapaxes(-2, -3) if layout == "blhd" else out, lse

    def dense(q, k, v, seed=None, **options):
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        q, k, v = (x.expand(*batch, *x.shape[-3:]) for x in (q, k, v))
        if options.get("dropout"):
            options["kept"] = kept_weights((*q.shape[:-1], k.shape[-2]), options["dropout"], seed)
        out, lse = formula(q, k, v, **options)
        return out, lse if with_lse else None

    exact, naive = results(dense, q, k, v, options, torch.float64), results(dense, q, k, v, options)
    runs = [results(ours, q, k, v, options)]
    with torch.no_grad():
        runs.append(dict(zip(("out", "lse"), ours(q, k, v, **options), strict=True)))
    arrays = {name: x for name, x in ({"q": q, "k": k, "v": v} | options).items() if torch.is_tensor(x)}
    if with_lse and backend in NUMPY_BACKENDS and all(x.dtype != torch.bfloat16 for x in arrays.values()):
        found = ours(**(options | {name: x.detach().numpy() for name, x in arrays.items()}))
        runs.append({name: torch.from_numpy(x) for name, x in zip(("out", "lse"), found, strict=True)})
    assert_all_accurate(runs, exact, naive, q.dtype)


def qkv(batch=(2,), heads=4, kv_heads=None, queries=70, keys=None, dim=32, value_dim=None, dtype=torch.float32):
    kv_heads, keys = kv_heads or heads, queries if keys is None else keys
    shapes = (heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim or dim)
    return [torch.randn(*batch, *shape).to(dtype) for shape in shapes]
