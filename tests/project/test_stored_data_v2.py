"""What `stored/v2` adds to `stored/v1` still opens too. `stored/write_v2.py` made it, and it is never written again."""

import json
import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from processes import python
from project.test_stored_data import assert_close, program_at
from stored import cases, cases_v2

import heedful

V2 = Path(__file__).parents[1] / "stored" / "v2"
PROGRAMS = sorted(path.stem for path in V2.glob("programs/*.pt"))


def load(name):
    return torch.load(V2 / name, weights_only=False)


@pytest.mark.parametrize("name", cases_v2.DELTA_LAYERS)
def test_a_delta_layers_weights_pickle_and_state(name):
    record, layer = torch.load(V2 / f"layers/{name}.pt", weights_only=True), cases_v2.delta_layer(name)
    layer.load_state_dict(record["state_dict"])
    for module in layer, load(f"layers/{name}.whole.pt"):
        assert_close(module(record["input"], state=record["state"]), record["output"])


@pytest.mark.parametrize("name", cases_v2.DELTA_LAYERS)
def test_a_flax_delta_layers_state_and_pickle(name):
    record, layer = np.load(V2 / f"layers/{name}.flax.npz"), cases_v2.flax_delta_layer(name, seed=1)
    weights = {tuple(path.split("/")[1:]): jnp.asarray(record[path]) for path in record if path.startswith("state/")}
    nnx.update(layer, nnx.from_flat_state(weights))
    for module in layer, pickle.loads((V2 / f"layers/{name}.flax.pickle").read_bytes()):
        assert_close(np.array(module(jnp.asarray(record["input"]))), record["output"])


@torch.no_grad()
def test_a_performer_language_models_pickle_and_state():
    record, model = load("layers/performer_lm.pt"), load("layers/performer_lm.whole.pt")
    assert_close(model(record["input"]), record["output"])
    assert_close(model(record["input"][:, 8:], state=record["state"]), record["output"][:, 8:])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize("name", cases_v2.RECURRENCES)
def test_a_state_continues(name, convert):
    state = {key: convert(array) for key, array in np.load(V2 / f"states/{name}.npz").items()}
    inputs, expected, bounds = state.pop("inputs"), state.pop("output"), state.pop("cu_seqlens", None)
    assert_close(cases_v2.RECURRENCES[name](*inputs, state=state, cu_seqlens=bounds), expected)


def test_a_pickled_block_mask():
    record = load("states/block_mask.pt")
    assert_close(heedful.attention(*record["inputs"], mask=record["mask"]), record["output"])


def check_pickled_model(file):
    (name, options), record = cases_v2.ACCELERATED[file], load(f"accelerated/{file}.pt")
    model, inputs, original = record["model"], record["inputs"], cases_v2.MODELS[name]()
    report = heedful.acceleration_report(model)
    assert report.changed
    assert ("int8" in str(report)) == ("quantize" in options)
    for each in model, pickle.loads(pickle.dumps(model)), heedful.accelerate(pickle.loads(pickle.dumps(model))):
        found = cases_v2.model_output(name, each, *inputs)
        if "quantize" in options:  # each instruction set rounds in its own way
            assert (
                0
                < (found - record["original_output"]).norm()
                < 3 * (record["output"] - record["original_output"]).norm()
            )
        else:
            assert_close(found, record["output"])
            if "tokens" in record:
                assert torch.equal(each.generate(inputs[1][:1], max_new_tokens=5), record["tokens"])
    heedful.restore(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in original.modules()]
    assert b"heedful" not in pickle.dumps(model)
    assert_close(cases_v2.model_output(name, model, *inputs), record["original_output"])


@pytest.mark.parametrize("file", [file for file in cases_v2.ACCELERATED if file != "timm"])
def test_a_pickled_model_runs_generates_pickles_again_and_restores(file):
    check_pickled_model(file)


def test_a_pickled_timm_model():
    python("""
        from project.test_stored_data_v2 import cases_v2, check_pickled_model
        cases_v2.import_timm()
        check_pickled_model("timm")
    """)


@pytest.mark.parametrize(("file", "skips"), [("bert", False), ("bert_keep", False), ("bert_skip", True)])
@torch.no_grad()
def test_a_pickled_model_keeps_its_choice_of_padding(file, skips):
    record = load(f"accelerated/{file}.pt")
    _, tokens, real = record["inputs"]
    assert torch.equal(record["model"](tokens, real.long())[0].any(-1), real | (not skips))


@pytest.mark.parametrize("file", cases_v2.CACHES)
def test_generation_continues_from_a_pickled_cache(file):
    name, _ = cases_v2.CACHES[file]
    model = load(f"accelerated/{name}.pt")["model"]
    for change in lambda model: model, heedful.restore:
        record = load(f"caches/{file}.pt")
        assert_close(cases.next_logits(name, change(model), *record["arguments"]), record["logits"])


@pytest.mark.parametrize("name", cases.LINEARIZED)
def test_a_linearized_and_accelerated_models_pickle_checkpoint_and_cache(name):
    record, folder = load(f"linearized/{name}.pt"), V2 / "linearized" / name
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    for model in record["model"], heedful.linearize(getattr(transformers, architecture).from_pretrained(folder)):
        assert_close(cases.model_output(name, model, *record["inputs"]), record["output"])
        if model.can_generate():
            step = load(f"linearized/{name}.cache.pt")
            assert_close(cases.next_logits(name, model, *step["arguments"]), step["logits"])


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program(name):
    record = load(f"programs/{name}.pt")
    assert_close(program_at(V2 / f"programs/{name}.pt2.gz")(record["inputs"]), record["outputs"][0])


def test_the_programs_of_both_versions_call_every_operator_and_each_still_takes_its_old_arguments():
    never_saved = "heedful::random_integer(", "heedful::triton_attention_extended_backward("  # no export calls these
    lines = (V2 / "programs/schemas.txt").read_text().splitlines()
    schemas = [torch._C.parse_schema(line) for line in lines if not line.startswith(never_saved)]
    nodes = [node for path in V2.parent.glob("v[12]/programs/*.gz") for node in cases.load_program(path).graph.nodes]
    current = {node.target.name(): node.target._schema for node in nodes if str(node.target).startswith("heedful.")}
    assert set(current) == {schema.name for schema in schemas}
    for old in schemas:
        assert current[old.name].is_backward_compatible_with(old), f"{old} has become {current[old.name]}"


@pytest.mark.parametrize("name", ["info", "profile"])
def test_a_json_report_has_all_its_old_keys(name):
    assert set((V2 / f"reports/{name}.txt").read_text().splitlines()) - set(cases.report_keys(name)) == set()
