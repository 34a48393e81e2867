"""Fitting one layer's feature maps to its own softmax attention.

The maps start as a vector quantisation: the keys fall into clusters, and a query weighs each cluster as it would a key
at its centre. That already merges with the near keys by their true log-sum-exp. Adam then lowers the output's error.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._models.linearizing import fitted
from heedful._models.linearizing.fitted import Maps, Split
from heedful._models.linearizing.near_and_far import Rule
from heedful._ops.transformer.spec import FeatureMaps

_MOST_KEYS, _CLUSTERING_ROUNDS, _SHARPNESS = 4096, 4, 10.0
_FIRST_RATE = 1 / 256  # of the decay
_WEIGHT_STEP, _BIAS_STEP, _WARMING_STEPS = 0.012, 0.1, 4
_FACTORS, _SHIFTS = (1.0, 0.5, 0.0), range(-14, 10, 2)
_TINY = 1e-12


class Example(NamedTuple):
    rule: Rule
    split: Split
    exact: Tensor
    real: Tensor  # (batch, length)

    def squares(self, x: Tensor) -> Tensor:
        """For each head, over the real tokens."""
        return x.where(self.real[..., None, None], 0).square().sum((0, 1, 3))

    def errors(self, maps: Maps) -> Tensor:
        return self.squares(fitted.joined(self.split, fitted.far_parts(self.rule, maps, self.split)[0]) - self.exact)


def _clusters(keys: Tensor, metric: Tensor, count: int, draw: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Of centred keys: their centres; and the weight and bias whose softmax assigns a key to them."""
    lengths = ((keys @ metric) * keys).sum(-1).clamp(min=_TINY)
    # Outliers draw much attention, so they are likelier to get a cluster of their own.
    chosen = torch.multinomial(lengths.cpu(), count, count > keys.shape[1], generator=draw).to(keys.device)
    centres = keys.take_along_dim(chosen[..., None], 1)
    for _ in range(_CLUSTERING_ROUNDS + 1):
        weight = metric @ centres.mT
        bias = -0.5 * (weight * centres.mT).sum(1, keepdim=True)
        members = torch.nn.functional.one_hot(torch.baddbmm(bias, keys, weight).argmax(-1), count).to(keys.dtype)
        centres = (members.mT @ keys + centres) / (members.sum(1)[..., None] + 1)
    sharpness = _SHARPNESS / lengths.mean(1)[:, None, None]
    return centres, sharpness * weight, sharpness * bias


