"""`feature_epsilon`: performer-pytorch's own function, and checkpoints that say which function they are for."""

import copy
import pickle

import performer_pytorch as original
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from heedful.compat import performer as compat

SIZES = {"num_tokens": 30, "max_seq_len": 40, "dim": 32, "depth": 2, "heads": 4, "dim_head": 8, "local_window_size": 8}
REAL = (torch.arange(29) >= torch.tensor([[0], [11], [0]])) & (torch.arange(29) < torch.tensor([[29], [29], [6]]))


def pair(name, *arguments, **options):
    """The original, with heads as sharp as trained ones, and its weights in the stand-in."""
    theirs = getattr(original, name)(*arguments, **options)
    with torch.no_grad():
        for path, weight in theirs.named_parameters():
            weight *= 3 if path.endswith(("to_q.weight", "to_k.weight")) else 1
    ours = getattr(compat, name)(*arguments, **options, feature_epsilon=1e-4)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("mask", [None, REAL], ids=["unmasked", "masked"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"local_attn_heads": (2, 1), "shift_tokens": True},
        {"generalized_attention": True, "cross_attend": True},
        {"generalized_attention": True, "kernel_fn": torch.nn.Softplus()},
        {"no_projection": True, "cross_attend": True, "rotary_position_emb": False, "axial_position_emb": True},
        {"cross_attend": True, "reversible": True},
    ],
    ids="+".join,
)
@torch.no_grad()
def test_the_originals_logits(options, causal, mask):
    models, tokens = pair("PerformerLM", **SIZES, **options, causal=causal), torch.randint(30, (3, 29))
    inputs = {"context": torch.randn(3, 29, 32), "context_mask": mask} if "cross_attend" in options else {}
    assert_close(*(model(tokens, mask=mask, **inputs) for model in models), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_the_originals_gradients_and_its_one_projection(causal):
    layers = pair("SelfAttention", 32, causal, 4, 8, local_heads=1, local_window_size=8, feature_redraw_interval=1)
    x = torch.randn(3, 29, 32, requires_grad=True)
    for _ in range(2):
        outputs = [layer(x, mask=REAL) for layer in layers]
    assert_close(*(torch.autograd.grad(out.sin().sum(), x) for out in outputs), rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert_close(*(layer(x, context_mask=REAL) for layer in layers), rtol=1e-4, atol=1e-4)


def test_the_originals_tokens():
    ours, theirs = pair("PerformerLM", **SIZES, causal=True, local_attn_heads=2)
    prompt, tokens = torch.randint(30, (3, 29)), []
    for model in compat.AutoregressiveWrapper(ours), original.AutoregressiveWrapper(theirs):
        torch.manual_seed(0)
        tokens.append(model.generate(prompt, 14, mask=REAL, repetition_penalty=1.5, repetition_penalty_ctx=1))
    assert torch.equal(*tokens)
    with pytest.raises(ValueError, match="no state can continue"):
        ours(prompt, return_state=True)


def test_a_checkpoint_that_does_not_say_is_refused_before_anything_changes():
    model = compat.AutoregressiveWrapper(compat.PerformerLM(**SIZES))
    theirs, before = original.AutoregressiveWrapper(original.PerformerLM(**SIZES)), copy.deepcopy(model.state_dict())
    for weights in theirs.state_dict(), dict(theirs.named_parameters()):
        with pytest.raises(ValueError, match=r"feature_epsilon=1e-4 if .* feature_epsilon=0 if"):
            model.load_state_dict(weights, strict=False)
        assert_close(model.state_dict(), before, rtol=0, atol=0)
    model.load_state_dict({"net.token_emb.weight": theirs.net.token_emb.weight}, strict=False)
    model.feature_epsilon = 1e-4
    model.load_state_dict(theirs.state_dict())
    tokens = torch.randint(30, (2, 9))
    assert_close(model(tokens), theirs(tokens))


@pytest.mark.parametrize("epsilon", [None, 0, 1e-4])
def test_what_is_saved_says_its_epsilon(epsilon, tmp_path):
    model, tokens = compat.PerformerLM(**SIZES, feature_epsilon=epsilon).eval(), torch.randint(30, (2, 9))
    copies = [compat.PerformerLM(**SIZES).eval() for _ in range(2)]
    copies[0].load_state_dict(model.state_dict())
    safetensors.torch.save_model(model, tmp_path / "weights")
    safetensors.torch.load_model(copies[1], tmp_path / "weights")
    for other in *copies, pickle.loads(pickle.dumps(model)):
        assert other.feature_epsilon == (epsilon or 0)
        assert torch.equal(other(tokens), model(tokens))

    compat.PerformerLM(**SIZES, feature_epsilon=epsilon).load_state_dict(
        {name: x.bfloat16() for name, x in model.state_dict().items()}
    )
    with pytest.raises(ValueError, match=f"saved with feature_epsilon={epsilon or 0}, but"):
        compat.PerformerLM(**SIZES, feature_epsilon=0 if epsilon else 1e-4).load_state_dict(model.state_dict())


def test_the_original_takes_the_weights_back():
    ours, theirs = compat.FastAttention(8, 1030, feature_epsilon=1e-4), original.FastAttention(8, 1030)
    assert tuple(theirs.load_state_dict(ours.state_dict(), strict=False)) == ([], ["saved_feature_epsilon"])
    q, k, v = torch.randn(3, 2, 2, 9, 8)
    assert_close(ours(q, k, v), theirs(q, k, v))
    with pytest.raises(ValueError, match="feature_epsilon must be"):
        compat.FastAttention(8, feature_epsilon=-1)
