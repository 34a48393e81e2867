"""Linear attention, and the random projection of FAVOR+."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heedful._core.arrays import Array
from heedful._core.checks import check_flag, check_sizes, type_name
from heedful._frameworks import Framework, framework_of
from heedful._frameworks.entry import bound
from heedful._ops.dispatch import always_runs_on_cpu, compute
from heedful._ops.linear.fingerprints import for_each_head, with_checked_projection
from heedful._ops.linear.gated import gated_outputs
from heedful._ops.linear.operation import LINEAR
from heedful._ops.linear.options import check_lse, linear_call, state_keys
from heedful._ops.linear.spec import LinearCall, LinearOutputs
from heedful._ops.linear.steps import bound_step

FeatureMap = str | Callable[[Array], Array]


def _call_to_bind(
    framework: Framework, *arrays: Array, return_lse: Any = False, backend: Any = None, **options: Any
) -> LinearCall | None:
    call = linear_call(framework, *arrays, **options)
    check_lse(return_lse, call.feature_map)
    return call if always_runs_on_cpu(framework, LINEAR, call, backend) else None


@bound(LINEAR, _call_to_bind, takes="feature_map projection causal key_mask normalize layout return_lse backend")
def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    feature_map: FeatureMap = "elu",
    projection: Array | None = None,
    causal: bool = False,
    key_mask: Array | None = None,
    log_decay: Array | None = None,
    channel_log_decay: Array | None = None,
    cu_seqlens: Array | None = None,
    normalize: bool = True,
    state: Mapping[str, Array] | None = None,
    return_state: bool = False,
    return_lse: bool = False,
    layout: str = "bhld",
    backend: str | None = None,
) -> Any:
    """Attention through a feature map phi, in time and memory linear in the length::

        w_ij  = phi(q_i) . phi(k_j) * exp(log_decay[j+1] + ... + log_decay[i])
        out_i = sum_j w_ij v_j / sum_j w_ij

    Args:
        q, k, v, key_mask, layout: as in `attention`.
        feature_map: with W = `projection`, m its rows and x' = x * D ** -0.25, phi(x) is
            "favor": exp(W x' - |x'|^2 / 2) / sqrt(m), whose products estimate softmax's exp(q . k / sqrt(D));
            "relu": relu(W x') + 1e-3, or relu(x) + 1e-3 without a projection; "elu": elu(x) + 1; "identity": x;
            or a callable's result, which may change the size of the last axis.
        projection: (m, D), from `random_projection`. It may be a NumPy array with any framework, and gets no gradient.
        causal: keep j <= i. Needs Lq == Lk.
        log_decay: values <= 0 that broadcast to (*batch, H, L). Differentiable; -inf forgets all that came before.
            It counts as 0 at padding. Needs `causal`.
        channel_log_decay: the same for each feature, (*batch, H, L, features), as in gated linear attention.
        cu_seqlens: the boundaries of sequences that are packed into one row. They are the batch axis of a state.
        normalize: divide by the sum of the weights; where that is zero, the output is zeros.
        state: what `return_state` gave for the tokens before these. It is never changed. Needs `causal`, and
            the feature map and projection that made it.
        return_state: also return the state after these tokens, a dict of arrays whose size is fixed.
        return_lse: also return the log of each sum of weights, (*batch, H, Lq). For positive feature maps.
        backend: "cpu", "triton", "xla" or "reference" to force one.

    Returns:
        The output, (*batch, H, Lq, Dv) in the inputs' layout; then `lse` and the state, if they were asked for.
    """
    framework, options = framework_of(q), (feature_map, projection, causal, key_mask, log_decay, normalize)
    is_plain = channel_log_decay is None and cu_seqlens is None
    if is_plain and state is not None and type(return_state) is bool and framework.NAME == "torch":
        step = bound_step(
            framework, q, k, v, state, feature_map=feature_map, projection=projection, causal=causal, key_mask=key_mask,
            log_decay=log_decay, normalize=normalize, layout=layout, return_lse=return_lse, backend=backend,
        )  # fmt: skip
        if step is not None:
            return step if return_state else step[:-1] if return_lse else step[0]
    call = linear_call(framework, q, k, v, *options, state if is_plain or not causal else None, return_state, layout)
    wanted = check_lse(return_lse, feature_map)
    call, fingerprint = with_checked_projection(framework, call, projection, state)
    if is_plain:
        outputs = compute(framework, LINEAR, call, wanted, backend)
    else:
        keys = state_keys(feature_map, projection)
        outputs = gated_outputs(framework, call, channel_log_decay, cu_seqlens, (state, keys), backend)
    return linear_results(framework, outputs, v, feature_map, projection, fingerprint, return_lse, return_state)


def linear_results(
    framework: Framework,
    outputs: LinearOutputs,
    v: Array,
    feature_map: FeatureMap,
    projection: Any,
    fingerprint: Mapping[str, Array],
    with_lse: bool,
    with_state: bool,
) -> Any:
    """The outputs that the caller asked for, in their public form."""
    out, lse, (values, *rows) = outputs.out, outputs.lse, outputs.state
    if callable(feature_map):  # its features may be wider than the inputs
        out = framework.xp.astype(out, framework.autocast(v, v, v)[0].dtype, copy=False)
    results = [out, lse[..., 0]] if with_lse else [out]
    if with_state:
        first, *others = state_keys(feature_map, projection)
        state = {first: values, **{key: rows[index][..., 0, :] for index, key in enumerate(others)}}
        results.append({**state, **{key: for_each_head(framework, x, values) for key, x in fingerprint.items()}})
    return tuple(results) if len(results) > 1 else out


def random_projection(num_features: int, dim: int, *, seed: int = 0, orthogonal: bool = True) -> NDArray[np.float32]:
    """A (num_features, dim) matrix whose rows are each standard normal, as an unbiased FAVOR+ estimate needs.

    With `orthogonal`, the rows within each block of `dim` are orthogonal, which lowers the estimate's variance.
    """
    if num_features is None or dim is None:
        raise TypeError(f"num_features and dim must be positive integers, got {num_features} and {dim}")
    check_sizes(num_features=num_features, dim=dim)
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
        raise TypeError(f"seed must be an integer, got {type_name(seed)}")
    num_features, dim, generator = int(num_features), int(dim), np.random.default_rng(int(seed) % 2**64)
    if not check_flag("orthogonal", orthogonal):
        return generator.standard_normal((num_features, dim)).astype(np.float32)
    bases, triangles = np.linalg.qr(generator.standard_normal((-(-num_features // dim), dim, dim)))
    # QR's own choice of signs favours some directions; with a positive diagonal, all are equally likely.
    bases = bases * np.copysign(1.0, np.diagonal(triangles, axis1=1, axis2=2))[:, None, :]
    lengths = np.sqrt(generator.chisquare(dim, (num_features, 1)))
    return (bases.mT.reshape(-1, dim)[:num_features] * lengths).astype(np.float32)