class Transfer:
    """It is shown some examples, and started. It then takes steps, and at last measures its error."""

    def __init__(self, features: int, seed: int, dtype: torch.dtype) -> None:
        self._features, self._draw, self._dtype = features, torch.Generator().manual_seed(seed % 2**63), dtype
        self._keys: list[Tensor] = []
        self._moments: Any = 0  # of the queries and a 1
        self._optimizer: Any = None
        self._steps, self._error, self._size = 0, 0.0, 0.0

    @property
    def has_seen_keys(self) -> bool:
        return bool(self._keys) or self._optimizer is not None

    @property
    def is_started(self) -> bool:
        return self._optimizer is not None

    def see(self, example: Example) -> None:
        q = torch.nn.functional.pad(example.split.q[example.real], (0, 1), value=1).transpose(0, 1).double()
        self._moments = self._moments + q.mT @ q
        keys = example.split.far.k[example.split.far.real]
        self._keys.append(keys[torch.randperm(len(keys), generator=self._draw)[: _MOST_KEYS // 2]])

    def start(self, example: Example) -> None:
        keys, moments = torch.cat(self._keys)[:_MOST_KEYS].transpose(0, 1), self._moments / self._moments[:, -1:, -1:]
        (kv_heads, _, dim), scale, self._keys = keys.shape, example.rule.scale, []
        q_centre, k_centre = (x.to(self._dtype).to(keys.dtype) for x in (moments[:, -1:, :-1], keys.mean(1, True)))
        spread = (moments[:, :-1, :-1] - moments[:, :-1, -1:] @ moments[:, -1:, :-1]).to(keys.dtype)
        metric = spread[:, :dim, :dim].unflatten(0, (kv_heads, -1)).mean(1)  # two keys are near if they score alike
        centres, key_weight, key_bias = _clusters(keys - k_centre, metric, self._features, self._draw)
        scores = scale * (centres + k_centre).repeat_interleave(len(q_centre) // kv_heads, 0).mT
        query_weight = torch.nn.functional.pad(scores, (0, 0, 0, 1), value=-1)
        self._start = FeatureMaps(
            *(q_centre, query_weight, q_centre @ query_weight, k_centre, key_weight, key_bias),
            keys.new_zeros(kv_heads, dim, 1),
            keys.new_full((kv_heads, 1, 1), math.log(_FIRST_RATE)),
        )
        # Each change is learnt in units of its input's size. Those that all the features share have their own.
        variances = spread.diagonal(0, 1, 2)
        variances = torch.cat([variances[:, :dim].mean(1, True).expand(-1, dim), variances[:, dim:] + 1], 1)
        self._query_unit, self._key_unit = (
            (variances[..., None] + _TINY).rsqrt(),
            (keys.var(1).mean(1)[:, None, None].nan_to_num() + 1e-6).rsqrt(),
        )
        self._changes = {name: torch.zeros_like(x) for name, x in self._start._asdict().items() if "centre" not in name}
        self._changes |= {
            "shared_weight": torch.zeros_like(query_weight[..., :1]),
            "lse": torch.zeros_like(q_centre[..., :1]),
        }
        self._changes["shared_bias"] = torch.zeros_like(q_centre[..., :1])
        self._calibrate(example)
        weights, biases = (
            [x.requires_grad_() for name, x in self._changes.items() if name.endswith(("weight", "gate")) == wanted]
            for wanted in (True, False)
        )
        groups = [{"params": weights, "full": _WEIGHT_STEP}, {"params": biases, "full": _BIAS_STEP}]
        self._optimizer = torch.optim.Adam(groups, betas=(0.8, 0.98), eps=_TINY, fused=keys.is_cpu or keys.is_cuda)

    def _calibrate(self, example: Example) -> None:
        """A centre scores less than its keys do on average, and in some heads tells little of their scores.

        So each head tries some shifts of its scores, and some factors for them.
        """
        weight, bias, errors = self._start.query_weight, self._start.query_bias, []
        for factor in _FACTORS:
            maps = self._start._replace(query_weight=factor * weight, query_bias=factor * bias)
            far = fitted.far_parts(example.rule, maps, example.split)[0]
            outputs = (fitted.joined(example.split, [(out, lse + shift) for out, lse in far]) for shift in _SHIFTS)
            errors += [example.squares(out - example.exact) for out in outputs]
        trials = weight.new_tensor(list(itertools.product(_FACTORS, _SHIFTS)))
        factors, shifts = trials[torch.stack(errors).argmin(0)].T[..., None, None]
        self._start = self._start._replace(query_weight=factors * weight, query_bias=factors * bias + shifts)

    def _maps(self) -> Maps:
        start, change = self._start, self._changes
        dim = start.key_centre.shape[-1]
        query_weight = (change["query_weight"] + change["shared_weight"]) * self._query_unit
        query_weight = query_weight + torch.nn.functional.pad(change["lse"], (0, 0, dim, 0))
        return start._replace(
            query_weight=start.query_weight + query_weight,
            query_bias=start.query_bias + change["query_bias"] + 2 * change["shared_bias"],
            key_weight=start.key_weight + change["key_weight"] * self._key_unit,
            key_bias=start.key_bias + change["key_bias"],
            key_gate=change["key_gate"] * self._key_unit,
            log_rate=start.log_rate + change["log_rate"],
        )

    def step(self, example: Example, progress: float) -> None:
        """`progress` goes from 0 to 1 during the fit."""
        self._steps += 1
        for group in self._optimizer.param_groups:
            group["lr"] = group["full"] * min(self._steps / _WARMING_STEPS, 1) * (1 - progress)
        with torch.enable_grad():
            loss = example.errors(self._maps()).sum() / example.squares(example.exact).sum().clamp(min=_TINY)
            loss.backward()
        if not loss.isfinite():
            raise ValueError("the model's attention is NaN or infinite on a sample of data")
        self._optimizer.step()
        self._optimizer.zero_grad()

    def maps(self) -> Maps:
        return FeatureMaps(*(x.detach().to(self._dtype).contiguous() for x in self._maps()))

    def measure(self, example: Example) -> None:
        self._error += float(example.errors(self.maps()).sum())
        self._size += float(example.squares(example.exact).sum())

    @property
    def error(self) -> float | None:
        """The norm of the difference from softmax attention's output, over that of the output."""
        return math.sqrt(self._error / self._size) if self._size else None
