"""`heedful profile` and `heedful bench --sweep`."""

import json
import socket
import sys
import xml.etree.ElementTree

import pytest
import tokenizers
import torch
import transformers
from processes import run
from tiny_models import T5
from tools.test_cli import invoke
from tools.test_profile import Block, gpt2, one_thread  # noqa: F401

from heedful._tools.cli import main
from heedful._tools.cli.profile import read_texts
from heedful._tools.diagnose.profile import loading

SENTENCES = ["The café is naïve, isn't it?", "A second, rather longer sentence follows it here."]
NO_WAITING = "import time; time.sleep = bool; from heedful._tools.cli import main; main()"  # between the retries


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


def test_the_built_in_decoder_generates(monkeypatch):
    monkeypatch.setattr(loading, "_DECODER", loading._DECODER | {"vocab_size": 99, "num_hidden_layers": 1})
    report = profiled("--generate", "--new-tokens", 2, "--length", 6)
    assert [calls["keys"] for calls in report["baseline"]["calls"]] == [6, 7]


def test_texts_are_sorted_into_batches_for_inference(tmp_path):
    (tmp_path / "texts").write_text("\n".join("x" * length for length in (2, 9, 3, 8, 1)))
    report = profiled("--texts", tmp_path / "texts", "--batch", 2)
    assert (report["tokens"], report["padded_tokens"], report["sorted_batches"]) == (25, 2, 3)
    assert "on batches sorted by length" in report["verdict"]


def test_a_checkpoint_keeps_its_dtype_and_explores(tmp_path):
    gpt2().bfloat16().save_pretrained(tmp_path)
    report = profiled(tmp_path, "--length", 6, "--explore")
    assert (report["baseline"]["dtype"], len(report["options"])) == ("bfloat16", 4)


def test_a_function_gets_the_sizes_that_it_names():
    report = profiled("test_cli_profile:block", "--batch", 3, "--dtype", "bfloat16", "--train")
    assert (report["inputs"], report["task"], report["format"]) == ("(3, 6, 32)", "training", 1)
    assert report["candidate"]["calls"][0]["dtype"] == "bfloat16"


def test_a_folder_generating_beside_its_linearized_copy(tmp_path):
    gpt2().save_pretrained(tmp_path)
    report = profiled(tmp_path, "--generate", "--new-tokens", 3, "--length", 6, "--candidate", "linearize")
    assert [calls["keys"] for calls in report["baseline"]["calls"]] == [6, 8]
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"], ids=repr)
def test_texts_in_any_form(encoding, end, tmp_path, capsys):
    (tmp_path / "texts").write_bytes(end.join(["", SENTENCES[0], " \t", "", SENTENCES[1]]).encode(encoding))
    assert read_texts(tmp_path / "texts") == SENTENCES
    said = capsys.readouterr().err
    assert said == "" if encoding.startswith("utf-8") else f"not UTF-8, so {encoding}" in said


@pytest.mark.parametrize(
    "text", ["café", "©", "São João não é", "“Quoted” and €5…", "x²+y²=½ ©®™", "# coding: latin1 é"]
)
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_a_text_too_short_or_odd_to_guess_from(text, encoding, tmp_path):
    (tmp_path / "texts").write_text(text, encoding)
    assert read_texts(tmp_path / "texts") == [text]


@pytest.mark.parametrize("encoding", ["shift_jis", "cp1251", "utf-16-le", "utf-16-be", "utf-8"])
def test_a_named_encoding(encoding, tmp_path, capsys):
    (tmp_path / "texts").write_text("\r\n".join(["Привет", "мир"]), encoding)
    assert (read_texts(tmp_path / "texts", encoding), capsys.readouterr().err) == (["Привет", "мир"], "")


def test_the_encoding_reaches_the_model_and_notes_stay_off_stdout(tmp_path):
    (tmp_path / "texts").write_text("é" * 9 + "\nab", "cp850")
    result = invoke("profile", "--texts", str(tmp_path / "texts"), "--encoding", "cp850", "--length", "6", "--json")
    assert json.loads(result.stdout)["tokens"] == 12
    assert "cut 1 of 2 texts to 6 bytes, which --length sets; the longest had 18" in result.stderr


