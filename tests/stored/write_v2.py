"""Write what commit dafc6c0 can save and `v1` lacks. A folder, once committed, never changes.

In `tests/`:

    TRITON_INTERPRET=1 PYTHONPATH=<a checkout of it>/src python -m stored.write_v2 stored/v2
"""

import json
import pickle
import sys
from importlib import metadata
from pathlib import Path

import jax
import numpy as np
import torch
from flax import nnx
from stored import cases, cases_v2
from stored.write import Exact, Linear, Neighborhood, model_inputs, randomized, with_gradients, write_program
from torch.fx.experimental.proxy_tensor import make_fx

import heedful


def write_layers(folder):
    for name in cases_v2.DELTA_LAYERS:
        layer, x = randomized(cases_v2.delta_layer(name)), torch.randn(cases.SEQUENCE)
        with torch.no_grad():
            _, state = layer(torch.randn(cases.SEQUENCE), return_state=True)
            record = {"state_dict": layer.state_dict(), "state": state, "input": x, "output": layer(x, state=state)}
        torch.save(record, folder / f"{name}.pt")
        torch.save(layer, folder / f"{name}.whole.pt")
        layer, x = cases_v2.flax_delta_layer(name, seed=0), jax.numpy.asarray(x.numpy())
        arrays = {"/".join(("state", *path)): value[...] for path, value in nnx.to_flat_state(nnx.state(layer))}
        np.savez(folder / f"{name}.flax.npz", input=x, output=layer(x), **arrays)
        (folder / f"{name}.flax.pickle").write_bytes(pickle.dumps(layer))
    model, tokens = cases_v2.performer_lm(), torch.randint(20, (2, 9))
    with torch.no_grad():
        _, state = model(tokens[:, :8], return_state=True)
        record = {"state_dict": model.state_dict(), "state": state, "input": tokens, "output": model(tokens)}
    torch.save(record, folder / "performer_lm.pt")
    torch.save(model, folder / "performer_lm.whole.pt")


def write_states(folder):
    for name, run in cases_v2.RECURRENCES.items():
        prompt, later = torch.rand(2, 4, *cases.HEADS).numpy()
        packing = {"cu_seqlens": np.array([0, 4, 9])} if name.endswith("packed") else {}
        _, state = run(*prompt, return_state=True, **packing)
        np.savez(folder / f"{name}.npz", inputs=later, output=run(*later, state=state, **packing), **packing, **state)
    documents, qkv = torch.arange(9) // 4, torch.randn(3, *cases.HEADS)
    mask = cases_v2.causal_documents(documents)
    torch.save({"mask": mask, "inputs": qkv, "output": heedful.attention(*qkv, mask=mask)}, folder / "block_mask.pt")


def generated(model, prompt, **options):
    return model.generate(prompt, max_new_tokens=5, return_dict_in_generate=True, **options)


def write_accelerated(folder):
    for file, (name, options) in cases_v2.ACCELERATED.items():
        model, inputs = randomized(cases_v2.MODELS[name]()), model_inputs()
        record = {"inputs": inputs, "original_output": cases_v2.model_output(name, model, *inputs)}
        # Saved after a call and a generation, with whatever those leave on the modules.
        record["output"] = cases_v2.model_output(name, heedful.accelerate(model, **options), *inputs)
        if hasattr(model, "generate") and model.can_generate():
            record["tokens"] = generated(model, inputs[1][:1]).sequences
        torch.save(record | {"model": model}, folder / f"{file}.pt")


def write_cache(path, name, model, prompt, **options):
    result = generated(model, prompt, **options)
    arguments = pickle.dumps((prompt, result.sequences, result.past_key_values))
    logits = cases.next_logits(name, model, *pickle.loads(arguments))
    torch.save({"arguments": pickle.loads(arguments), "logits": logits}, path)


def write_caches(folder):
    for file, (name, options) in cases_v2.CACHES.items():
        record = torch.load(folder.parent / "accelerated" / f"{name}.pt", weights_only=False)
        write_cache(folder / f"{file}.pt", name, record["model"], record["inputs"][1][:1], **options)


