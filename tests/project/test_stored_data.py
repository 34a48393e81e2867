"""What an earlier release saved still opens, and gives the results that it gave then.

Pickles name private modules and attributes, and exported programs name operators. When a change fails a test here,
keep the old name working: the files in `stored/v1` are never written again. `stored/write.py` made them.
"""

import importlib
import json
import os
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from gpu_bridge import DEVICE, prepare_interpreter
from processes import python
from stored import cases
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_map_only

import heedful

V1 = Path(__file__).parents[1] / "stored" / "v1"
PROGRAMS = sorted(path.stem for path in V1.glob("programs/*.pt"))


def load(name):
    return torch.load(V1 / name, weights_only=False)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5, check_device=False)


@pytest.mark.parametrize("name", cases.TORCH_LAYERS)
def test_a_layers_state_dict(name):
    record, layer = torch.load(V1 / f"torch_layers/{name}.pt", weights_only=True), cases.torch_layer(name)
    layer.load_state_dict(record["state_dict"])
    assert_close(layer(*record["inputs"]), record["output"])


@pytest.mark.parametrize("name", cases.TORCH_LAYERS)
def test_a_pickled_layer_runs_and_trains(name):
    record, layer = load(f"torch_layers/{name}.pt"), load(f"torch_layers/{name}.whole.pt")
    assert type(layer) is type(cases.torch_layer(name))
    assert repr(layer) == repr(cases.torch_layer(name))
    assert_close(layer(*record["inputs"]), record["output"])

    fresh, inputs = cases.torch_layer(name), tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, record["inputs"])
    fresh.load_state_dict(record["state_dict"])
    gradients = []
    for module in layer, fresh:
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(module.train()(*inputs).sin().sum(), [inputs[0], *module.parameters()]))
    assert_close(*gradients)


@pytest.mark.parametrize("name", cases.LAYERS)
def test_a_flax_layers_state_and_pickle(name):
    record, layer = np.load(V1 / f"flax_layers/{name}.npz"), cases.flax_layer(name, seed=1)
    variables = {"/".join(("state", *path)): variable for path, variable in nnx.to_flat_state(nnx.state(layer))}
    assert set(variables) == set(record) - {"input", "output"}
    for path, variable in variables.items():
        as_array = jax.random.wrap_key_data if isinstance(variable, nnx.RngKey) else jnp.asarray
        variable.set_value(as_array(record[path]))
    nnx.update(layer, nnx.from_flat_state({tuple(path.split("/")[1:]): value for path, value in variables.items()}))
    unpickled = pickle.loads((V1 / f"flax_layers/{name}.pickle").read_bytes())
    for module in layer, unpickled:
        assert_close(np.array(nnx.jit(type(module).__call__)(module, record["input"])), record["output"])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, jnp.asarray], ids=["numpy", "torch", "jax"])
@pytest.mark.parametrize("name", cases.FEATURE_MAPS)
def test_a_linear_state_continues(name, convert):
    state = {key: convert(array) for key, array in np.load(V1 / f"states/{name}.npz").items()}
    inputs, expected = state.pop("inputs"), state.pop("output")
    found = heedful.linear_attention(*inputs, causal=True, state=state, **cases.FEATURE_MAPS[name])
    assert_close(np.asarray(found).copy(), np.asarray(expected).copy())


def test_a_performer_layers_state_continues():
    record, layer = load("states/layer.pt"), cases.torch_layer("performer_local")
    layer.load_state_dict(record["state_dict"])
    assert_close(layer(record["input"], state=record["state"]), record["output"])


def assert_restores(name, record):
    model, original = heedful.restore(record["model"]), cases.MODELS[name]()
    assert [type(module) for module in model.modules()] == [type(module) for module in original.modules()]
    assert list(model.state_dict()) == list(original.state_dict())
    assert not heedful.acceleration_report(model).changed
    assert b"heedful" not in pickle.dumps(model)
    assert_close(cases.model_output(name, model, *record["inputs"]), record["original_output"])


