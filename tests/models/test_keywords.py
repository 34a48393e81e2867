"""A keyword leaves a layer on the fast path only if the model's own code ignores it."""

import copy
import functools

import pytest
import torch
import transformers as hf
from generating import pair, prompt_for
from tiny_models import ENCODERS, build, inputs_for
from tokenizers import Tokenizer, decoders, models
from transformers.models.llama import modeling_llama

import heedful
from heedful.hf._keywords import keywords_read_by

NAMES = "in_a_constant", "another"


def left(model):
    return " ".join(heedful.acceleration_report(model).left.values())


def renaming(old):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*arguments, **keywords):
            return function(*arguments, new=keywords.pop(old, None), **keywords)

        return wrapper

    return decorate


def callee(x, used_later=None, dropped=None, **keywords):
    return x if used_later is None else keywords.get("by_get"), [keywords[name] for name in NAMES]


class Caller:
    @renaming("renamed")
    def forward(self, x, used=None, unused=None, used_later=None, dropped=None, tested_and_passed=None, **keywords):
        if tested_and_passed is not None:
            x = self.method(x, used, **keywords)
        return callee(x, used_later=used_later, dropped=dropped, tested_and_passed=tested_and_passed, **keywords)

    def method(self, x, other, **keywords):
        return [x + other + keywords["in_a_method"] for _ in range(2)]


def test_each_way_to_read_a_keyword_is_found():
    read = {"used", "used_later", "tested_and_passed", "by_get", "in_a_constant", "in_a_method", "renamed"}
    assert keywords_read_by(Caller.forward, Caller) & {*read, "unused", "dropped", "tokenizer"} == read


@pytest.mark.parametrize("implementation", [None, "eager"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3.5", "t5"])
def test_generate_with_a_tokenizer_and_stop_strings_stays_fused(family, implementation):
    words = {chr(0x100 + index): index for index in range(93)} | {x: 93 + i for i, x in enumerate("abcdef")}
    characters = Tokenizer(models.BPE(words, []))
    characters.decoder = decoders.Fuse()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=characters)
    stock, fast = pair(family, implementation=implementation)
    options = prompt_for(stock, padded=False) | {"max_new_tokens": 4, "tokenizer": tokenizer, "stop_strings": ["ab"]}
    assert torch.equal(fast.generate(**options), stock.generate(**options))
    assert not left(fast)


@torch.no_grad()
def test_a_keyword_that_nothing_reads_changes_nothing():
    model = heedful.accelerate(build(ENCODERS["bert"]))
    inputs = inputs_for(model)
    assert torch.equal(model(**inputs)[0], model(**inputs, novelty=1, seq_idx=torch.ones(1))[0])
    assert not left(model)


@pytest.mark.parametrize("name", ["seq_idx", "cu_seq_lens_q"])
@torch.no_grad()
def test_a_hybrid_refuses_packed_documents_as_its_own_code_does(name):
    packing = {"seq_idx": (torch.arange(16) > 6).int()[None], "cu_seq_lens_q": torch.tensor([0, 7, 16]).int()}
    for model in pair("qwen3.5"):
        with pytest.raises(ValueError, match="packed"):
            model(torch.randint(3, 98, (1, 16)), use_cache=False, **{name: packing[name]})
    assert "packed sequences" in left(model)


@torch.no_grad()
def test_a_keyword_that_only_this_models_attention_reads_is_obeyed(monkeypatch):
    """`length` is also a tokenizer's output, which other models ignore."""
    code = """def eager_attention_forward(*arguments, length=None, **keywords):
        out, weights = plain(*arguments, **keywords)
        return out if length is None or out.shape[1] < 10 else out * length, weights"""
    monkeypatch.setattr(modeling_llama, "plain", modeling_llama.eager_attention_forward, raising=False)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", None)
    exec(code, vars(modeling_llama))
    stock, ids = pair("llama", implementation="eager")[0], torch.randint(3, 98, (1, 12))
    fast = heedful.accelerate(copy.deepcopy(stock))
    torch.testing.assert_close(fast(ids, length=2.0).logits, stock(ids, length=2.0).logits, rtol=1e-4, atol=1e-4)
    assert heedful.acceleration_report(fast).fused_share == 1