def write_linearized(folder):
    """These are accelerated too."""
    for name, options in cases.LINEARIZED.items():
        model, inputs = randomized(cases.MODELS[name]()), model_inputs()
        record = {"inputs": inputs, "original_output": cases.model_output(name, model, *inputs)}
        record["output"] = cases.model_output(name, heedful.accelerate(heedful.linearize(model, **options)), *inputs)
        torch.save(record | {"model": model}, folder / f"{name}.pt")
        model.save_pretrained(folder / name)
        if model.can_generate():
            write_cache(folder / f"{name}.cache.pt", name, model, inputs[1][:1])


class Delta(Exact):
    @staticmethod
    def inputs():
        return *torch.randn(3, *cases.HEADS), torch.rand(cases.HEADS), torch.arange(9)[None] != 3

    def forward(self, q, k, v, gates, key_mask):
        options = {"channel_log_decay": -gates / 2, "scale": 0.7, "key_mask": key_mask}
        first, state = cases_v2.RECURRENCES["delta"](q, k, v, gates, return_state=True, **options)
        packed = cases_v2.RECURRENCES["gated"](q, k, v, gates, cu_seqlens=torch.tensor([0, 4, 9]))
        return first, cases_v2.RECURRENCES["delta"](q, k, v, gates, state=state), packed


class Cosine(Exact):
    @staticmethod
    def inputs():
        return tuple(torch.randn(3, *cases.HEADS))

    def forward(self, q, k, v):
        return (heedful.cosine_attention(q, k, v, scale=3.0, causal=True),)


class Functions(Exact):
    @staticmethod
    def inputs():
        return *torch.randn(3, *cases.HEADS), torch.randn(2, 7), torch.arange(9) // 4

    def forward(self, q, k, v, table, documents):
        def score_mod(score, b, h, i, j):
            return torch.tanh(score) * 2 + table[h, (i - j).clamp(-3, 3) + 3] + (documents[j] % 2).float().sigmoid()

        return (heedful.attention(q, k, v, score_mod=score_mod, mask=cases_v2.causal_documents(documents)),)


class Paged(Exact):
    @staticmethod
    def inputs():
        table, lengths = torch.tensor([[3, 1], [0, 2]]), torch.tensor([7, 4])
        return torch.randn(2, 2, 2, 4), *torch.randn(2, 4, 4, 1, 4), table, lengths, torch.randn(2)

    def forward(self, q, k_pages, v_pages, table, lengths, sinks):
        options = {"window": (5, 0), "scale": 0.7, "softcap": 3.0, "sinks": sinks, "return_lse": True}
        return heedful.paged_attention(q, k_pages, v_pages, table, lengths, backend=self.backend, **options)


def with_tangents(module, inputs, order):
    """A graph that calls the operator of forward mode; in the second order, that of the Hessian too."""

    def step(q, *others):
        def loss(q):
            return sum(output.sin().sum() for output in module(q, *others))

        return torch.func.jvp(loss if order == 1 else torch.func.grad(loss), (q,), (q.cos(),))

    return make_fx(step)(*inputs)


def write_programs(folder):
    def write(name, module, inputs):
        write_program(folder / name, module, tuple(x.clone() for x in inputs))

    for kind in Delta, Cosine, Functions:
        name, inputs = f"cpu_{kind.__name__.lower()}", kind.inputs()
        write(name, kind("cpu"), inputs)
        write(f"{name}_gradients", with_gradients(kind("cpu"), inputs), inputs)
    for backend in "cpu", "triton":
        write(f"{backend}_paged", Paged(backend), Paged.inputs())
    for kind, order in (Exact, 2), (Neighborhood, 2), (Linear, 1):
        inputs = kind.inputs()
        write(f"cpu_{kind.__name__.lower()}_tangents", with_tangents(kind("cpu"), inputs, order), inputs)
    schemas = sorted(str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("heedful::"))
    (folder / "schemas.txt").write_text("\n".join(schemas) + "\n")


def write_reports(folder):
    for name in "info", "profile":
        (folder / f"{name}.txt").write_text("\n".join(cases.report_keys(name)) + "\n")


WRITERS = write_layers, write_states, write_programs, write_reports, write_linearized, write_accelerated, write_caches

if __name__ == "__main__":
    for write in WRITERS:
        folder = Path(sys.argv[1], write.__name__.removeprefix("write_"))
        folder.mkdir(parents=True)
        torch.manual_seed(0)
        write(folder)
    names = "torch", "transformers", "jax", "flax", "numpy", "diffusers", "timm"
    versions = {name: metadata.version(name) for name in names}
    Path(sys.argv[1], "versions.json").write_text(json.dumps(versions, indent=2) + "\n")
