"""Every Transformers type that can be built small gives after `accelerate` what it gave before."""

import copy

import census
import pytest
import torch
from any_model import TYPES, Unbuildable, build, inputs_for
from torch.utils._pytree import tree_leaves

import heedful

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("always_fused")]
# Each has a habit that few others have: top-k keys, a sink for each query, a wrong `is_causal`, its own way to ask for
# weights, a softcap, a bias, or sliding and full layers in turn.
UNUSUAL = [f"causal/{kind}" for kind in ("deepseek_v32", "inkling2_text", "falcon", "gemma2", "mimo_v2_flash")]
UNUSUAL += "other/bridgetower", "seq2seq/t5", "seq2seq/longt5", "masked/modernbert"
POPULAR = "smollm3", "granite", "olmo2", "olmo3", "phi", "opt", "gpt_neox", "cohere", "glm", "starcoder2", "lfm2"
POPULAR += ("gemma4_text",)
FUSED = census.LIST.read_text().split()  # `census.py` writes it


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


GENERATE = generate()


@torch.no_grad()
def outcome(use, model, inputs):
    torch.manual_seed(2)  # some types draw noise or masks even in eval mode
    return numbers(use(model, copy.deepcopy(inputs)))


def working_uses(model, implementation):
    """Whatever works before `accelerate`, with its result."""
    uses = [("right", forward()), ("left", forward()), ("right", unmasked)]
    uses += [("right", forward(output_attentions=True))] * (implementation == "eager")
    uses += [("left", GENERATE), ("left", generate(cache_implementation="static"))] * model.can_generate()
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
    """Return whether all its layers ran fused in the plainest of its uses: generating, or else a padded call."""
    model = build(kind, implementation)
    uses = list(working_uses(model, implementation))
    if not uses:
        raise Unbuildable(f"{kind} takes none of the usual inputs")
    heedful.accelerate(model)
    shares = {}
    for use, inputs, expected in uses:
        found = outcome(use, model, inputs)
        shares[use] = heedful.acceleration_report(model).fused_share
        assert [x.shape for x in found] == [x.shape for x in expected]
        for ours, theirs in zip(found, expected, strict=True):
            largest = theirs.where(theirs.abs() < 1e30, 0).abs().max().item()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * largest)
    return shares.get(GENERATE, next(iter(shares.values()))) == 1


@pytest.mark.one_in(3)
@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_type(kind):
    compare(kind, "eager")


@pytest.mark.one_in(80)
@pytest.mark.parametrize("implementation", [None, "eager"], ids=["default", "eager"])
@pytest.mark.parametrize("kind", TYPES)
def test_a_type(kind, implementation):
    try:
        is_fused = compare(kind, implementation)
    except Unbuildable as reason:
        assert implementation or kind not in FUSED
        pytest.skip(str(reason))
    assert is_fused or implementation or kind not in FUSED


@pytest.mark.one_in(4)
@pytest.mark.parametrize("kind", POPULAR)
def test_a_popular_type_fuses(kind):
    assert compare(f"causal/{kind}", None)
