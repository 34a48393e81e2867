"""One rank of `test_distributed.py`. It runs every scenario in groups of 2, 3 and 4."""

import copy
import datetime
import os
import sys
import warnings
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import heedful
from heedful import distributed
from heedful.distributed import _schedule

LENGTHS = {2: [37, 20], 3: [30, 0, 27], 4: [1, 26, 3, 27]}  # of the slices
L = 57


def slice_of(x, axis, group, split="contiguous", lengths=None):
    lengths, rank = lengths or LENGTHS[group.size()], group.rank()
    firsts = lengths if split == "contiguous" else [(n + 1) // 2 for n in lengths]
    pieces = firsts + [n - first for n, first in zip(lengths, firsts, strict=True)][::-1]
    starts = [0, *accumulate(pieces)]
    return torch.cat([x.narrow(axis, starts[i], pieces[i]) for i in (rank, len(pieces) - 1 - rank)], axis)


def compare(group, single, sharded, inputs, axes, out_axes, split="contiguous", tolerance=2e-5, k_lengths=None):
    """`axes` has the sequence's axis in each input that is sliced. The others' gradients are summed over the ranks."""

    def own(x, axis, name=None):
        lengths = k_lengths if name in ("k", "v", "key_mask") else None
        return x if axis is None else slice_of(x, axis, group, split, lengths)

    def leaves(arguments):
        fixed = "alibi", "projection"
        trained = [n for n, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point() and n not in fixed]
        return {name: arguments[name].detach().requires_grad_() for name in trained}

    local = {name: own(x, axes.get(name), name) for name, x in inputs.items()}
    whole_leaves, local_leaves = leaves(inputs), leaves(local)
    expected, found = single(**inputs | whole_leaves), sharded(**local | local_leaves, group=group, split=split)
    upstream = [torch.randn_like(x) for x in expected]
    gradients = torch.autograd.grad(expected, list(whole_leaves.values()), upstream)
    own_upstream = [
        x / group.size() if axis is None else own(x, axis) for x, axis in zip(upstream, out_axes, strict=True)
    ]
    own_gradients = torch.autograd.grad(found, list(local_leaves.values()), own_upstream)
    pairs = {f"output {i}": (x, own(expected[i], out_axes[i]), expected[i]) for i, x in enumerate(found)}
    for name, gradient, whole in zip(local_leaves, own_gradients, gradients, strict=True):
        if name not in axes:
            dist.all_reduce(gradient := gradient.contiguous(), group=group)
        pairs[name] = gradient, own(whole, axes.get(name), name), whole
    for name, (a, b, whole) in pairs.items():
        allowed = tolerance * whole.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(a, b, rtol=0, atol=allowed, msg=lambda text, name=name: f"{name}: {text}")


def with_lse(function):
    return lambda **arguments: function(**arguments, return_lse=True)


def qkv(keys=L, heads=6, kv_heads=2, dtype=torch.float32):
    shapes = (2, heads, L, 16), (2, kv_heads, keys, 16), (2, kv_heads, keys, 24)
    return {name: torch.randn(shape).to(dtype) for name, shape in zip("qkv", shapes, strict=True)}


def every_option():
    options = {"mask": torch.rand(L, L) < 0.8, "bias": torch.randn(1, 6, L, L), "key_mask": torch.rand(2, L) < 0.8}
    options |= {"scale": torch.rand(6) / 2, "softcap": 5.0, "alibi": torch.rand(6) / 8, "sinks": torch.randn(6)}
    return options | {"window": (30, 9), "q_offset": torch.tensor([0, -7]), "dropout": 0.2, "seed": 3}


EXACT_AXES = {"q": -2, "k": -2, "v": -2, "key_mask": -1, "mask": -2, "bias": -2}


def exact(function, split):
    def scenario(group):
        def check(inputs, axes=EXACT_AXES, out_axes=(-2, -1), **settings):
            compare(group, with_lse(heedful.attention), with_lse(function), inputs, axes, out_axes, split, **settings)

        padded = qkv() | {"causal": True, "key_mask": torch.arange(L) >= torch.tensor([[40], [3]])}
        padded["k"][0, :, :40] = padded["v"][0, :, :40] = padded["q"][0, :, :40] = torch.nan
        for inputs in qkv(), qkv(kv_heads=6) | {"causal": True}, qkv(kv_heads=1) | {"window": (5, 2)}, padded:
            check(inputs)
        check(qkv() | every_option())
        check(qkv() | {"bias": torch.zeros(L, L).index_fill(0, torch.arange(8), -1e9)})
        check(qkv(dtype=torch.float64) | every_option(), tolerance=1e-6)
        check(qkv(dtype=torch.bfloat16) | {"causal": True}, tolerance=3e-2)
        check(qkv(90) | {"causal": True}, k_lengths=[90 - 9 * (group.size() - 1)] + [9] * (group.size() - 1))
        heads_last = {name: x.transpose(1, 2) for name, x in qkv().items()}
        check(heads_last | {"layout": "blhd", "bias": torch.randn(2, 6, 1, L)}, dict.fromkeys("qkv", 1), (1, -1))

    return scenario


def ring_on_triton(group):
    inputs = qkv(heads=1, kv_heads=1) | {"causal": True, "dropout": 0.2, "seed": 1}
    with mock.patch.object(_schedule, "LEAST_PART", 1024):
        ring = with_lse(lambda **arguments: distributed.ring_attention(**arguments, backend="triton"))
        compare(group, with_lse(heedful.attention), ring, inputs, EXACT_AXES, (-2, -1))


def linear(group):
    favor = {"feature_map": "favor", "projection": torch.from_numpy(heedful.random_projection(20, 16))}
    decay, padding = -torch.rand(2, 6, L) / 8, torch.rand(2, L) < 0.8
    decay[0, :, 45] = -torch.inf
    axes = {"q": -2, "k": -2, "v": -2, "key_mask": -1, "log_decay": -1}
    for options in favor, {}, {"feature_map": lambda x: torch.cat([x, -x], -1).exp(), "normalize": False}:
        for more in {}, {"causal": True}, {"causal": True, "log_decay": decay}:
            functions = map(with_lse, (heedful.linear_attention, distributed.linear_attention))
            compare(group, *functions, qkv() | options | more | {"key_mask": padding}, axes, (-2, -1))

    def continued(function):
        def attend(past, **arguments):
            _, state = heedful.linear_attention(*past, causal=True, return_state=True, **favor)
            out, state = function(**arguments, causal=True, state=state, return_state=True, **favor)
            return out, state["favor_values"] / state["favor_totals"][..., None, :]

        return attend

    inputs = qkv() | {
        "past": torch.randn(3, 2, 6, 5, 16),
        "v": torch.randn(2, 2, L, 16),
        "log_decay": -torch.rand(6, 1) / 9,
    }
    functions = map(continued, (heedful.linear_attention, distributed.linear_attention))
    compare(group, *functions, inputs, dict.fromkeys("qkv", -2), (-2, None))


def delta(group):
    def with_state(function):
        def attend(first, **arguments):
            out, state = function(**arguments, normalize_qk=True, state={"delta_values": first}, return_state=True)
            return out, state["delta_values"]

        return attend

    inputs = {"q": torch.randn(2, 2, L, 8), "k": torch.randn(2, 2, L, 8), "v": torch.randn(2, 4, L, 6)}
    inputs |= {"beta": torch.rand(2, 4, L) / 8, "channel_log_decay": -torch.rand(2, 4, L, 8) / 50}
    inputs |= {"key_mask": torch.rand(2, L) < 0.8, "first": torch.randn(2, 4, 8, 6)}
    axes = {"q": -2, "k": -2, "v": -2, "beta": -1, "channel_log_decay": -2, "key_mask": -1}
    compare(group, *map(with_state, (heedful.delta_attention, distributed.delta_attention)), inputs, axes, (-2, None))


def neighborhood(group):
    def check(*inner, **options):
        inputs = {name: torch.randn(2, L, *inner, heads, 8) for name, heads in zip("qkv", (4, 2, 2), strict=True)}
        functions = map(with_lse, (heedful.neighborhood_attention, distributed.neighborhood_attention))
        compare(group, *functions, inputs | options, dict.fromkeys(("q", "k", "v", "key_mask"), 1), (1, 1))

    for kernel, dilation, stride in (1, 1, 1), (7, 1, 1), (6, 3, 4), (57, 1, 1), (5, 11, 5), (14, 4, 3):
        for causal in False, True:
            check(kernel_size=kernel, dilation=dilation, stride=stride, causal=causal)
    extras = {"extra_keys": torch.randn(1, 3, 2, 8), "extra_values": torch.randn(2, 3, 2, 8), "scale": torch.rand(4)}
    for dropout in 0.0, 0.3:
        options = {"rpb": torch.randn(4, 9, 5), "key_mask": torch.rand(2, L, 6) < 0.7, "dropout": dropout, "seed": 2}
        check(6, kernel_size=(5, 3), dilation=2, **options, **extras)
    check(3, 4, kernel_size=3)


def helpers(group):
    x = torch.randn(3, 23, requires_grad=True)
    for split in "contiguous", "zigzag":
        whole = distributed.gather_sequence(
            distributed.split_sequence(x, 1, group=group, split=split), 1, group=group, split=split
        )
        assert torch.equal(whole, x)
        (gradient,) = torch.autograd.grad(whole.sum(), x)
        dist.all_reduce(gradient, group=group)
        assert (gradient == group.size()).all()
    pieces = 2 * group.size()
    own = distributed.split_sequence(torch.arange(pieces), 0, group=group, split="zigzag")
    assert own.tolist() == [group.rank(), pieces - 1 - group.rank()]


def traffic(group):
    """Elements sent, by rank."""

    def sent(function, *rows, **options):
        with (
            mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as ring,
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
        ):
            function(*rows, group=group, **options)
        moves = [move for call in ring.call_args_list for move in call.args[0] if move.op is dist.isend]
        shares = [sum(call.args[3]) - call.args[3][rank] for call in exchange.call_args_list]
        return sum(move.tensor.numel() for move in moves) + sum(shares) // 4

    rank, later, rows = group.rank(), group.size() - 1 - group.rank(), torch.randn(3, 1, 1, 40, 8)
    assert sent(distributed.ring_attention, *rows) == 2 * 40 * 8 * (group.size() - 1)
    assert sent(distributed.ring_attention, *rows, causal=True) == 2 * 40 * 8 * later
    assert sent(distributed.ring_attention, *rows, window=(5, 2)) == 2 * 8 * (5 * (later > 0) + 2 * (rank > 0))
    assert sent(distributed.linear_attention, *rows, causal=True) == (8 + 3) * 8 * (group.size() - 1)
    maps = rows.transpose(2, 3)
    assert sent(distributed.neighborhood_attention, *maps, 7) == 2 * 8 * 3 * ((later > 0) + (rank > 0))


def unseeded_dropout_under_checkpointing(group):
    torch.manual_seed(group.rank())
    q, k = torch.randn(2, 1, 4, 9, 8)
    for function in distributed.ring_attention, distributed.ulysses_attention:
        v = torch.ones(1, 4, 9, 1, requires_grad=True)
        out = checkpoint(function, q, k, v, dropout=0.5, group=group, use_reentrant=False)
        sums = torch.stack([out.sum().detach(), torch.autograd.grad(out.sum(), v)[0].sum()])
        dist.all_reduce(sums, group=group)
        torch.testing.assert_close(sums[0], sums[1])  # both are the sum of the weights that were kept
        assert out.std() > 0.1


def disagreements(group):
    odd, (q, k, v) = group.rank() == 1, torch.randn(3, 1, 4, 6, 8)
    ring, projection = distributed.ring_attention, heedful.random_projection(4, 8, seed=int(odd))
    mistakes = {
        "disagree on right: rank 0 has None, and rank 1 has 0": lambda: ring(q, k, v, causal=odd, group=group),
        r"disagree on v: .*length, 8\).*length, 7\)": lambda: ring(q, k, v[..., : 8 - odd], group=group),
        "disagree on q: .*taking a gradient": lambda: ring(q.clone().requires_grad_(odd), k, v, group=group),
        "disagree on the function": lambda: (distributed.ulysses_attention if odd else ring)(q, k, v, group=group),
        "disagree on projection": lambda: distributed.linear_attention(
            q, k, v, feature_map="favor", projection=projection, group=group
        ),
        "disagree on kernels": lambda: distributed.neighborhood_attention(q, k, v, 3 + odd, group=group),
        "on rank 1, k and v must have the same length": lambda: ring(q, k, v[:, :, odd:], group=group),
        "on rank 1, q must be a PyTorch tensor": lambda: ring(q.numpy() if odd else q, k, v, group=group),
        "on rank 1, bias must broadcast": lambda: ring(q, k, v, bias=torch.ones(6, 6 if odd else 1), group=group),
        "on rank 0, split must be 'contiguous'": lambda: distributed.linear_attention(
            q, k, v, split="zigzag", group=group
        ),
        "has no option 'casual'": lambda: ring(q, k, v, casual=True, group=group),
        "needs a head for each": lambda: distributed.ulysses_attention(q[:, :1], k[:, :1], v[:, :1], group=group),
        "must fit in spatial axis 0": lambda: distributed.neighborhood_attention(q, k, v, 17, group=group),
    }
    for words, mistake in mistakes.items():
        with pytest.raises((ValueError, TypeError), match=words) as caught:
            mistake()
        messages = [None] * group.size()
        dist.all_gather_object(messages, repr(caught.value), group)
        assert len(set(messages)) == 1
    assert ring(q, k, v, group=group).shape == q.shape


def device_mesh(_):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "sequence"))
    torch.manual_seed(mesh["data"].get_local_rank())
    rows, group = torch.randn(3, 1, 2, 10, 8), mesh["sequence"]
    out = distributed.ring_attention(*distributed.split_sequence(rows, group=group), group=group)
    torch.testing.assert_close(distributed.gather_sequence(out, group=group), heedful.attention(*rows))
    with pytest.raises(ValueError, match="one dimension"):
        distributed.ring_attention(*rows, group=mesh)


