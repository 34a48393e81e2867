"""Sampling sorts no vocabulary, and the same seed gives Transformers' own tokens."""

import copy
import functools

import pytest
import torch
import transformers as hf
from tiny_models import SPECIAL, TEXT, build

import heedful

VOCABULARY, STEPS = 5000, 40
IDS = torch.arange(3, 15).view(2, 6)
OPTIONS = {
    "plain": {},
    "top-p": {"top_p": 0.9},
    "narrow": {"top_p": 0.3, "temperature": 0.7},
    "all": {"top_p": 0.8, "top_k": 200, "min_p": 0.02, "repetition_penalty": 1.3, "temperature": 1.2},
    "beams": {"top_p": 0.9, "num_beams": 2},
}


@functools.cache
def models(step):
    """Both give the same logits, from a table. In coarse steps, many tie, as they do in 16 bits."""
    stock = build(lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT | {"vocab_size": VOCABULARY}, **SPECIAL)))
    table, both = (
        (torch.randn(97, VOCABULARY) * 3 / step).round() * step,
        (heedful.accelerate(copy.deepcopy(stock)), stock),
    )

    def look_up(model, args, kwargs, outputs):
        places = kwargs.get("logits_to_keep")
        ids = kwargs["input_ids"][:, places] if torch.is_tensor(places) else kwargs["input_ids"][:, -1:]
        outputs.logits = table[ids % 97]

    for model in both:
        model.register_forward_hook(look_up, with_kwargs=True)
    return both


def sampled(model, **options):
    torch.manual_seed(3)
    found = model.generate(IDS, do_sample=True, max_new_tokens=STEPS, eos_token_id=None, **{"top_k": 0} | options)
    return found, torch.get_rng_state()


@pytest.mark.one_in(2)
@pytest.mark.parametrize("step", [1e-5, 1 / 16, 1])
@pytest.mark.parametrize("name", OPTIONS)
def test_the_tokens_and_the_random_state_are_transformers_own(name, step):
    found, expected = (sampled(model, **OPTIONS[name]) for model in models(step))
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("step", [1e-5, 1 / 16])
def test_top_p_seldom_sorts(step, monkeypatch):
    sorts, sort = [], torch.sort
    monkeypatch.setattr(torch, "sort", lambda *args, **kwargs: (sorts.append(1), sort(*args, **kwargs))[1])
    sampled(models(step)[0], top_p=0.9)
    assert len(sorts) < STEPS / 4
    sampled(models(step)[1], top_p=0.9)
    assert len(sorts) >= STEPS


@pytest.mark.parametrize("step", [1e-5, 1])
def test_returned_scores_and_a_users_processor_see_what_they_saw(step):
    def seen_by(model):
        seen = []
        processors = [hf.TopPLogitsWarper(0.7), lambda ids, scores: (seen.append(scores), scores)[1]]
        sampled(model, logits_processor=hf.LogitsProcessorList(processors))
        return *seen, *sampled(model, top_p=0.9, output_scores=True, return_dict_in_generate=True)[0].scores

    found, expected = map(seen_by, models(step))
    assert {type(x) for x in found} == {torch.Tensor}
    assert all(torch.equal(*each) for each in zip(found, expected, strict=True))


@pytest.mark.parametrize("step", [1e-5, 1])
@pytest.mark.parametrize("options", [{"top_p": 0.8, "top_k": 0}, {"top_p": 0.9, "top_k": 40, "temperature": 0.8}])
def test_continuous_batching(options, step):
    def run(model):
        config = hf.GenerationConfig(do_sample=True, max_new_tokens=STEPS, eos_token_id=-1, **options)
        paging = hf.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16, seed=3, return_logprobs=step == 1)
        (result,) = model.generate_batch([[5, 6, 7]], config, paging).values()
        return result.generated_tokens, result.logprobs

    found, expected = map(run, models(step))
    assert found == expected
    assert len(set(found[0])) > 10
