"""While a CUDA graph is captured, an accelerated model reads no tensor on the host. The capture is simulated."""

import copy
import sys

import pytest
import torch
from tiny_models import ENCODERS, GENERATORS, build, inputs_for
from torch import nn

import heedful
from heedful._gpu import devices

READS = {"all", "any", "nonzero", "equal", "item", "tolist"}


def captured(run, monkeypatch):
    """Its result, and the lines of heedful's model code that call one of the READS."""
    reads = []

    def watch(frame, event, function):
        is_read = event == "c_call" and function.__name__ in READS
        is_torchs = is_read and (isinstance(function.__self__, torch.Tensor) or function is torch.equal)
        if is_torchs and frame.f_globals["__name__"].startswith(("heedful._models", "heedful.hf")):
            reads.append(f"{frame.f_globals['__name__']}:{frame.f_lineno}")

    with monkeypatch.context() as patch:
        patch.setattr(devices, "is_capturing", lambda device: True)
        sys.setprofile(watch)
        try:
            return run(), reads
        finally:
            sys.setprofile(None)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("implementation", ["sdpa", "eager", "heedful"])
@pytest.mark.parametrize("family", ["bert", "modernbert", "t5", "llama", "mistral"])
@torch.no_grad()
def test_a_transformers_model(family, implementation, warm, monkeypatch):
    original = build((GENERATORS | ENCODERS)[family])
    original.set_attn_implementation(implementation)
    fast, inputs = heedful.accelerate(copy.deepcopy(original)), inputs_for(original, "left", batch=2, length=20)
    expected = (fast if warm else original)(**inputs)[0]
    found, reads = captured(lambda: fast(**inputs)[0], monkeypatch)
    assert not reads
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_pytorchs_transformer(monkeypatch):
    original = build(lambda: nn.Transformer(32, 4, 1, 1, 50, dropout=0.0, batch_first=True))
    fast, x = heedful.accelerate(copy.deepcopy(original)), torch.randn(2, 9, 32)
    padding = torch.zeros(2, 9).masked_fill(torch.arange(9) >= torch.tensor([[9], [4]]), -torch.inf)
    masks = {f"{name}_key_padding_mask": padding for name in ("src", "tgt", "memory")}
    masks |= {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(9), "tgt_is_causal": True}
    found, reads = captured(lambda: fast(x, x, **masks), monkeypatch)
    assert not reads
    torch.testing.assert_close(found, original(x, x, **masks), rtol=1e-4, atol=1e-4)
