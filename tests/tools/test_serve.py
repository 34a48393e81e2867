"""`heedful serve`, on localhost with the `openai` client; and the other ways to accelerate what others load."""

import contextlib
import copy
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import tokenizers
import torch
import transformers as hf
from processes import run
from tiny_models import build

import heedful

WORDS = [f"w{index}" for index in range(96)]
PAGE, PAGES = 16, 48


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of a tiny model whose tokens are words, and which never ends by itself."""
    folder, vocabulary = tmp_path_factory.mktemp("model"), {word: index for index, word in enumerate([*WORDS, "end"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = hf.LlamaConfig(vocab_size=96, bos_token_id=None, eos_token_id=None, **sizes)
    build(lambda: hf.LlamaForCausalLM(config), spread=2.0).save_pretrained(folder)
    return folder


class Server:
    def __init__(self, folder, process, port):
        self.folder, self.process = folder, psutil.Process(process.pid)
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=120)
        self.stock = hf.AutoModelForCausalLM.from_pretrained(folder)

    def ask(self, prompt, count, **options):
        messages = [{"role": "user", "content": " ".join(WORDS[token] for token in prompt)}]
        return self.client.chat.completions.create(
            model=str(self.folder), messages=messages, max_tokens=count, temperature=0, **options
        )

    def answer(self, prompt, count, stream=False, **options):
        found = self.ask(prompt, count, stream=stream, **options)
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in found if chunk.choices).split()
        return found.choices[0].message.content.split()

    def alone(self, prompt, count):
        found = self.stock.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
        return [WORDS[token] for token in found[0, len(prompt) :]]


@contextlib.contextmanager
def serving(folder, log, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    paging = "--cb-block-size", str(PAGE), "--cb-num-blocks", str(PAGES), "--cb-max-batch-tokens", "64"
    command = [sys.executable, "-m", "heedful", "serve", str(folder), "--port", str(port), *paging, *options]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            for _ in range(1200):
                assert process.poll() is None, log.read_text()
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield Server(folder, process, port)
        finally:
            process.kill()


def prompts(count, longest=50):
    draw = torch.Generator().manual_seed(count)
    return [torch.randint(96, (1 + 7 * index % longest,), generator=draw).tolist() for index in range(count)]


def check_that_it_runs_on_heedful_and_only_for_this_machine(server):
    assert server.answer([1, 2, 3], 5) == server.alone([1, 2, 3], 5)
    assert any("llvmlite" in each.path for each in server.process.memory_maps())
    assert {each.laddr.ip for each in server.process.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}


def check_stop_strings(server):
    whole = server.alone([4, 5], 30)
    stop = f" {whole[9]} "
    expected = " ".join(whole).partition(stop)[0].split()
    assert (
        server.answer([4, 5], 30, stop=stop) == server.answer([4, 5], 30, stream=True, stop=stop) == expected != whole
    )


def check_sixteen_clients_who_need_more_than_the_cache(server):
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(lambda prompt: server.answer(prompt, 40, stream=len(prompt) % 2 == 0), prompts(16)))
    assert found == [server.alone(prompt, 40) for prompt in prompts(16)]


def check_clients_who_leave(server):
    for prompt in prompts(3):
        with server.ask(prompt * (400 // len(prompt)), 300, stream=True) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
    nearly_all = [7, 8] * (PAGE * PAGES * 2 // 5)
    assert server.answer(nearly_all, 5) == server.alone(nearly_all, 5)


def check_a_prompt_that_is_too_long(server):
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(server.answer, [9, 8, 7], 100)
        for length in PAGE * PAGES + 100, 5000:
            with pytest.raises(openai.APIStatusError):
                server.answer([3] * length, 5)
        assert other.result() == server.alone([9, 8, 7], 100)
    assert server.answer([1], 5) == server.alone([1], 5)


def check_memory_over_a_thousand_requests(server):
    sizes = []
    with ThreadPoolExecutor(8) as pool:
        for count in 300, 1000:
            assert {len(words) for words in pool.map(lambda prompt: server.answer(prompt, 2), prompts(count))} == {2}
            sizes.append(server.process.memory_info().rss)
    assert sizes[1] - sizes[0] < 15e6


@pytest.mark.one_in(3)
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the server's memory maps")
def test_the_server(folder, tmp_path):
    """As one test, so that it starts once."""
    with serving(folder, tmp_path / "log") as server:
        check_that_it_runs_on_heedful_and_only_for_this_machine(server)
        check_stop_strings(server)
        check_sixteen_clients_who_need_more_than_the_cache(server)
        check_clients_who_leave(server)
        check_a_prompt_that_is_too_long(server)
        check_memory_over_a_thousand_requests(server)


@pytest.mark.exhaustive
def test_the_server_in_int8(folder, tmp_path):
    with serving(folder, tmp_path / "log", "--quantize", "int8", "--attention", "int8") as server:
        assert sum(server.answer(prompt, 1) == server.alone(prompt, 1) for prompt in prompts(20)) >= 15


@pytest.mark.one_in(3)
def test_run_accelerates_what_a_script_loads(folder, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import sys, transformers, heedful
writer = transformers.pipeline("text-generation", {str(folder)!r})
writer("w1 w2", max_new_tokens=2)
print(sys.argv[1:], heedful.acceleration_report(writer))
""")
    finished = run("-m", "heedful", "run", "--accelerate", "--quantize", "int8", str(script), "--quantize", "mine")
    assert "['--quantize', 'mine']" in finished.stdout, finished.stderr
    assert "runs fused, in int8" in finished.stdout


def test_a_pipeline_of_transformers(folder, fused_layers):
    writer = hf.pipeline("text-generation", str(folder), do_sample=False, max_new_tokens=9)
    expected = writer("w1 w2")
    assert heedful.accelerate(writer) is writer
    assert writer("w1 w2") == expected
    assert fused_layers
    fused_layers.clear()
    assert heedful.restore(writer)("w1 w2") == expected
    assert not fused_layers


def test_a_pipeline_of_diffusers(kernels):
    import diffusers

    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "block_out_channels": [32]}
    stock = diffusers.DDPMPipeline(diffusers.UNet2DModel(16, **blocks).eval(), diffusers.DDPMScheduler())
    found, expected = (
        painter(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images
        for painter in (heedful.accelerate(copy.deepcopy(stock)), stock)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert any("attention" in name for name in kernels)
