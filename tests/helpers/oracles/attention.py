"""The dense formula of attention, written apart from the product, and the accuracy rule."""

import contextlib
import functools
import math

import torch

import heedful

BACKENDS = ["cpu", "reference", "jax-cpu", "jax-xla", "triton"]
NUMPY_BACKENDS = None, "cpu", "reference"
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


def _eighths(shape, generator):
    """Exact in every dtype, so that all of them differentiate the same function."""
    return torch.randint(-16, 17, shape, generator=generator) / 8


def _fixed_upstream(*outputs):
    generator = torch.Generator().manual_seed(1)
    return [_eighths(x.shape, generator).to(x.dtype) for x in outputs]


def results(function, q, k, v, options, dtype=None, trained=DIFFERENTIABLE, upstream=_fixed_upstream):
    """out, lse and the gradients of a fixed random function of both, by name."""
    inputs = {"q": q, "k": k, "v": v} | {name: options[name] for name in trained if torch.is_tensor(options.get(name))}
    inputs = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in inputs.items()}
    out, lse = function(**(options | inputs))
    outputs = [x for x in (out, lse) if x is not None]
    gradients = torch.autograd.grad(outputs, list(inputs.values()), upstream(*outputs), materialize_grads=True)
    return {"out": out, "lse": lse} | {f"d_{name}": x for name, x in zip(inputs, gradients, strict=True)}


def largest(x):
    """Of the finite magnitudes."""
    return x.detach().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0.0


def term_sizes(dense, q, k, v, options, trained=DIFFERENTIABLE):
    """How large each result is when its terms do not cancel. Rounding errors are relative to that.

    Terms cancel by chance, which other signs for v and other upstream gradients undo. They also cancel by design: a
    score's gradient has the factor `d_out . v - d_out . out`, which is zero for a query with one key. A gradient for
    `lse` of the size of `d_out . out` brings that term back alone.
    """
    generator = torch.Generator().manual_seed(2)

    def flipped(x):
        return x * (torch.randint(2, x.shape, generator=generator) * 2 - 1)

    def upstream(out, lse=None):
        d_out = _eighths(out.shape, generator).double()
        return [d_out] if lse is None else [d_out, _eighths(lse.shape, generator) + flipped((d_out * out).sum(-1))]

    draws = [results(dense, q, k, flipped(v), options, torch.float64, trained, upstream) for _ in range(8)]
    sizes = {name: max(largest(draw[name]) for draw in draws) for name, x in draws[0].items() if x is not None}
    return sizes | {"lse": 1.0}  # a sum's relative error is its logarithm's absolute error


def assert_accurate(name, got, exact, naive, dtype, terms=0.0):
    """The accuracy rule: twice the error of the formula in the same dtype (gradients: three times), plus a floor.

    The floor is a few roundings of the result, or of the `terms` that cancel in it if those are larger. The sum stops
    at a quarter of the result, so zeros and a flipped sign fail however poor the formula is. Only a result that has
    cancelled to less than half the floor cannot be told from zero. A value beyond the dtype's range may be the
    infinity of its sign.
    """
    assert got.shape == exact.shape, name
    smallest = 2.0**-24 if got.dtype == torch.float16 else torch.finfo(got.dtype).tiny  # the others flush denormals
    greatest = torch.finfo(got.dtype).max
    got, exact, naive = (x.detach().double() for x in (got, exact, naive))
    finite = exact.isfinite()
    assert torch.equal(got[~finite], exact[~finite]), name
    if finite.any():
        size, roundings = largest(exact), 2 if dtype.itemsize == 2 else 16
        if name == "d_log_decay" and exact.shape[-1:] in ((), (1,)) and dtype == torch.float32:
            roundings *= 8  # tokens that share a decay add up the errors of a running sum; see docs/linear.md
        floor = roundings * torch.finfo(dtype).eps * max(size, terms)
        allowed = (3 if name.startswith("d_") else 2) * largest(naive - exact) + floor
        allowed = min(allowed, max(size / 4, floor / 2)) + smallest
        overflows = (got == exact * math.inf) & (exact.abs() > greatest)
        error = (got - exact).masked_fill(overflows, 0)[finite].abs().max().item()
        assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}, largest value {size:.3g}"


class Expected:
    """What a dense formula gives for one call, in float64 and in the inputs' own dtype.

    `perturbed` has options that differ from the call's by rounding. What they change counts as the formula's error.
    """

    def __init__(self, dense, q, k, v, options, trained=DIFFERENTIABLE, with_lse=True, perturbed=()):
        def compared(**arguments):
            out, lse = dense(**arguments)
            return out, lse if with_lse else None

        def run(options, dtype):
            return results(compared, q, k, v, options, dtype, trained)

        self.dtype, self.exact, self.naive = q.dtype, run(options, torch.float64), run(options, None)
        self.term_sizes = functools.cache(lambda: term_sizes(dense, q, k, v, options, trained))
        self.perturbed = functools.cache(lambda: [run(options | changes, torch.float64) for changes in perturbed])

    def assert_met_by(self, *runs):
        for run in runs:
            assert run["out"].dtype == self.dtype
            for name, got in run.items():
                if self.exact[name] is not None:
                    self.assert_accurate(name, got)

    def assert_accurate(self, name, got):
        exact = self.exact[name]
        with contextlib.suppress(AssertionError):  # most results pass without the rest, which takes long to find
            return assert_accurate(name, got, exact, self.naive[name], self.dtype)
        naive = max((run[name] for run in (self.naive, *self.perturbed())), key=lambda x: largest(x - exact))
        assert_accurate(name, got, exact, naive, self.dtype, self.term_sizes()[name])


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
        return formula(q, k, v, **options)

    runs = [results(ours, q, k, v, options)]
    with torch.no_grad():
        runs.append(dict(zip(("out", "lse"), ours(q, k, v, **options), strict=True)))
    arrays = {name: x for name, x in ({"q": q, "k": k, "v": v} | options).items() if torch.is_tensor(x)}
    if with_lse and backend in NUMPY_BACKENDS and all(x.dtype != torch.bfloat16 for x in arrays.values()):
        found = ours(**(options | {name: x.detach().numpy() for name, x in arrays.items()}))
        runs.append({name: torch.from_numpy(x) for name, x in zip(("out", "lse"), found, strict=True)})
    Expected(dense, q, k, v, options, with_lse=with_lse).assert_met_by(*runs)


def qkv(batch=(2,), heads=4, kv_heads=None, queries=70, keys=None, dim=32, value_dim=None, dtype=torch.float32):
    kv_heads, keys = kv_heads or heads, queries if keys is None else keys
    shapes = (heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim or dim)
    return [torch.randn(*batch, *shape).to(dtype) for shape in shapes]
