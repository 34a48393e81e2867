"""The cases of linear attention, all with FAVOR+."""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as sdpa

from heedful._ops.attention import attention
from heedful._ops.linear import linear_attention, random_projection
from heedful._tools.bench.case import Contender, Workload, imported, normal_tensors, with_gradients
from heedful._tools.diagnose.checks import TOLERANCES

_PEER_CHUNK = 128
_LONGEST_FOR_PERFORMER = 4096  # a call then takes seconds
_LONGEST_WITH_PEERS = 65536  # beyond it they take minutes, or gigabytes


def _features(x: Tensor, projection: Tensor, is_query: bool) -> Tensor:
    """With one maximum for each query and none for the keys: cheap, and enough for unit-normal inputs."""
    x = x * x.shape[-1] ** -0.25
    logits = x @ projection.mT
    return (
        logits - (logits.detach().amax(-1, keepdim=True) if is_query else x.square().sum(-1, keepdim=True) / 2)
    ).exp()


def _in_one_go(q: Tensor, k: Tensor, values: Tensor, projection: Tensor, causal: bool) -> Tensor:
    """The usual form in plain PyTorch: batched products over all chunks, and a running sum of their states."""
    queries, keys = _features(q, projection, is_query=True), _features(k, projection, is_query=False)
    if not causal:
        return queries @ (keys.mT @ values)
    padding = 0, 0, 0, -q.shape[-2] % _PEER_CHUNK
    queries, keys, values = (
        (pad(x, padding) if padding[-1] else x).unflatten(-2, (-1, _PEER_CHUNK)) for x in (queries, keys, values)
    )
    earlier = pad((keys[..., :-1, :, :].mT @ values[..., :-1, :, :]).cumsum(-3), (0, 0, 0, 0, 1, 0))
    return (queries @ earlier + (queries @ keys.mT).tril() @ values).flatten(-3, -2)[..., : q.shape[-2], :]


def _in_a_loop(q: Tensor, k: Tensor, values: Tensor, projection: Tensor, causal: bool) -> Tensor:
    """The fastest that we could make plain PyTorch: each chunk's features stay in the cache."""
    state = q.new_zeros(*k.shape[:2], len(projection), values.shape[-1])
    queries, sums = q.split(_PEER_CHUNK, -2), []
    for chunk_q, chunk_k, chunk_v in zip(queries, k.split(_PEER_CHUNK, -2), values.split(_PEER_CHUNK, -2), strict=True):
        keys = _features(chunk_k, projection, is_query=False)
        if causal:
            readers = _features(chunk_q, projection, is_query=True)
            sums.append(readers @ state + (readers @ keys.mT).tril() @ chunk_v)
        state = state + keys.mT @ chunk_v
    return torch.cat(sums or [_features(chunk, projection, is_query=True) @ state for chunk in queries], -2)


def _chunked(
    sums_of: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, projection: Tensor, causal: bool
) -> Tensor:
    sums = sums_of(q.float(), k.float(), pad(v.float(), (0, 1), value=1.0), projection, causal)
    return (sums[..., :-1] / sums[..., -1:]).to(q.dtype)


def _performer_pytorch(q: Tensor, k: Tensor, v: Tensor, projection: Tensor, causal: bool) -> Callable[[], Tensor]:
    with contextlib.redirect_stdout(io.StringIO()):  # it prints that it has no CUDA kernel
        layer = imported("performer_pytorch").FastAttention(q.shape[-1], len(projection), causal=causal)
    layer.projection_matrix.copy_(projection)
    return lambda: layer(q, k, v)


