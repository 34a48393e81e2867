"""Packed models, as `stored/write_v3.py` saved them, still open; and packing them again gives the same bytes."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from stored.write_v3 import MODELS, TOKENS

from heedful.hf import HeedfulConfig

V3 = Path(__file__).parents[1] / "stored" / "v3"
pytestmark = pytest.mark.usefixtures("without_gradients")


def assert_as_saved(model, folder):
    """Each instruction set rounds the activations in its own way."""
    expected = torch.load(folder / "logits.pt")
    assert (model(TOKENS).logits - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("name", MODELS)
def test_a_packed_checkpoint(name, quantize, tmp_path):
    folder, options = (
        V3 / f"{name}_{quantize}",
        {"quantization_config": HeedfulConfig(quantize), "dtype": torch.float32},
    )
    assert_as_saved(hf.AutoModelForCausalLM.from_pretrained(folder), folder)
    hf.AutoModelForCausalLM.from_pretrained(V3 / f"{name}_floats", **options).save_pretrained(tmp_path)
    torch.testing.assert_close(*(load_file(x / "model.safetensors") for x in (tmp_path, folder)), rtol=0, atol=0)


def test_a_cache_in_int8():
    model = hf.AutoModelForCausalLM.from_pretrained(V3 / "llama_floats", dtype=torch.float32)
    (found,), (expected,) = (
        torch.load(V3 / "int8_cache.pt", weights_only=False).layers,
        model(TOKENS.repeat(1, 9)).past_key_values.layers,
    )
    for mine, exact in (found.keys, expected.keys), (found.values, expected.values):
        assert 0 < (mine - exact).norm() < 0.015 * exact.norm()


def test_a_pickled_packed_model():
    assert_as_saved(torch.load(V3 / "gpt_oss_int4/whole.pt", weights_only=False), V3 / "gpt_oss_int4")
