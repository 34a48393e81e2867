"""Code that imports the peers, after `heedful.compat.install`."""

import importlib
import importlib.metadata
import importlib.util
import pickle
import sys
import warnings

import pytest
import torch
import transformers
from oracles.neighborhood import dense, maps
from processes import python, run

from heedful import compat
from heedful.compat import _packages

PEERS = "flash_attn", "xformers", "natten", "fla", "causal_conv1d"


@pytest.fixture(autouse=True)
def nothing_imported(monkeypatch):
    """The real NATTEN is installed here, and other tests import it."""
    for name in [name for name in sys.modules if name.partition(".")[0] in PEERS]:
        monkeypatch.delitem(sys.modules, name)
    yield
    compat.uninstall()
    sys.modules.pop("peer_users", None)


@pytest.mark.parametrize("model", ["Nat", "Hourglass", "MultiCrop", "UnpaddedBert"])
@pytest.mark.parametrize("release", ["0.14", "0.17", "0.21"])
def test_models_run_unedited_and_agree_with_the_dense_formula(model, release):
    compat.install(natten_version=release, force=True)
    users = importlib.import_module("peer_users")
    users.compare(getattr(users, model))


def test_every_module_imports_and_is_found_until_it_is_uninstalled():
    assert importlib.util.find_spec("flash_attn") is None
    assert compat.install(force=True) == list(PEERS)
    for name, package in _packages.packages(None).items():
        assert all(
            importlib.import_module(module).__spec__ is importlib.util.find_spec(module) for module in package.modules
        )
        assert importlib.metadata.version(name) == sys.modules[name].__version__
    assert importlib.metadata.version("flash-attn") == importlib.import_module("heedful.compat.flash_attn").__version__
    assert importlib.metadata.packages_distributions()["fla"] == ["flash-linear-attention"]
    assert sys.modules["xformers"].ops.fmha.attn_bias.BlockDiagonalMask is sys.modules["xformers.ops"].BlockDiagonalMask
    compat.uninstall()
    assert importlib.util.find_spec("flash_attn") is None
    assert not sys.modules.keys() & set(PEERS)
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("xformers")


def test_a_real_package_is_left_alone():
    version = importlib.metadata.version("natten")
    assert "natten" not in compat.install()
    assert compat.install("natten") == []
    assert "heedful" not in importlib.util.find_spec("natten").origin.split("site-packages")[-1]
    assert importlib.metadata.version("natten") == version


def test_a_refused_call_installs_nothing(monkeypatch):
    monkeypatch.setitem(sys.modules, "xformers", object())
    with pytest.raises(RuntimeError, match="xformers has already been imported"):
        compat.install(force=True)
    with pytest.raises(ValueError, match="got 'flash-attn'"):
        compat.install("fla", "flash-attn")
    with pytest.raises(ValueError, match=r"natten_version must be one of '0\.14'"):
        compat.install(natten_version="0.20")
    assert importlib.util.find_spec("flash_attn") is importlib.util.find_spec("fla") is None


def test_installing_again_is_harmless_but_cannot_change_an_imported_release():
    compat.install(natten_version="0.17", force=True)
    natten = importlib.import_module("natten")
    compat.install()
    assert importlib.import_module("natten") is natten
    assert importlib.metadata.version("natten") == "0.17.5"
    with pytest.raises(RuntimeError, match="already been imported"):
        compat.install("natten", natten_version="0.14")


@pytest.mark.parametrize(
    "code",
    [
        "import flash_attn.modules.mha",
        "from xformers.ops import rope_padded",
        "import fla; fla.layers",
        "import natten.libnatten",
    ],
)
def test_a_missing_name_says_who_lacks_it(code):
    compat.install(force=True)
    with pytest.raises((ImportError, AttributeError), match="is not provided by heedful"):
        exec(code)


def test_a_missing_module_is_not_found():
    compat.install(force=True)
    for name in "flash_attn.losses", "xformers.ops.sp24", "natten.libnatten", "fla.layers":
        assert importlib.util.find_spec(name) is None
        with pytest.raises(ModuleNotFoundError, match="is not provided by heedful"):
            importlib.import_module(name)


