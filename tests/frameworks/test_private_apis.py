"""Each outside library's private API is used in one file, and what that file uses is still there."""

import ast
import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import ENCODERS, GENERATORS, MIXTURES, build, inputs_for
from transformers import masking_utils

import heedful
from heedful._frameworks import transformers as of_transformers
from heedful._frameworks.torch import private

SOURCE = Path(heedful.__file__).parent
HOMES = {
    SOURCE / "_frameworks/torch/private.py",
    SOURCE / "_frameworks/transformers.py",
    SOURCE / "_cpu/compiler/private.py",
}
TREES = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
# Python's, which are documented, and the method that PyTorch documents for modules to override
DOCUMENTED = {
    "_replace",
    "_fields",
    "_fields_",
    "_run_module_as_main",  # as the interpreter itself runs a script
    "_field_defaults",
    "_asdict",
    "_make",
    "_value_",
    "_load_from_state_dict",
    "_getframe",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_other_file_touches_a_private_name_of_another_library():
    nodes = [node for path, tree in TREES.items() if path not in HOMES for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    ours |= {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)}
    assert used - ours - DOCUMENTED == set()

    imported = [
        f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
    ]
    imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert [name for name in imported if not name.startswith("heedful") and re.search(r"\._[^_]", name)] == []


def dotted(node):
    if isinstance(node, ast.Attribute):
        return dotted(node.value) and (*dotted(node.value), node.attr)
    return (node.id,) if isinstance(node, ast.Name) else None


def private_paths(module):
    paths = map(dotted, ast.walk(TREES[Path(module.__file__)]))
    return sorted({".".join(path) for path in paths if path and any(map(is_private, path[1:]))})


def assert_exists(path, roots):
    root, *names = path.split(".")
    owner = roots[root]
    for name in names:
        assert hasattr(owner, name), f"this release has no `{path}`; find what replaced it"
        owner = getattr(owner, name)


@pytest.mark.parametrize("path", private_paths(private))
def test_pytorch_still_has(path):
    examples = dict.fromkeys(("module", "container", "twin"), torch.nn.Linear(1, 1))
    examples |= {"tensor": torch.ones(1), "storage": torch.UntypedStorage(1), "operator": torch.ops.aten.mm.default}
    assert_exists(path, vars(private) | examples)


def test_pytorch_still_has_all_that_is_looked_up_by_name():
    assert private.MISSING == []


@pytest.mark.parametrize("path", private_paths(of_transformers))
def test_transformers_still_has(path):
    model = build(ENCODERS["t5"])
    examples = {"model": model, "model_class": type(model), "auto_class": transformers.AutoModel}
    examples |= {"attention": model.encoder.block[0].layer[0].SelfAttention}
    examples |= {"module": build(MIXTURES["mixtral"]).model.layers[0].mlp.experts}
    if path.endswith("post_expert_norm"):  # only a few types have one
        assert "_apply_post_expert_norm" in Path(transformers.integrations.moe.__file__).read_text()
        return
    if path.startswith(("manager", "allocator")):
        paging = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        manager = examples["manager"] = build(GENERATORS["llama"]).init_continuous_batching(None, paging)
        manager.warmup()
        examples["allocator"] = manager.batch_processor.cache.layer_to_allocator[0]
    assert_exists(path, examples | {"output_capturing": transformers.utils.output_capturing})


def test_transformers_still_names_its_attention_and_collects_outputs_as_it_did():
    model, collected = build(ENCODERS["bert"]), []
    assert (
        of_transformers.implementation_of(model.config)
        == getattr(model.config, of_transformers.IMPLEMENTATION)
        == "sdpa"
    )
    model.encoder.register_forward_hook(lambda *_: collected.extend(of_transformers.collected_outputs()))
    model(**inputs_for(model), output_hidden_states=True)
    assert collected == ["hidden_states"]
    hooks = private.hooks_of(model.encoder.layer[0])
    assert hooks and all(map(of_transformers.is_collecting_hook, hooks))  # noqa: PT018


@pytest.mark.parametrize(
    ("function", "window"),
    [
        (masking_utils.sliding_window_causal_mask_function(5), (4, 0)),
        (masking_utils.sliding_window_bidirectional_mask_function(5), (5, 5)),
        (masking_utils.chunked_causal_mask_function(5, torch.zeros(1, dtype=torch.long)), None),
    ],
)
def test_transformers_mask_functions_can_still_be_read(function, window):
    assert of_transformers.window_of(function) == window


def test_transformers_continuous_batching_can_still_be_wrapped_and_its_pages_read(monkeypatch):
    importlib.import_module("heedful.hf")
    batching, compared = transformers.generation.continuous_batching, []
    assert hasattr(batching.ContinuousBatchingManager.switch_to_cb_friendly_attn, "__wrapped__")
    stock = batching.PagedAttentionCache.update.__wrapped__

    def update(cache, key_states, value_states, layer_idx, kwargs):
        assert of_transformers.is_known_batch(cache, kwargs)
        rows = of_transformers.batch_of(cache.layer_to_allocator[layer_idx], kwargs)[2]
        key, value = stock(cache, key_states, value_states, layer_idx, kwargs)
        if len(rows):
            k_pages, v_pages = of_transformers.page_views(cache, layer_idx)
            ours = torch.cat([k_pages[rows[::4] // 4], v_pages[rows[::4] // 4]], -1).flatten(0, 1)[: len(rows)]
            is_known = of_transformers.is_continuous_batch(kwargs) and set(kwargs) >= of_transformers.BATCHING_KEYWORDS
            compared.append(is_known and torch.equal(ours, torch.cat([key, value], -1)[0].transpose(0, 1)))
        return key, value

    monkeypatch.setattr(batching.PagedAttentionCache, "update", update)
    options = transformers.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1)
    paging = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=8, max_batch_tokens=32)
    build(GENERATORS["llama"]).generate_batch([[5] * 9], options, continuous_batching_config=paging, progress_bar=False)
    assert compared == [True, True]


def test_llvmlite_still_has_the_calls_that_the_compiler_makes_without_its_lock():
    from llvmlite.binding import ffi

    for name, count in ("RunNewModulePassManager", 3), ("TargetMachineEmitToMemory", 4), ("GetBufferStart", 1):
        assert len(getattr(ffi.lib._lib, f"LLVMPY_{name}").argtypes) == count