@dataclass(frozen=True)
class LinearCase:
    shape: tuple[int, int, int, int]  # batch, heads, length, head size
    features: int = 256
    dtype: str = "float32"
    causal: bool = False
    train: bool = False

    @property
    def description(self) -> str:
        details = [f"{self.features} features", self.dtype != "float32" and self.dtype, self.causal and "causal"]
        details.append("forward + backward" if self.train else "forward")
        return f"({','.join(map(str, self.shape))}) " + ", ".join(detail for detail in details if detail)

    def prepare(self, quick: bool) -> Workload:
        batch, heads, length, dim = self.shape
        normal = normal_tensors(self.dtype, self.train)
        q, k, v = (normal(*self.shape) for _ in range(3))
        d_out = normal(*self.shape).detach() if self.train else None
        projection, causal = torch.tensor(random_projection(self.features, dim)), self.causal
        inputs = q, k, v, projection, causal

        def contender(attend: Callable[[], Tensor], same_function: bool) -> Contender:
            return Contender(lambda: with_gradients(attend(), (q, k, v), d_out), same_function=same_function)

        def ours() -> Tensor:
            return linear_attention(q, k, v, feature_map="favor", projection=projection, causal=causal)

        contenders = {"heedful": lambda: contender(ours, True)}
        if length <= _LONGEST_WITH_PEERS:
            contenders["chunked"] = lambda: contender(lambda: _chunked(_in_one_go, *inputs), True)
            contenders["chunked-loop"] = lambda: contender(lambda: _chunked(_in_a_loop, *inputs), True)
            contenders["sdpa"] = lambda: contender(lambda: sdpa(q, k, v, is_causal=causal), False)
            contenders["heedful-exact"] = lambda: contender(lambda: attention(q, k, v, causal=causal), False)
            # Its epsilon changes the results, and its causal training keeps a state for every token.
            if not quick and q.is_cpu and not (causal and self.train) and length <= _LONGEST_FOR_PERFORMER:
                contenders["performer-pytorch"] = lambda: contender(_performer_pytorch(*inputs), False)
        products = 10 if self.train else 4  # two projections, the update and the read; the projection takes no gradient
        return Workload(contenders, products * 2 * self.features * dim * batch * heads * length, TOLERANCES[self.dtype])


@dataclass(frozen=True)
class LinearStepCase:
    shape: tuple[int, int, int, int]  # the length is that of the past
    features: int = 256
    short_past: int = 128

    @property
    def description(self) -> str:
        return f"({','.join(map(str, self.shape))}) {self.features} features, one more token"

    def prepare(self, quick: bool) -> Workload:
        batch, heads, length, dim = self.shape
        normal, projection = normal_tensors("float32", False), torch.from_numpy(random_projection(self.features, dim))
        past, new = [normal(*self.shape) for _ in range(3)], [normal(batch, heads, 1, dim) for _ in range(3)]

        def advance(tokens: list[Tensor], state: dict[str, Tensor] | None) -> tuple[Tensor, dict[str, Tensor]]:
            return linear_attention(
                *tokens, feature_map="favor", projection=projection, causal=True, state=state, return_state=True
            )

        def step_after(count: int) -> Contender:
            state = advance([x[..., :count, :] for x in past], None)[1]
            return Contender(lambda: advance(new, state)[:1], same_function=False)

        contenders = {
            "heedful": lambda: step_after(length),
            f"heedful-after-{self.short_past}": lambda: step_after(self.short_past),
            "sdpa": lambda: Contender(lambda: (sdpa(new[0], past[1], past[2]),), same_function=False),
            "heedful-exact": lambda: Contender(lambda: (attention(new[0], past[1], past[2]),), same_function=False),
        }
        return Workload(contenders, 4 * 2 * self.features * dim * batch * heads, TOLERANCES["float32"])


CASES: dict[str, LinearCase | LinearStepCase] = {
    "linear-1k": LinearCase((1, 8, 1024, 64), causal=True),
    "linear-4k": LinearCase((1, 8, 4096, 64), causal=True),
    "linear-16k": LinearCase((1, 8, 16384, 64), causal=True),
    "linear-256k": LinearCase((1, 8, 262144, 64), causal=True),
    "linear-one-head": LinearCase((1, 1, 32768, 64), causal=True),
    "linear-4k-train": LinearCase((1, 8, 4096, 64), causal=True, train=True),
    "linear-16k-train": LinearCase((1, 8, 16384, 64), causal=True, train=True),
    "linear-4k-full": LinearCase((1, 8, 4096, 64)),
    "linear-step": LinearStepCase((1, 8, 16384, 64)),
}
