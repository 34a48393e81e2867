"""The less common arguments of flash-linear-attention's functions."""

import pytest
import torch
from torch.testing import assert_close

from heedful.compat import fla

Q, K, V = torch.randn(3, 2, 9, 2, 4, generator=torch.Generator().manual_seed(0)) / 2
BETA = Q[..., 0].sigmoid()


def test_gates_for_each_value_channel():
    v, beta, gv = torch.randn(2, 9, 4, 3, requires_grad=True), torch.rand(2, 9, 4, 3), -torch.rand(2, 9, 4, 3)
    g, gk, first = -torch.rand(2, 9, 4), -torch.rand(2, 9, 4, 4), torch.randn(2, 4, 4, 3)
    state, outputs = first, []
    for t in range(9):
        q, k = (x[:, t, :, :, None].repeat_interleave(2, 1) for x in (Q, K))
        state = state * (g[:, t, :, None, None] + gk[:, t, :, :, None] + gv[:, t, :, None]).exp()
        state = state + k * (beta[:, t] * (v[:, t] - (k * state).sum(2)))[:, :, None]
        outputs.append((q * state).sum(2) / 2)
    found = fla.fused_recurrent_gated_delta_rule(Q, K, v, g, gk, gv, beta, None, first, True)
    assert_close(found, (torch.stack(outputs, 1), state))
    assert_close(*(torch.autograd.grad(x.sin().sum(), v) for x in (found[1], state)))
    alike = fla.fused_recurrent_delta_rule(Q, K, V, BETA[..., None].expand(V.shape))
    assert_close(alike, fla.chunk_delta_rule(Q, K, V, BETA))


@pytest.mark.parametrize(
    ("function", "gates"),
    [
        (fla.chunk_gdn, (-BETA, BETA)),
        (fla.chunk_kda, (-V.abs(), BETA)),
        (fla.fused_recurrent_kda, (-V.abs(), BETA)),
        (fla.fused_recurrent_gla, (-V.abs(),)),
        (fla.fused_recurrent_simple_gla, (-BETA,)),
    ],
)
def test_the_older_name_of_state_v_first(function, gates):
    first, shared = torch.randn(2, 2, 4, 4), {"output_final_state": True}
    out, state = function(Q, K, V, *gates, initial_state=first.mT, transpose_state_layout=True, **shared)
    assert_close((out, state.mT), function(Q, K, V, *gates, initial_state=first, **shared))


def test_keywords_are_ignored_only_where_fla_ignores_them():
    for function, gates in (fla.chunk_gdn, (-BETA, BETA)), (fla.chunk_delta_rule, (BETA,)), (fla.chunk_simple_gla, ()):
        assert torch.equal(function(Q, K, V, *gates, use_cache=True)[0], function(Q, K, V, *gates)[0])
        with pytest.raises(ValueError, match="does not take head_first"):
            function(Q, K, V, *gates, head_first=True)
    with pytest.raises(ValueError, match="does not take use_cache"):
        fla.fused_recurrent_gla(Q, K, V, use_cache=True)


def test_mixed_dtypes_and_an_output_that_is_given():
    half, out = V.bfloat16(), torch.empty_like(V)
    expected = fla.chunk_gdn(Q, K, half.float(), -BETA, BETA)[0]
    assert_close(fla.chunk_gdn(Q, K, half, -BETA, BETA)[0], expected)
    assert_close(fla.fused_recurrent_gdn(Q, K, half, -BETA, beta=BETA)[0], expected.bfloat16())
    assert fla.fused_recurrent_linear_attn(Q, K, V, out=out)[0] is out
    assert_close(out, torch.einsum("bhij,bjhd->bihd", torch.einsum("bihd,bjhd->bhij", Q, K).tril() / 2, V))


def test_normalized_linear_attention_always_returns_the_keys_sums():
    assert_close(fla.chunk_linear_attn(Q.abs(), K.abs(), V)[1], (None, K.abs().sum(1, keepdim=True)))