SIZES = {"vocab_size": 9, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
LIMITED = {
    "bert": lambda: transformers.BertModel(transformers.BertConfig(**SIZES, max_position_embeddings=20)),
    "roberta": lambda: transformers.RobertaModel(transformers.RobertaConfig(**SIZES, max_position_embeddings=20)),
    "mpnet": lambda: transformers.MPNetModel(transformers.MPNetConfig(**SIZES, max_position_embeddings=20)),
    "gpt2": lambda: gpt2(n_positions=20),
    "t5": lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(**T5)),
}


def loaded_with_a_long_text(name, folder, length=None, generate=None, **tokenizer_options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<unk>": 2, "word": 3}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", **tokenizer_options)
    model, notes = LIMITED[name](), []
    model.config.tokenizer_class = type(tokenizer).__name__
    for part in model, tokenizer:
        part.save_pretrained(folder)
    request = loading.Request(None, length, ["word " * 600, "word"], generate, False, notes.append)
    return *loading.load(str(folder), request, None, None)[:2], notes


@pytest.mark.parametrize(
    ("name", "options", "kept", "cause"),
    [
        ("bert", {}, 20, "the model's limit"),
        ("roberta", {}, 18, "the model's limit"),
        ("mpnet", {}, 18, "the model's limit"),
        ("bert", {"model_max_length": 12}, 12, "the model's limit"),
        ("bert", {"length": 7}, 7, "as --length asks"),
        ("bert", {"length": 50}, 20, "the model's limit"),
        ("gpt2", {"generate": 5}, 15, "the model's limit less 5 new tokens"),
        ("t5", {"generate": 5, "model_max_length": 12}, 12, "the model's limit"),
        ("t5", {"length": 30, "model_max_length": 12}, 30, "as --length asks"),
        ("t5", {}, 600, None),
    ],
    ids=str,
)
def test_texts_are_cut_at_the_models_own_limit(name, options, kept, cause, tmp_path):
    model, given, notes = loaded_with_a_long_text(name, tmp_path, **options)
    inputs = given.keywords
    assert inputs["attention_mask"].sum(1).tolist() == [kept, 1]
    assert notes == ([f"cut 1 of 2 texts to {kept} tokens, {cause}; the longest had 600"] if cause else [])
    if "generate" in options:
        assert model.generate(**inputs, min_new_tokens=5, max_new_tokens=5).shape[1] == (20 if name == "gpt2" else 6)
    else:
        assert model(**inputs)[0].isfinite().all()


def test_new_tokens_that_leave_no_room(tmp_path):
    with pytest.raises(ValueError, match="--new-tokens must be below 20"):
        loaded_with_a_long_text("gpt2", tmp_path, generate=20)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--texts", "empty"], "empty is empty"),
        (["--texts", "binary"], "binary is not text"),
        (["--texts", "unmarked"], "pass --encoding utf-16-le"),
        (["--texts", "binary", "--encoding", "utf-8"], "binary is not in utf-8"),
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
        (["--generate", "--texts", "text"], "--texts does not apply"),
        (["--trust-remote-code"], "--trust-remote-code does not apply"),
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
    (tmp_path / "unmarked").write_text("Hello", "utf-16-le")
    gpt2().save_pretrained("gpt2")
    (tmp_path / "remote").mkdir()
    (tmp_path / "remote/config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "remote/own.py").write_text("open('ran', 'w')")
    monkeypatch.setattr(sys, "argv", ["heedful", "profile", *arguments])
    with pytest.raises(SystemExit) as exit:
        main()
    assert words in exit.value.code
    assert not (tmp_path / "ran").exists()


@pytest.mark.one_in(3)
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
        ["profile", "--encoding", "utf-8"],
        pytest.param(["profile", "--texts", __file__, "--encoding", "klingon"], id="profile --encoding klingon"),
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
