"""Every Transformers type that can be built small gives after `accelerate` what it gave before."""

import copy

import pytest
import torch
from any_model import TYPES, Unbuildable, build, inputs_for
from torch.utils._pytree import tree_leaves

import heedful

pytestmark = pytest.mark.filterwarnings("ignore")
# Each has a habit that few others have: top-k keys, a sink for each query, a wrong `is_causal`, its own way to ask for
# weights, a softcap, a bias, or sliding and full layers in turn.
UNUSUAL = "deepseek_v32", "inkling2_text", "bridgetower", "falcon", "gemma2", "gpt_oss", "t5", "longt5", "modernbert"


def numbers(output):
    leaves = tree_leaves(dict(output) if isinstance(output, dict) else output)
    return [x for x in leaves if torch.is_tensor(x) and x.is_floating_point() and x.numel()]


def forward(**options):
    return lambda model, inputs: model(**inputs, **options)


def unmasked(model, inputs):
    return model(**{name: x for name, x in inputs.items() if name != "attention_mask"})


def generate(**options):
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1, "disable_compile": True}
    return lambda model, inputs: (
        model.generate(**inputs, **options, pad_token_id=0, output_logits=True, return_dict_in_generate=True).logits
    )


@torch.no_grad()
def outcome(use, model, inputs):
    torch.manual_seed(2)  # some types draw noise or masks even in eval mode
    return numbers(use(model, copy.deepcopy(inputs)))


def working_uses(model, implementation):
    """Whatever works before `accelerate`, with its result."""
    uses = [("right", forward()), ("left", forward()), ("right", unmasked)]
    uses += [("right", forward(output_attentions=True))] * (implementation == "eager")
    uses += [("left", generate()), ("left", generate(cache_implementation="static"))] * model.can_generate()
    for side, use in uses:
        for inputs in inputs_for(model, side):
            try:
                expected = outcome(use, model, inputs)
            except Exception:
                continue
            if expected and not any(x.isnan().any() for x in expected):
                yield use, inputs, expected
                break


def compare(kind, implementation):
    model = build(kind, implementation)
    uses = list(working_uses(model, implementation))
    if not uses:
        raise Unbuildable(f"{kind} takes none of the usual inputs")
    heedful.accelerate(model)
    for use, inputs, expected in uses:
        found = outcome(use, model, inputs)
        assert [x.shape for x in found] == [x.shape for x in expected]
        for ours, theirs in zip(found, expected, strict=True):
            largest = theirs.where(theirs.abs() < 1e30, 0).abs().max().item()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * largest)


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_type(kind):
    compare(kind, "eager")


@pytest.mark.one_in(25)
@pytest.mark.parametrize("implementation", [None, "eager"], ids=["default", "eager"])
@pytest.mark.parametrize("kind", TYPES)
def test_a_type(kind, implementation):
    try:
        compare(kind, implementation)
    except Unbuildable as reason:
        pytest.skip(str(reason))