@pytest.mark.parametrize(
    ("release", "meaning"), [(None, "stride"), ("0.21", "stride"), ("0.17", "dilation"), ("0.14", "dilation")]
)
def test_the_release_settles_the_fifth_argument(release, meaning):
    compat.install("natten", force=True, **{"natten_version": release} if release else {})
    natten, rows = importlib.import_module("natten"), maps(8, 9)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        found, layer = natten.functional.na2d(*rows, 3, 2), natten.NeighborhoodAttention2D(16, 2, 3, 2)
        natten.na2d(*rows, 3, dilation=2)
    assert [each.filename for each in given] == ([] if release else [__file__] * 2)
    torch.testing.assert_close(found, dense(*rows, 3, **{meaning: 2})[0])
    assert getattr(pickle.loads(pickle.dumps(layer)), meaning) == (2, 2)
    assert (layer.rpb is not None) == (release == "0.14")


SCRIPT = """
import multiprocessing, sys
import beside, flash_attn.layers

def work():
    print("worker", flash_attn.layers.__name__, flush=True)

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    print(sys.argv[1:])
    raise ValueError("its own")
"""


@pytest.mark.one_in(3)
def test_the_command_runs_a_script_as_python_would(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside.py").touch()
    finished = run("-m", "heedful", "run", str(tmp_path / "script.py"), "--help", "-m", "x")
    assert finished.stdout.splitlines() == ["worker flash_attn.layers", "['--help', '-m', 'x']"]
    assert (finished.returncode, finished.stderr.splitlines()[-1]) == (1, "ValueError: its own")
    assert 'script.py", line 13' in finished.stderr


OUTLIVES = """
import atexit, multiprocessing, pickle, sys, threading

class Result:
    pass

def report(when):
    print(when, pickle.loads(pickle.dumps(Result())).__module__, sys.argv, sys.path[0], flush=True)

if __name__ == "__main__":
    print(sorted(globals()), __file__, __package__, __spec__ and __spec__.name, type(__loader__), type(__builtins__))
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        print(type(pool.apply_async(Result).get(60)) is Result)
    atexit.register(report, "at exit")
    threading.Thread(target=lambda: (threading.main_thread().join(), report("in a thread"))).start()
"""


@pytest.mark.parametrize("command", [["script.py"], ["-m", "script"]], ids=" ".join)
def test_the_script_stays_main_as_under_python(command, tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(OUTLIVES)
    monkeypatch.chdir(tmp_path)
    expected, found = run(*command, "--", "x"), run("-m", "heedful", "run", *command, "--", "x")
    assert len(expected.stdout.splitlines()) == 4
    assert (found.stdout, found.stderr) == (expected.stdout, expected.stderr)


def test_transformers_takes_flash_attention_2_on_a_cpu(kernels):
    assert not transformers.utils.is_flash_attn_2_available()
    compat.install("flash_attn")
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
    config = transformers.MistralConfig(**sizes, num_hidden_layers=2, vocab_size=99, sliding_window=5)
    model = transformers.MistralForCausalLM(config).eval()
    inputs = {"input_ids": torch.randint(3, 99, (2, 9)), "attention_mask": torch.arange(9) >= torch.tensor([[0], [4]])}
    results = []
    for name in "eager", "flash_attention_2":
        model.set_attn_implementation(name)
        steps = model.generate(**inputs, max_new_tokens=4, output_logits=True, return_dict_in_generate=True).logits
        results.append((model(**inputs).logits[inputs["attention_mask"]], steps))
        assert bool(kernels) == (name != "eager")
    torch.testing.assert_close(*results)


@pytest.mark.one_in(3)
def test_the_libraries_that_probe_for_these_packages_still_work():
    python("""
        import heedful
        heedful.compat.install(force=True)
        import torch
        from diffusers.models.attention_dispatch import dispatch_attention_fn

        q, k, v = torch.randn(3, 1, 20, 2, 8)
        for backend in "flash", "flash_varlen", "xformers":
            torch.testing.assert_close(dispatch_attention_fn(q, k, v, backend=backend), dispatch_attention_fn(q, k, v))

        from generating import assert_same_generation, generated, pair, prompt_for
        stock, fast = pair("qwen3.5")
        inputs = prompt_for(stock)
        assert_same_generation(generated(fast, inputs), generated(stock, inputs))
        from transformers import AutoModel, BertConfig
        config = BertConfig(hidden_size=24, num_hidden_layers=1, intermediate_size=8, vocab_size=9)
        AutoModel.from_config(config, attn_implementation="flash_attention_2")
        from transformers.models.dinat import modeling_dinat
        assert modeling_dinat.natten2dav.__module__.startswith("heedful.")
    """)
