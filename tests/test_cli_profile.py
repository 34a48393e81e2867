"""`heedful profile` and `heedful bench --sweep`."""

import json
import socket
import sys
import xml.etree.ElementTree

import pytest
import torch
import transformers
from processes import run
from test_cli import invoke
from test_profile import Block, gpt2, one_thread  # noqa: F401

from heedful._cli import main
from heedful._cli.profile import read_texts

SENTENCES = ["The café is naïve, isn't it?", "A second, rather longer sentence follows it here."]
NO_WAITING = "import time; time.sleep = bool; from heedful._cli import main; main()"  # between the retries


def block(batch=2):
    return Block(), torch.randn(batch, 6, 32)


def profiled(*arguments):
    result = invoke("profile", *map(str, arguments), "--json")
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout)


def test_the_built_in_encoder_on_texts_with_a_page(tmp_path):
    (tmp_path / "texts").write_text("12345678\n\n12\n")
    result = invoke("profile", "--texts", str(tmp_path / "texts"), "--html", str(tmp_path / "page.html"))
    assert result.stdout.startswith("The candidate is")
    assert "timing" in result.stderr
    assert all("padding (6 of 16)" in text for text in (result.stdout, (tmp_path / "page.html").read_text()))


def test_a_function_gets_the_sizes_that_it_names():
    report = profiled("test_cli_profile:block", "--batch", 3, "--dtype", "bfloat16", "--train")
    assert (report["inputs"], report["task"], report["format"]) == ("(3, 6, 32)", "training", 1)
    assert report["candidate"]["calls"][0]["dtype"] == "bfloat16"


def test_a_folder_generating_beside_its_linearized_copy(tmp_path):
    gpt2().save_pretrained(tmp_path)
    report = profiled(tmp_path, "--generate", "--new-tokens", 3, "--length", 6, "--candidate", "linearize")
    assert [calls["keys"] for calls in report["baseline"]["calls"]] == [6, 7, 8]
    assert {calls["path"] for calls in report["candidate"]["calls"]} == {"linear"}


def test_a_folder_with_a_vision_model(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=32)).save_pretrained(tmp_path)
    assert profiled(tmp_path, "--batch", 2)["inputs"] == "pixel_values (2, 3, 32, 32)"
    assert "takes no text" in str(invoke("profile", str(tmp_path), "--length", "5").exception)


@pytest.mark.pretrained
def test_a_hub_id_with_texts(tmp_path):
    (tmp_path / "texts").write_text("\n".join([*SENTENCES, "Hello"]), "utf-16")
    report = profiled("sentence-transformers/all-MiniLM-L6-v2", "--texts", tmp_path / "texts")
    assert (report["tokens"], report["padded_tokens"], report["difference"]["relative"] < 1e-4) == (36, 9, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"], ids=repr)
def test_texts_in_any_form(encoding, end, tmp_path):
    (tmp_path / "texts").write_bytes(end.join(["", SENTENCES[0], " \t", "", SENTENCES[1]]).encode(encoding))
    assert read_texts(tmp_path / "texts") == SENTENCES


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--texts", "empty"], "empty is empty"),
        (["--texts", "binary"], "binary is not text"),
        (["--texts", "missing"], "cannot read missing"),
        (["./missing"], "is no folder"),
        (["."], "has no config.json"),
        (["no such\x1bmodel"], r"no such\x1bmodel is no folder, and no model on the hub"),
        (["no_such_module:model"], "No module named 'no_such_module'"),
        (["builtins:list"], "builtins:list"),
        (["test_cli_profile:block", "--length", "4"], "--length does not apply"),
        (["gpt2", "--length", "2000"], "the model rejects its inputs"),
        (["gpt2", "--texts", "text"], "needs a tokenizer"),
        (["remote"], "pass --trust-remote-code"),
        (["--generate"], "--generate does not apply"),
        (["--device", "cuda:99"], "'cuda:99' is not available"),
        pytest.param(["--batch", "100000", "--length", "1000"], "does not fit in memory", marks=pytest.mark.exhaustive),
        (["--batch", "10000000", "--length", "10000000"], "does not fit in memory"),
    ],
    ids=str,
)
def test_a_failure_names_its_cause(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in {"empty": b"\xef\xbb\xbf\r\n \n", "binary": bytes(range(256)) * 9, "text": b"Hello"}.items():
        (tmp_path / name).write_bytes(content)
    gpt2().save_pretrained("gpt2")
    (tmp_path / "remote").mkdir()
    (tmp_path / "remote/config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "remote/own.py").write_text("open('ran', 'w')")
    monkeypatch.setattr(sys, "argv", ["heedful", "profile", *arguments])
    with pytest.raises(SystemExit) as exit:
        main()
    assert words in exit.value.code
    assert not (tmp_path / "ran").exists()


def test_no_network(tmp_path):
    with socket.socket() as closed:  # bound, so that it is ours, but not listening
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": tmp_path, "NO_PROXY": "*"}
        finished = run("-c", NO_WAITING, "profile", "some/model", **hub)
    assert (finished.returncode, finished.stdout) == (1, "")
    assert "check the name and the network" in finished.stderr
    assert "Traceback" not in finished.stderr


@pytest.mark.parametrize(("package", "arguments", "extra"), [("torch", [], "torch"), ("transformers", ["a/b"], "hf")])
def test_a_missing_extra(package, arguments, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert f'pip install ".[{extra}]"' in str(invoke("profile", *arguments).exception)


@pytest.mark.parametrize(
    "arguments",
    [
        ["profile", "--train", "--generate"],
        ["profile", "--new-tokens", "3"],
        ["profile", "--batch", "0"],
        ["profile", "--html", "no/such/folder.html"],
        ["bench", "--sweep", "long"],
        ["bench", "--sweep", "--plot", "plot.txt"],
        ["bench", "--plot", "plot.svg"],
    ],
    ids=" ".join,
)
def test_wrong_usage(arguments):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")


def test_the_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = "bench", "--sweep", "--quick", "--shape", "1,2,150,8", "--features", "8"
    report = json.loads(invoke(*arguments, "--causal", "--train", "--json").stdout)
    assert [point["length"] for point in report["points"]] == [128, 150]
    assert set(report["points"][0]["kinds"]) == {"sdpa", "sdpa-window", "exact", "window", "neighborhood", "linear"}
    assert not list(tmp_path.iterdir())
    assert "beat" in invoke(*arguments).stdout
    assert "neighborhood" in "".join(xml.etree.ElementTree.parse("heedful-sweep.svg").getroot().itertext())