@pytest.mark.parametrize(
    ("kind", "name"),
    [*(("accelerated", name) for name in cases.ACCELERATED), *(("linearized", name) for name in cases.LINEARIZED)],
)
def test_a_pickled_model_runs_pickles_again_and_restores(kind, name):
    record = load(f"{kind}/{name}.pt")
    assert heedful.acceleration_report(record["model"]).changed
    for model in record["model"], pickle.loads(pickle.dumps(record["model"])):
        assert_close(cases.model_output(name, model, *record["inputs"]), record["output"])
    assert_restores(name, record)


@pytest.mark.parametrize("name", cases.ACCELERATED)
def test_a_pickled_model_can_be_accelerated_again(name):
    record = load(f"accelerated/{name}.pt")
    assert_close(cases.model_output(name, heedful.accelerate(record["model"]), *record["inputs"]), record["output"])
    assert_restores(name, record)


@pytest.mark.parametrize("name", cases.LINEARIZED)
def test_a_linearized_checkpoint(name):
    record, folder = load(f"linearized/{name}.pt"), V1 / "linearized" / name
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    model = heedful.linearize(getattr(transformers, architecture).from_pretrained(folder))
    assert_close(cases.model_output(name, model, *record["inputs"]), record["output"])


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_generation_continues_from_a_pickled_cache(name):
    record, model = load(f"linearized/{name}.cache.pt"), load(f"linearized/{name}.pt")["model"]
    assert_close(cases.next_logits(name, model, *record["arguments"]), record["logits"])


def test_files_open_in_a_process_that_has_imported_nothing_for_them():
    """A pickle brings its own imports. `import heedful.nn` registers every operator that a program may call."""
    python(f"""
        import gzip, io, os, torch
        os.chdir({os.fspath(V1)!r})
        record = torch.load("accelerated/llama.pt", weights_only=False)
        _, tokens, real = record["inputs"]
        found = record["model"](tokens, attention_mask=real.long()).logits[real]
        torch.testing.assert_close(found, record["output"], rtol=1e-4, atol=2e-5)

        import heedful.nn
        for name in {PROGRAMS}:
            torch.export.load(io.BytesIO(gzip.open(f"programs/{{name}}.pt2.gz").read()))
    """)


def program_at(path):
    """As a function of its inputs, on the kind of device that it was made for."""
    device = DEVICE if path.name.startswith("triton") else "cpu"
    if path.name.startswith("triton") and device == "cpu":
        prepare_interpreter()
    program = move_to_device_pass(cases.load_program(path), device).module()
    return torch.no_grad()(lambda inputs: program(*(x.to(device) for x in inputs)))


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program(name):
    record = load(f"programs/{name}.pt")
    run = program_at(V1 / f"programs/{name}.pt2.gz")
    for expected in record["outputs"]:
        assert_close(run(record["inputs"]), expected)


def test_the_programs_call_every_operator_and_each_still_takes_its_old_arguments():
    schemas = [torch._C.parse_schema(line) for line in (V1 / "programs/schemas.txt").read_text().splitlines()]
    nodes = [node for name in PROGRAMS for node in cases.load_program(V1 / f"programs/{name}.pt2.gz").graph.nodes]
    current = {node.target.name(): node.target._schema for node in nodes if str(node.target).startswith("heedful.")}
    assert set(current) == {schema.name for schema in schemas}
    assert len(schemas) == 13
    for old in schemas:
        assert current[old.name].is_backward_compatible_with(old), f"{old} has become {current[old.name]}"


@pytest.mark.parametrize("name", cases.REPORTS)
def test_a_json_report_has_all_its_old_keys(name, monkeypatch):
    command = importlib.import_module("heedful._tools.cli.check")
    monkeypatch.setattr(command, "checks", lambda checks=command.checks: checks()[:1])  # one has all the keys
    assert set((V1 / f"reports/{name}.txt").read_text().splitlines()) - set(cases.report_keys(name)) == set()
