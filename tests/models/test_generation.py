"""The decoder fast path, through `generate`."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers as hf
from generating import NEW_TOKENS, assert_same_generation, cache_of, generated, pair, prompt_for
from processes import run
from tiny_models import DECODERS, build, inputs_for

import heedful
from heedful._cpu.runtime import launch
from heedful._tools.bench.embeddings import prose

SMOL, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
pytestmark = pytest.mark.usefixtures("poisoned_memory", "always_fused")


def distance(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("batch", "length", "padded"), [(1, 5, False), (3, 40, True)])
@pytest.mark.parametrize("name", DECODERS)
def test_each_family_generates_what_it_did_with_one_launch_a_step(name, batch, length, padded, launches):
    stock, fast = pair(name)
    inputs = prompt_for(stock, batch, length, padded)
    assert_same_generation(generated(fast, inputs), generated(stock, inputs))
    assert len(launches) == NEW_TOKENS + stock.config.is_encoder_decoder
    assert "few_tokens" in launches[-1]
    assert not heedful.acceleration_report(fast).left


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "t5", "bart"])
def test_an_eager_model_keeps_eagers_results(name, launches):
    stock, fast = pair(name, implementation="eager")  # only there does Gemma 2 cap its scores
    inputs = prompt_for(stock)
    assert_same_generation(generated(fast, inputs), generated(stock, inputs))
    assert len(launches) >= NEW_TOKENS - 1


@pytest.mark.one_in(4)
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 7, 11, 16, 17, 130])
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt2", "t5"])
@torch.no_grad()
def test_any_number_of_tokens_with_a_cache_and_without(name, tokens, launches):
    stock, fast = pair(name)
    ids = torch.randint(3, 98, (1, 2 * tokens))
    source = {"input_ids": torch.randint(3, 98, (1, 70))} if stock.config.is_encoder_decoder else {}
    key = "decoder_input_ids" if source else "input_ids"
    expected = stock(**source, **{key: ids}).logits
    first = fast(**source, **{key: ids[:, :tokens]})
    second = fast(**source, **{key: ids[:, tokens:]}, past_key_values=cache_of(first))
    torch.testing.assert_close(torch.cat([first.logits, second.logits], 1), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(fast(**source, **{key: ids}, use_cache=False).logits, expected, rtol=1e-4, atol=1e-4)
    assert len(launches) == 3 * (1 + bool(source))


def stepwise_logits(model, ids, prompt=6):
    with torch.no_grad():
        out = model(ids[:, :prompt])
        logits = [out.logits]
        for position in range(prompt, ids.shape[1]):
            out = model(ids[:, position : position + 1], past_key_values=cache_of(out))
            logits.append(out.logits)
    return torch.cat(logits, 1)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5", "gpt2"])
def test_half_precision_is_no_further_from_float32_than_stock(name, dtype, launches):
    (stock, fast), ids = pair(name, dtype), torch.randint(3, 98, (3, 24))
    exact = stepwise_logits(copy.deepcopy(stock).float(), ids)
    assert distance(stepwise_logits(fast, ids), exact) <= distance(stepwise_logits(stock, ids), exact)
    assert len(launches) == 19


@pytest.mark.parametrize("name", ["llama", "llama-ragged", "phi3", "gpt2"])
def test_int8_stays_close(name, launches):
    (stock, fast), ids = pair(name, quantize="int8"), torch.randint(3, 98, (3, 24))
    assert 1e-4 < distance(stepwise_logits(fast, ids), stepwise_logits(stock, ids)) < 0.06
    assert launches[-1][0].endswith("int8")


OPTIONS = {
    "sampling": {"do_sample": True, "top_k": 20, "temperature": 0.8, "repetition_penalty": 1.2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "static cache": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", ["llama", "gemma3", "t5", "bart"])
def test_generates_options(name, option, launches):
    stock, fast = pair(name)
    inputs = prompt_for(stock)
    assert_same_generation(generated(fast, inputs, **OPTIONS[option]), generated(stock, inputs, **OPTIONS[option]))
    assert len(launches) >= (1 if (name, option) == ("t5", "static cache") else NEW_TOKENS)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_prompt_of_embeddings_or_in_chunks(name, launches):
    stock, fast = pair(name)
    inputs = prompt_for(stock)
    chunked = generated(fast, inputs, prefill_chunk_size=8)
    assert_same_generation(chunked, generated(stock, inputs, prefill_chunk_size=8))
    inputs["inputs_embeds"] = stock.get_input_embeddings()(inputs.pop("input_ids"))
    assert_same_generation(generated(fast, inputs), generated(stock, inputs))
    assert len(launches) == 2 * NEW_TOKENS + 2


@pytest.mark.parametrize("name", ["llama", "mistral", "t5"])
def test_assisted_decoding(name, launches):
    stock, fast = pair(name)
    assistant, inputs = copy.deepcopy(fast), prompt_for(stock, 1, padded=False)
    with torch.no_grad():  # it is to be right only at times
        for weight in assistant.parameters():
            weight.add_(torch.randn_like(weight) * weight.std() / 8)
    assistant.generation_config.assistant_confidence_threshold = 0
    assert torch.equal(generated(fast, inputs, assistant_model=assistant).sequences, generated(stock, inputs).sequences)
    assert launches
    assert not heedful.acceleration_report(fast).left


@pytest.mark.parametrize("output", ["hidden_states", "attentions"])
def test_inner_results_are_those_of_every_position(output):
    stock, fast = pair("llama", implementation="eager" if output == "attentions" else "sdpa")
    inputs, asked = prompt_for(stock), {f"output_{output}": True}
    found, expected = generated(fast, inputs, **asked), generated(stock, inputs, **asked)
    torch.testing.assert_close(found[output], expected[output], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("padding", "skips"), [(None, False), ("skip", True), ("keep", False)])
def test_only_skipped_padding_leaves_zeros_in_a_cache_that_generate_returns(padding, skips):
    _, fast = pair("llama", padding=padding)
    inputs = prompt_for(fast, 4, 40)
    values = cache_of(generated(fast, inputs)).layers[1].values[:, :, 1:40].transpose(1, 2)
    assert bool((values[inputs["attention_mask"][:, 1:] == 0] == 0).all()) == skips


@pytest.mark.parametrize("side", ["left", "right", "holes"])
@torch.no_grad()
def test_a_plain_call_computes_every_position(side, launches):
    stock, fast = pair("llama")
    inputs = inputs_for(stock, side)
    torch.testing.assert_close(fast(**inputs).logits, stock(**inputs).logits, rtol=1e-4, atol=1e-4)
    assert launches


def double_the_output(module, arguments, out):
    return 2 * out


CHANGES = {
    "a hook on a layer": lambda layer: layer.register_forward_hook(double_the_output),
    "a hook inside": lambda layer: layer.mlp.down_proj.register_forward_hook(double_the_output),
    "a pre-hook inside": lambda layer: layer.mlp.register_forward_pre_hook(lambda _, given: -given[0]),
    "an attribute": lambda layer: setattr(layer.self_attn, "scaling", 1.0),
    "another module": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.ReLU()),
    "other data": lambda layer: setattr(layer.mlp.up_proj.weight, "data", -layer.mlp.up_proj.weight.data),
    "a transposed view": lambda layer: setattr(
        layer.self_attn.q_proj.weight, "data", layer.self_attn.q_proj.weight.data.T
    ),
    "a bias": lambda layer: setattr(layer.mlp.up_proj, "bias", torch.nn.Parameter(torch.ones(416))),
    "an edit in place": lambda layer: layer.mlp.up_proj.weight.neg_(),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_of_a_generation_takes_effect_at_once(change):
    def changing(model):
        def processor(ids, scores):
            if ids.shape[1] == 24:
                CHANGES[change](model.model.layers[1])
            return scores

        return generated(model, inputs, logits_processor=[processor])

    stock, fast = pair("llama")
    inputs = prompt_for(stock)
    before, expected = generated(stock, inputs), changing(stock)
    assert not torch.allclose(before.logits[5], expected.logits[5], atol=1e-2)
    assert_same_generation(changing(fast), expected)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_lora_before_and_after_merging(name, launches):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=name == "gpt2")
    stock = peft.get_peft_model(build(DECODERS[name]), config).eval()
    fast, inputs = heedful.accelerate(copy.deepcopy(stock)), prompt_for(stock)
    expected = generated(stock, inputs)
    assert_same_generation(generated(fast, inputs), expected)
    assert len(launches) == NEW_TOKENS
    launches.clear()
    assert_same_generation(generated(heedful.accelerate(fast.merge_and_unload()), inputs), expected)
    assert len(launches) == NEW_TOKENS


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("name", "window"), [("gpt2", 0), ("gpt2", 4), ("t5", None), ("t5-ragged", None)])
@pytest.mark.parametrize("order", ["linearize first", "accelerate first"])
def test_a_linearized_model_keeps_its_own_attention_in_fused_layers(name, window, order, launches):
    stock = build(DECODERS[name], 0.5)
    changes = [functools.partial(heedful.linearize, window=window), heedful.accelerate]
    fast = copy.deepcopy(stock)
    for change in changes if order == "linearize first" else reversed(changes):
        change(fast)
    inputs = prompt_for(heedful.linearize(stock, window=window), length=130)
    expected = generated(stock, inputs, num_beams=2)
    launches.clear()
    assert_same_generation(generated(fast, inputs, num_beams=2), expected)
    assert len(launches) == NEW_TOKENS + stock.config.is_encoder_decoder
    assert not heedful.acceleration_report(fast).left


def test_a_layer_that_stands_twice_in_its_list():
    stock, fast = pair("llama")
    for model in stock, fast:
        model.model.layers[2] = model.model.layers[1]
    with torch.no_grad():
        ids = torch.randint(3, 98, (1, 1))
        torch.testing.assert_close(fast(ids).logits, stock(ids).logits, rtol=1e-4, atol=1e-4)


def test_training_runs_the_models_own_layers(launches):
    (stock, fast), ids = pair("llama"), torch.randint(3, 98, (2, 9))
    found, expected = (
        torch.autograd.grad(x.train()(ids, labels=ids).loss, list(x.parameters())) for x in (fast, stock)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert not launches


def test_several_threads_generate_on_one_model():
    stock, fast = pair("gemma3")
    prompts, barrier = [prompt_for(stock, batch, 10 + 9 * batch) for batch in range(1, 5)], threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: (barrier.wait(), generated(fast, inputs))[1], prompts))
    for found, inputs in zip(results, prompts, strict=True):
        assert_same_generation(found, generated(stock, inputs))


@pytest.mark.parametrize("threads", [1, 2, 7, 16])
@pytest.mark.parametrize("name", ["gemma", "gpt2"])
def test_any_number_of_threads_share_a_long_cache(name, threads):
    stock, fast = pair(name)
    inputs = prompt_for(stock, 1, 700, padded=False)
    heedful.set_num_threads(threads)
    assert_same_generation(generated(fast, inputs), generated(stock, inputs))


def test_ctrl_c_in_a_launch_leaves_the_model_and_the_cache_usable(monkeypatch):
    (stock, fast), ids, run = pair("llama"), torch.randint(3, 98, (1, 12)), launch.run

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with torch.no_grad():
        cache = hf.DynamicCache(config=fast.config)
        for part in ids.split(6, 1):
            with monkeypatch.context() as patch:
                patch.setattr(launch, "run", interrupted)
                with pytest.raises(KeyboardInterrupt):
                    fast(part.flip(1), past_key_values=cache)
            logits = fast(part, past_key_values=cache).logits
        torch.testing.assert_close(logits, stock(ids).logits[:, 6:], rtol=1e-4, atol=1e-4)


@pytest.mark.one_in(3)
@pytest.mark.pretrained
@pytest.mark.parametrize("checkpoint", [SMOL, DISTILGPT2, "google/flan-t5-small"])
def test_pretrained_models_generate_the_same_tokens(checkpoint):
    kind = hf.AutoModelForSeq2SeqLM if "t5" in checkpoint else hf.AutoModelForCausalLM
    model = kind.from_pretrained(checkpoint, dtype=torch.float32)
    inputs = hf.AutoTokenizer.from_pretrained(checkpoint)(prose()[0], return_tensors="pt")
    expected = generated(model, inputs)
    assert_same_generation(generated(heedful.accelerate(model), inputs), expected)


@pytest.mark.one_in(3)
@pytest.mark.pretrained
@pytest.mark.parametrize(("checkpoint", "most_divergence"), [(SMOL, 0.008), (DISTILGPT2, 0.02)])
def test_int8_keeps_a_pretrained_models_predictions(checkpoint, most_divergence):
    model = hf.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    ids = hf.AutoTokenizer.from_pretrained(checkpoint)(" ".join(prose()[:12]), return_tensors="pt").input_ids[:, :512]
    with torch.no_grad():
        exact = model(ids).logits[0].log_softmax(-1)
    found = stepwise_logits(heedful.accelerate(model, quantize="int8"), ids, 448)[0].log_softmax(-1)
    assert (exact.exp() * (exact - found)).sum(-1).mean() < most_divergence
    losses = [torch.nn.functional.nll_loss(each[:-1], ids[0, 1:]) for each in (found, exact)]
    assert (losses[0] - losses[1]).exp() < 1.02


@pytest.mark.one_in(3)
@pytest.mark.pretrained
def test_the_chat_example_answers():
    finished = run("examples/chat.py", "What is the capital of France?", "--tokens", "12", "--int8")
    assert "Paris" in finished.stdout, finished.stderr
    assert "tokens a second" in finished.stdout
