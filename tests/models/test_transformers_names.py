"""When a name of Transformers has gone or changed its meaning, only the path that needs it is turned off."""

import copy
import pkgutil
import runpy
from unittest import mock

import pytest
import torch
import transformers as hf
from models.test_continuous_batching import on_heedful, tokens
from tiny_models import ENCODERS, GENERATORS, build, inputs_for
from transformers.generation import continuous_batching

import heedful
import heedful.hf
from heedful._frameworks import transformers as private
from heedful.hf import _pages

NEEDED = [f"transformers{module}.{name}" for module, names in private.NEEDED_NAMES.items() for name in names]


def remove(patch, path):
    owner, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    getattr(owner, name)  # it is there today
    if owner is pkgutil.resolve_name("transformers"):  # a lazy module, which would find the name again
        patch.setattr(owner, name, None)
    else:
        patch.delattr(owner if name in vars(owner) else type(owner), name)


@pytest.mark.parametrize("path", NEEDED)
def test_without_a_name_that_all_paths_need_only_linear_layers_change(path):
    stock = build(GENERATORS["gpt2"])
    model, inputs = copy.deepcopy(stock), inputs_for(stock, batch=2, length=8)
    with pytest.MonkeyPatch.context() as patch:
        remove(patch, path)
        name = path.rpartition(".")[2]
        with pytest.warns(UserWarning, match=name):
            runpy.run_path(heedful.hf.__file__)
        with pytest.raises(RuntimeError, match=name):
            heedful.linearize(model)
        report = heedful.acceleration_report(heedful.accelerate(model))
        assert name in report.left[""]
        assert {type(model.get_submodule(each)).__name__ for each in report.changed} == {"Conv1D", "Linear"}
        assert not heedful.acceleration_report(heedful.restore(copy.deepcopy(model))).changed
    torch.testing.assert_close(model(**inputs).logits, stock(**inputs).logits)


def test_a_config_that_keeps_its_attention_elsewhere_is_noticed(monkeypatch):
    monkeypatch.setattr(private, "IMPLEMENTATION", "_as_it_was_once_called")
    monkeypatch.setattr(private, "_keeps_implementation_as_known", private._keeps_implementation_as_known.__wrapped__)
    assert "_as_it_was_once_called" in private.release_refusal()


@pytest.mark.parametrize("name", ["and_masks", "sliding_window_overlay", "sliding_window_bidirectional_overlay"])
def test_without_a_mask_function_windows_are_dense(name, monkeypatch):
    with pytest.MonkeyPatch.context() as patch:
        remove(patch, f"transformers.masking_utils.{name}")
        codes = private._mask_codes.__wrapped__()
    monkeypatch.setattr(private, "_mask_codes", lambda: codes)
    assert private.window_of(hf.masking_utils.sliding_window_causal_mask_function(5)) is None
    stock = build(GENERATORS["mistral"])
    inputs = inputs_for(stock, batch=2, length=20)
    with torch.no_grad():
        torch.testing.assert_close(on_heedful(stock, "accelerate")(**inputs).logits, stock(**inputs).logits)


def test_without_the_test_for_the_attention_interface_a_model_keeps_its_attention(monkeypatch):
    stock = build(ENCODERS["bert"])
    inputs = inputs_for(stock)
    remove(monkeypatch, "transformers.PreTrainedModel._can_set_attn_implementation")
    fast = on_heedful(stock, "accelerate")
    assert "attention interface" in heedful.acceleration_report(fast).left[""]
    with torch.no_grad():
        torch.testing.assert_close(fast(**inputs)[0], stock(**inputs)[0])


def test_without_its_buckets_t5_is_not_linearized(monkeypatch):
    model = build(GENERATORS["t5"])
    config = model.config.to_dict()
    remove(monkeypatch, "transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket")
    with pytest.raises(RuntimeError, match="_relative_position_bucket"):
        heedful.linearize(model)
    assert model.config.to_dict() == config
    assert not heedful.acceleration_report(model).changed


@pytest.mark.parametrize(
    "name",
    [
        "PagedAttentionCache",
        "PagedAttentionCache.update",
        "ContinuousBatchingManager.switch_to_cb_friendly_attn",
        "input_outputs.PagedAttentionArgs",
    ],
)
def test_continuous_batching_of_another_design_is_not_wrapped(name, monkeypatch):
    monkeypatch.setattr(private, "wrap", wrap := mock.Mock())
    private.wrap_continuous_batching(None, mock.Mock())
    assert wrap.called
    wrap.reset_mock()
    remove(monkeypatch, f"{continuous_batching.__name__}.{name}")
    private.wrap_continuous_batching(None, mock.Mock())
    assert not wrap.called


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["accelerate", "by name"])
@pytest.mark.parametrize("change", ["gone", "laid out differently"])
def test_pages_that_cannot_be_read_are_gathered(change, way, monkeypatch):
    make, read = continuous_batching.PagedAttentionCache.__init__, mock.Mock(wraps=_pages.LayerPages)

    def with_other_pages(cache, *args, **kwargs):
        make(cache, *args, **kwargs)
        views = cache.layer_to_allocator[0]._kv_page_views
        views.update({layer: [x.transpose(1, 3) for x in pair] for layer, pair in views.items()})

    stock = build(GENERATORS["llama"], spread=2.0)
    expected = tokens(stock)
    monkeypatch.setattr(_pages, "LayerPages", read)
    if change == "gone":
        monkeypatch.setattr(private, "_allocator_classes", tuple)
    else:
        monkeypatch.setattr(continuous_batching.PagedAttentionCache, "__init__", with_other_pages)
    assert tokens(on_heedful(stock, way)) == expected
    assert not read.called


@pytest.mark.filterwarnings("ignore")
def test_a_window_that_cannot_be_read_is_not_ignored(monkeypatch):
    stock = build(GENERATORS["mistral"], spread=2.0)
    monkeypatch.setattr(private, "cached_window", lambda cache, layer: None)
    assert tokens(on_heedful(stock, "accelerate")) == tokens(stock)
    options = hf.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1)
    paging = hf.ContinuousBatchingConfig(page_size=4, num_blocks=64, max_batch_tokens=24)
    found = on_heedful(stock, "by name").generate_batch([[5] * 9], options, paging, progress_bar=False)
    assert ["heedful cannot serve" in result.error for result in found.values()] == [True]