def data_parallel(group):
    import transformers
    from torch.distributed.fsdp import fully_shard

    from heedful import nn

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 16}
    config = transformers.BertConfig(**sizes, vocab_size=9, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    bert, real = (
        transformers.BertModel(config, add_pooling_layer=False),
        torch.arange(12) < torch.tensor([[12], [5], [7], [3]]),
    )
    layers = nn.Attention(16, 2), nn.CosineAttention(16, 2), nn.PerformerAttention(16, 2, redraw_interval=1)
    layers = torch.nn.Sequential(*layers, nn.NeighborhoodAttention(16, 2, kernel_size=(3,), rpb=True))
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True), 2)
    x, mesh = torch.randn(4, 12, 16), dist.device_mesh.DeviceMesh.from_group(group, "cpu")
    ids = torch.randint(9, (4, 12))
    cases = [
        (layers, lambda model: model, lambda model, rows: model(x[rows])),
        (bert, lambda model: model.encoder.layer, lambda model, rows: model(ids[rows], real[rows])[0][real[rows]]),
        (encoder, lambda model: model.layers, lambda model, rows: model(x[rows], None, ~real[rows])[real[rows]]),
    ]

    def sharded(model, blocks):
        for block in (*blocks(model), model):
            fully_shard(block, mesh=mesh)
        return model

    def trained(model, forward, rows, factor):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            (forward(model, rows).sin().sum() * factor).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters()]

    for model, blocks, forward in cases:
        expected = trained(copy.deepcopy(model), forward, slice(None), 1)
        ours = model if model is layers else heedful.accelerate(model)
        wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(ours), process_group=group)
        for each in wrapped, sharded(copy.deepcopy(ours), blocks):
            with torch.profiler.profile() as profiler:
                found = trained(each, forward, slice(group.rank(), None, 2), 2)
            assert any(event.name == "heedful::attention_backward" for event in profiler.events())
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


