"""The dense formula of linear attention, written apart from the product."""

import math

import torch

import heedful
from oracles.attention import NUMPY_BACKENDS, Expected, results


def log_favor(x, projection):
    x = x * x.shape[-1] ** -0.25
    return x @ projection.mT - x.square().sum(-1, keepdim=True) / 2 - math.log(len(projection)) / 2


def phi(x, feature_map, projection):
    if feature_map == "relu":
        return (x if projection is None else x * x.shape[-1] ** -0.25 @ projection.mT).relu() + 1e-3
    if feature_map == "elu":
        return torch.where(x > 0, x + 1, x.clamp(max=0).exp())
    return x if feature_map == "identity" else feature_map(x)


def formula(q, k, v, *, feature_map="elu", projection=None, causal=False, key_mask=None, log_decay=None,
            normalize=True):  # fmt: skip
    """(out, lse) in the inputs' own dtype, heads first."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    projection = None if projection is None else torch.as_tensor(projection).to(q.dtype)
    i, j = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])
    visible = j <= i if causal else (i >= 0) & (j >= 0)
    real = torch.tensor(True) if key_mask is None else (key_mask != 0)[..., None, :]
    visible, between = visible & real[..., None, :] if key_mask is not None else visible, 0
    if log_decay is not None:
        decays = torch.where(real, log_decay.to(q.dtype).expand(q.shape[:-1]), 0)
        between = torch.where(i > j, decays[..., None], 0).cumsum(-2)
    if feature_map == "favor":
        logits = (log_favor(q, projection)[..., None, :] + log_favor(k, projection)[..., None, :, :]).logsumexp(-1)
        logits = (logits + between).masked_fill(~visible, -math.inf)
        peak = torch.nn.functional.pad(logits.detach(), (0, 1), value=-math.inf).amax(-1, keepdim=True)
        peak = peak.nan_to_num(0, 0, 0)
        weights = (logits - peak).exp()
    else:
        weights = phi(q, feature_map, projection) @ phi(k, feature_map, projection).mT
        weights, peak = (weights * torch.as_tensor(between).exp().to(q.dtype)).masked_fill(~visible, 0), q.new_zeros(())
    total = weights.sum(-1, keepdim=True)
    safe = total.masked_fill(total == 0, 1)
    out = (weights @ v / safe).masked_fill(total == 0, 0) if normalize else weights @ v * peak.exp()
    return out, None if feature_map == "identity" else (safe.log() + peak).masked_fill(total == 0, -math.inf)[..., 0]


def in_pieces(cuts=(), layout="bhld", backend=None):
    """heedful's (out, lse) as a function like `formula`, with the tokens fed in pieces that end at the cuts."""

    def attend(q, k, v, key_mask=None, log_decay=None, **options):
        with_lse, state, outs, lses = options.get("feature_map") != "identity", None, [], []
        for piece in map(slice, (0, *cuts), (*cuts, None)):
            rows = [x[..., piece, :].swapaxes(-2, -3) if layout == "blhd" else x[..., piece, :] for x in (q, k, v)]
            along = {"key_mask": key_mask, "log_decay": log_decay}
            along = {
                name: x if x is None or not cuts or x.shape[-1] != k.shape[-2] else x[..., piece]
                for name, x in along.items()
            }
            extra = {"state": state, "return_state": True} if cuts else {}
            found = heedful.linear_attention(
                *rows, **along, **options, **extra, return_lse=with_lse, layout=layout, backend=backend
            )
            found = found if isinstance(found, tuple) else (found,)
            outs.append(torch.as_tensor(found[0].swapaxes(-2, -3) if layout == "blhd" else found[0]))
            lses.append(torch.as_tensor(found[1]) if with_lse else None)
            state = found[-1]
        return torch.cat(outs, -2), torch.cat(lses, -1) if with_lse else None

    return attend


def _perturbed_projections(options, dtype):
    """exp, and relu near zero, magnify the rounding of W x. With few features, the formula's may be small by luck."""
    if options.get("projection") is None or dtype == torch.float64:
        return []
    projection = torch.as_tensor(options["projection"]).double()
    signs = torch.randint(2, (8, *projection.shape), generator=torch.Generator().manual_seed(3)).double() * 2 - 1
    return [{"projection": x} for x in projection * (1 + 2 * torch.finfo(torch.float32).eps * signs)]


def expected(q, k, v, options):
    return Expected(formula, q, k, v, options, perturbed=_perturbed_projections(options, q.dtype))


def check(q, k, v, backend=None, layout="bhld", cuts=(), **options):
    """Hold heedful's results to the accuracy rule: with gradients, without them, and from NumPy."""
    ours = in_pieces(cuts, layout, backend)
    runs = [results(ours, q, k, v, options)]
    with torch.no_grad():
        runs.append(dict(zip(("out", "lse"), ours(q, k, v, **options), strict=True)))
    if q.dtype != torch.bfloat16 and backend in NUMPY_BACKENDS and not callable(options.get("feature_map")):
        arrays = {name: x.numpy() for name, x in ({"q": q, "k": k, "v": v} | options).items() if torch.is_tensor(x)}
        runs.append(dict(zip(("out", "lse"), ours(**(options | arrays)), strict=True)))
    expected(q, k, v, options).assert_met_by(*runs)


def map_options(name, dim, features=40):
    """The keywords for a named feature map; "projected" is relu with a projection."""
    projection = heedful.random_projection(features, dim) if name in ("favor", "projected") else None
    return {"feature_map": "relu" if name == "projected" else name, "projection": projection}
