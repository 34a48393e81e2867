"""Write a folder of stored data with the heedful that is on the path. A folder, once committed, never changes.

`v1` is from commit 415b115. In `tests/`:

    TRITON_INTERPRET=1 PYTHONPATH=<a checkout of it>/src python -m stored.write stored/v1
"""

import gzip
import io
import json
import pickle
import sys
from importlib import metadata
from pathlib import Path

import jax
import numpy as np
import torch
from flax import nnx
from stored import cases
from torch.fx.experimental.proxy_tensor import make_fx

import heedful


def randomized(module):
    """Fresh biases are zeros and norms ones, which would hide that they were not loaded."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.normal_(std=0.5)
    return module.eval()


def write_torch_layers(folder):
    for name in cases.TORCH_LAYERS:
        layer = randomized(cases.torch_layer(name))
        shapes = cases.COMPAT_LAYERS[name][1] if name in cases.COMPAT_LAYERS else [cases.LAYERS[name][2]]
        inputs = [shape and torch.randn(shape) for shape in shapes]
        layer.train()(*inputs)  # so that a Performer has counted a call
        output = layer.eval()(*inputs).detach()
        torch.save({"state_dict": layer.state_dict(), "inputs": inputs, "output": output}, folder / f"{name}.pt")
        torch.save(layer, folder / f"{name}.whole.pt")


def write_flax_layers(folder):
    for name, (*_, shape) in cases.LAYERS.items():
        layer, x = cases.flax_layer(name, seed=0), torch.randn(shape).numpy()
        weights = nnx.state(layer, nnx.Param)
        nnx.update(layer, jax.tree.map(lambda weight: jax.numpy.asarray(torch.randn(weight.shape) / 2), weights))
        arrays = {"input": x, "output": layer(jax.numpy.asarray(x))}
        for path, variable in nnx.to_flat_state(nnx.state(layer)):
            value = jax.random.key_data(variable[...]) if isinstance(variable, nnx.RngKey) else variable[...]
            arrays["/".join(("state", *path))] = value
        np.savez(folder / f"{name}.npz", **arrays)
        try:
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(layer))
        except (AttributeError, pickle.PicklingError) as error:
            print(f"Flax's {name} does not pickle: {error}")


def write_states(folder):
    for name, options in cases.FEATURE_MAPS.items():
        prompt, later = torch.randn(3, *cases.HEADS).numpy(), torch.randn(3, 1, 2, 3, 4).numpy()
        _, state = heedful.linear_attention(*prompt, causal=True, return_state=True, **options)
        output = heedful.linear_attention(*later, causal=True, state=state, **options)
        np.savez(folder / f"{name}.npz", inputs=later, output=output, **state)
    layer, x = randomized(cases.torch_layer("performer_local")), torch.randn(2, 3, 8)
    with torch.no_grad():
        _, state = layer(torch.randn(cases.SEQUENCE), return_state=True)
        record = {"state_dict": layer.state_dict(), "state": state, "input": x, "output": layer(x, state=state)}
    torch.save(record, folder / "layer.pt")


def model_inputs():
    real = torch.arange(9) < torch.tensor([[9], [5]])
    return torch.randn(cases.SEQUENCE), torch.randint(2, 20, (2, 9)) * real, real


def write_accelerated(folder):
    for name in cases.ACCELERATED:
        model, inputs = randomized(cases.MODELS[name]()), model_inputs()
        record = {"inputs": inputs, "original_output": cases.model_output(name, model, *inputs)}
        # Saved after a call, with whatever that leaves on the modules.
        record["output"] = cases.model_output(name, heedful.accelerate(model), *inputs)
        torch.save(record | {"model": model}, folder / f"{name}.pt")


def write_linearized(folder):
    for name, options in cases.LINEARIZED.items():
        model, inputs = randomized(cases.MODELS[name]()), model_inputs()
        record = {"inputs": inputs, "original_output": cases.model_output(name, model, *inputs)}
        record["output"] = cases.model_output(name, heedful.linearize(model, **options), *inputs)
        torch.save(record | {"model": model}, folder / f"{name}.pt")
        model.save_pretrained(folder / name)
        if model.can_generate():
            prompt = inputs[1][:1]
            result = model.generate(prompt, max_new_tokens=7, return_dict_in_generate=True)
            arguments = pickle.dumps((prompt, result.sequences, result.past_key_values))
            logits = cases.next_logits(name, model, *pickle.loads(arguments))
            torch.save({"arguments": pickle.loads(arguments), "logits": logits}, folder / f"{name}.cache.pt")


class Exact(torch.nn.Module):
    """Every option has a value of its own, so that two which change places give another result."""

    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    @staticmethod
    def inputs():
        floats = [torch.randn(shape) for shape in (cases.HEADS, (1, 1, 9, 4), (1, 1, 9, 4), (1, 2, 9, 9), (2,))]
        return *floats, torch.rand(9, 9) < 0.8, torch.arange(9)[None] != 3

    def forward(self, q, k, v, bias, sinks, mask, key_mask):
        options = {"bias": bias, "sinks": sinks, "mask": mask, "key_mask": key_mask, "window": (5, 2)}
        options |= {"alibi": torch.tensor([0.5, 0.25]), "q_offset": 1}
        options |= {"scale": 0.7, "softcap": 3.0, "dropout": 0.2, "seed": 5}
        return heedful.attention(q, k, v, return_lse=True, backend=self.backend, **options)


class Packed(Exact):
    @staticmethod
    def inputs():
        return *(torch.randn(9, 2, 4) for _ in "qkv"), torch.tensor([0, 4, 9], dtype=torch.int32)

    def forward(self, q, k, v, cu_seqlens):
        return (heedful.varlen_attention(q, k, v, cu_seqlens, causal=True, backend=self.backend),)


class Linear(Exact):
    @staticmethod
    def inputs():
        qkv = [torch.randn(cases.HEADS) for _ in "qkv"]
        return *qkv, -torch.rand(1, 2, 9), torch.arange(9)[None] != 3

    def forward(self, q, k, v, log_decay, key_mask):
        options = {"causal": True, "key_mask": key_mask, "log_decay": log_decay, "backend": self.backend}
        options |= cases.FEATURE_MAPS["favor"]
        first, state = heedful.linear_attention(q, k, v, return_state=True, **options)
        return first, heedful.linear_attention(q, k, v, state=state, **options)


class Neighborhood(Exact):
    @staticmethod
    def inputs():
        return tuple(torch.randn(shape) for shape in (*[(1, 6, 4, 2, 4)] * 3, (2, 5, 3)))

    def forward(self, q, k, v, rpb):
        options = {"dilation": (2, 1), "rpb": rpb, "scale": 0.7, "backend": self.backend}
        return (heedful.neighborhood_attention(q, k, v, (3, 2), **options),)


def with_gradients(module, inputs):
    """A graph that calls the backward operator too."""

    def step(*inputs):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        loss = sum(output.sin().sum() for output in module(*inputs))
        return loss, *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])

    return make_fx(step)(*inputs)


def write_program(path, module, inputs, calls=1):
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's paths
    torch.export.save(program, archive := io.BytesIO())
    path.with_suffix(".pt2.gz").write_bytes(gzip.compress(archive.getvalue(), mtime=0))
    loaded = cases.load_program(path.with_suffix(".pt2.gz")).module()
    with torch.no_grad():
        outputs = [loaded(*inputs) for _ in range(calls)]
    torch.save({"inputs": inputs, "outputs": outputs}, path.with_suffix(".pt"))


def write_programs(folder):
    for kind in Exact, Packed, Linear, Neighborhood:
        name, inputs = kind.__name__.lower(), kind.inputs()
        write_program(folder / f"cpu_{name}", kind("cpu"), inputs)
        for backend in "cpu", "triton":
            write_program(folder / f"{backend}_{name}_gradients", with_gradients(kind(backend), inputs), inputs)
    layer = randomized(cases.torch_layer("performer")).train()
    write_program(folder / "cpu_redrawing_performer", layer, (torch.randn(cases.SEQUENCE),), calls=3)
    schemas = sorted(str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("heedful::"))
    (folder / "schemas.txt").write_text("\n".join(schemas) + "\n")


def write_reports(folder):
    for name in cases.REPORTS:
        (folder / f"{name}.txt").write_text("\n".join(cases.report_keys(name)) + "\n")


WRITERS = write_torch_layers, write_flax_layers, write_states, write_accelerated, write_linearized
WRITERS += write_reports, write_programs

if __name__ == "__main__":
    for write in WRITERS:
        folder = Path(sys.argv[1], write.__name__.removeprefix("write_"))
        folder.mkdir(parents=True)
        torch.manual_seed(0)
        write(folder)
    versions = {name: metadata.version(name) for name in ("torch", "transformers", "jax", "flax", "numpy")}
    Path(sys.argv[1], "versions.json").write_text(json.dumps(versions, indent=2) + "\n")
