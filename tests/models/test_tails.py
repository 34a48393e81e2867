"""In a step of `generate`, the final norm and the output head run in the layers' launch, and no one can tell."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from generating import NEW_TOKENS, assert_same_generation, generated, pair, prompt_for

import heedful
from heedful._models.running import stack

pytestmark = pytest.mark.usefixtures("poisoned_memory", "always_fused")


@pytest.fixture
def depths(monkeypatch):
    """How many modules each launch has run."""
    ran, image_of = [], stack.stack_image
    monkeypatch.setattr(stack, "stack_image", lambda calls, *rest: (ran.append(len(calls)), image_of(calls, *rest))[1])
    return ran


def compare(stock, fast, **options):
    inputs = prompt_for(stock)
    found, expected = generated(fast, inputs, **options), generated(stock, inputs, **options)
    assert_same_generation(found, expected)
    assert torch._C._len_torch_dispatch_stack() == 0
    return found, expected


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize(
    "again", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["", "copy", "pickle"]
)
def test_a_step_is_one_launch(name, again, depths):
    stock, fast = pair(name)
    compare(stock, again(fast))
    layers = stock.config.num_hidden_layers
    assert depths == [layers] + [layers + 2] * (NEW_TOKENS - 1)


def test_the_head_has_the_same_bits_in_int8_wherever_it_runs(depths):
    fast = pair("llama", quantize="int8")[1]
    inputs = prompt_for(fast)
    out = generated(fast, inputs, output_hidden_states=True)
    assert depths[-1] == fast.config.num_hidden_layers + 2
    with torch.no_grad():
        assert torch.equal(out.logits[-1], fast.lm_head(out.hidden_states[-1][-1])[:, 0])


def test_hidden_states_are_plain_and_right():
    found, expected = compare(*pair("llama"), output_hidden_states=True)
    assert {type(x) for step in found.hidden_states for x in step} == {torch.Tensor}
    torch.testing.assert_close(found.hidden_states[1:], expected.hidden_states[1:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["model", "model.norm", "lm_head"])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_sees_only_plain_tensors(name, register):
    seen, models = set(), pair("llama")
    compare(*models)

    def hook(module, args, out=()):
        seen.update(type(x) for x in (*args, *([out] if torch.is_tensor(out) else out[:1])))

    getattr(models[1].get_submodule(name), register)(hook)
    compare(*models)
    assert seen <= {torch.Tensor}
    assert seen or name == "model"


EDITS = {
    "the norm's epsilon": lambda model: setattr(model.model.norm, "variance_epsilon", 0.5),
    "the norm's weight": lambda model: model.model.norm.weight.data.mul_(-2),
    "the head's data": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.flip(0)),
    "a bias": lambda model: setattr(
        model.lm_head, "bias", torch.nn.Parameter(torch.linspace(0, 3, len(model.lm_head.weight)))
    ),
    "no norm": lambda model: setattr(model.model, "norm", torch.nn.Identity()),
    "another head": lambda model: setattr(model, "lm_head", torch.nn.Sequential(model.lm_head, torch.nn.Tanh())),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_takes_effect(edit):
    models = pair("llama")
    compare(*models)
    for model in models:
        EDITS[edit](model)
    compare(*models)


def test_a_forward_of_the_users_own_gets_computed_states(depths):
    stock, fast = pair("llama")
    seen, inner = set(), fast.model.forward

    def forward(*args, **kwargs):
        out = inner(*args, **kwargs)
        seen.add(type(out[0]))
        return out

    fast.model.forward = forward
    compare(stock, fast)
    assert (seen, set(depths)) == ({torch.Tensor}, {stock.config.num_hidden_layers})


def test_nothing_holds_the_head_afterwards():
    stock, fast = pair("llama")
    compare(stock, fast)
    weight = weakref.ref(fast.lm_head.weight.untyped_storage())
    del fast
    gc.collect()
    assert weight() is None


def test_restore_gives_them_their_classes_back():
    stock, fast = pair("gpt2")
    compare(stock, fast)
    heedful.restore(fast)
    assert all(type(a) is type(b) for a, b in zip(fast.modules(), stock.modules(), strict=True))