SCENARIOS = {
    "ring": (exact(distributed.ring_attention, "contiguous"), (2, 3, 4)),
    "zigzag": (exact(distributed.ring_attention, "zigzag"), (2, 3, 4)),
    "ulysses": (exact(distributed.ulysses_attention, "contiguous"), (2, 3, 4)),
    **{each.__name__: (each, (2, 3, 4)) for each in (linear, delta, neighborhood, helpers, traffic, disagreements)},
    **{each.__name__: (each, (2,)) for each in (unseeded_dropout_under_checkpointing, data_parallel, ring_on_triton)},
    "device_mesh": (device_mesh, (4,)),
}


def join(folder, rank, size, seconds):
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    return timeout


def run_scenarios(folder, rank, size):
    size, world = int(size), min(int(size) + 1, 4)
    timeout, _schedule.LEAST_PART = join(folder, rank, world, 300), 8  # so that short spans have several parts
    group = dist.new_group(list(range(world - size, world)), timeout)  # its ranks are not the world's
    for name, (scenario, sizes) in SCENARIOS.items():
        torch.manual_seed(0)
        if size in sizes and rank >= world - size:
            scenario(group)
            print(f"passed {name}", flush=True)
    dist.destroy_process_group()


def die_midway(folder, rank):
    join(folder, rank, 3, 60)
    rows = torch.randn(3, 1, 2, 20, 8, requires_grad=True)
    out = distributed.ring_attention(*rows)
    dist.barrier()
    if rank == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"[Cc]onnection|[Tt]imed out"):
        out.sum().backward()
    print("noticed")


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3]), *sys.argv[4:])
