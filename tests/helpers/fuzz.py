"""A seeded differential fuzz: every operation, in every framework, against the float64 formulas.

    python tests/helpers/fuzz.py FIRST_SEED COUNT [BACKEND ...]

Negative seeds are for the kinds in `ON_THE_CPU`, on the backend "cpu".
Inputs lie against pages that may not be touched, so a stray access kills the process; the last seed printed did it.
"""

import ctypes
import math
import mmap
import random
import sys
import traceback
import warnings
from pathlib import Path

import torch
from options import EDGES, OPTIONS, strided
from oracles import attention as oracle
from oracles import delta as delta_oracle
from oracles import linear as linear_oracle
from oracles import neighborhood as neighborhood_oracle
from oracles.packed import check as check_packed

import heedful
from heedful._frameworks import framework_of
from heedful._ops.cosine.operation import UNIT_ROWS
from heedful._ops.cosine.spec import UnitRowsCall
from heedful._ops.dispatch import compute
from heedful.compat import natten

DTYPES = torch.float32, torch.float32, torch.bfloat16, torch.float16
STYLES = "dense", "dense", "sliced", "spaced", "heads-last", "columns-first"


def guarded(x, at_end):
    """The same values and strides, starting or ending at a forbidden page."""
    if sys.platform == "win32" or x.numel() == 0:
        return x
    span = x.element_size() * (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)))
    size = -(-span // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for page in 0, mmap.PAGESIZE + size:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + page), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + at_end * (size - span)
    inside = memory[start : start + span].fill_(255).numpy()  # NaN between the elements
    return torch.from_numpy(inside).view(x.dtype).as_strided(x.shape, x.stride()).copy_(x)


def placed(draw, x):
    if not torch.is_tensor(x):
        return x
    return guarded(strided(x, draw.choice(STYLES)) if x.ndim > 2 else x, draw.random() < 0.5)


def arguments_of(draw, inputs, options):
    return [placed(draw, x) for x in inputs], {name: placed(draw, x) for name, x in options.items()}


def heads_and_dims(draw):
    kv_heads, sizes = draw.choice((1, 1, 2)), (2, 3, 8, 15, 16, 17, 32, 33, 64, 80, 129)
    return kv_heads * draw.choice((1, 1, 2, 3)), kv_heads, draw.choice(sizes), draw.choice((1, *sizes))


def length_of(draw):
    return draw.choice((draw.choice(EDGES), draw.choice(EDGES), draw.randint(1, 12), draw.randint(1, 400)))


def exact(draw, backend):
    (heads, kv_heads, *dims), batch, queries, keys = (
        heads_and_dims(draw),
        draw.choice((1, 2, 3)),
        length_of(draw),
        length_of(draw),
    )
    keys, options = draw.choice((keys, keys, queries, keys + 1100 * (queries < 9))), {}
    for name in draw.sample(list(OPTIONS), draw.randint(0, 4)):
        options |= OPTIONS[name](batch, heads, queries, keys)
    if "window" in options:
        options["window"] = tuple(draw.choice((None, 0, 1, draw.randint(0, keys))) for _ in range(2))
    inputs = oracle.qkv((batch,), heads, kv_heads, queries, keys, *dims, dtype=draw.choice(DTYPES))
    inputs, options = arguments_of(draw, inputs, options)
    oracle.check(*inputs, backend, draw.choice(("bhld", "blhd")), **options)


def packed(draw, backend):
    (heads, kv_heads, dim, value_dim), count, options = heads_and_dims(draw), draw.randint(1, 5), {}
    q_lengths, k_lengths = ([draw.choice((0, 1, length_of(draw), length_of(draw))) for _ in range(count)] for _ in "qk")
    for name in draw.sample(["causal", "window", "scales", "softcap", "alibi", "sinks", "dropout"], draw.randint(0, 4)):
        options |= OPTIONS[name](count, heads, 0, 0)
    dtype, spare = draw.choice(DTYPES), draw.choice((0, 5))
    shapes = (sum(q_lengths), heads, dim), (sum(k_lengths), kv_heads, dim), (sum(k_lengths), kv_heads, value_dim)
    inputs = [torch.cat([torch.randn(shape), torch.full((spare, *shape[1:]), math.nan)]).to(dtype) for shape in shapes]
    inputs, options = arguments_of(draw, inputs, options)
    check_packed(*inputs, q_lengths, k_lengths, backend, **options)


def linear(draw, backend):
    (heads, kv_heads, *dims), batch, causal = heads_and_dims(draw), draw.choice(((), (2,), (2, 1))), draw.random() < 0.7
    queries, name = min(length_of(draw), 200), draw.choice(("favor", "favor", "elu", "relu", "projected", "identity"))
    keys = queries if causal else min(length_of(draw), 200)
    options = linear_oracle.map_options(name, dims[0], draw.choice((1, 7, 16, 33, 70)))
    options |= {"causal": causal, "normalize": name != "identity" and draw.random() < 0.8}
    if draw.random() < 0.5:
        options["key_mask"] = torch.rand(*batch, keys) < draw.choice((0.1, 0.9))
    if causal and draw.random() < 0.5:
        options["log_decay"] = -torch.rand(draw.choice(((queries,), (heads, 1)))) * draw.choice((0.01, 0.1, 3))
    cuts = tuple(sorted(draw.randint(0, queries) for _ in range(draw.randint(0, 2) * causal)))
    inputs = oracle.qkv(batch, heads, kv_heads, queries, keys, *dims, dtype=draw.choice(DTYPES))
    inputs, options = arguments_of(draw, inputs, options)
    linear_oracle.check(*inputs, backend, draw.choice(("bhld", "blhd")), cuts, **options)


def neighborhood(draw, backend):
    (heads, kv_heads, dim, value_dim), axes, batch = heads_and_dims(draw), draw.randint(1, 3), draw.choice((1, 2))
    lengths = [draw.randint(1, (300, 20, 8)[axes - 1]) for _ in range(axes)]
    dilations = [min(draw.choice((1, 1, 2, 3)), length) for length in lengths]
    kernels = [draw.randint(1, length // dilation) for length, dilation in zip(lengths, dilations, strict=True)]
    options = {"kernel_size": kernels, "dilation": dilations, "causal": [draw.random() < 0.3 for _ in lengths]}
    options["stride"] = [draw.choice((1, draw.randint(1, kernel))) for kernel in kernels]
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "dim": dim, "value_dim": value_dim}
    sizes["dtype"] = draw.choice(DTYPES)
    _, keys, values = neighborhood_oracle.maps(draw.choice((1, 3, 100)), **sizes)
    choices = [{"rpb": neighborhood_oracle.rpb_for(heads, kernels)}, {"key_mask": torch.rand(batch, *lengths) < 0.7}]
    choices += [
        {"extra_keys": keys, "extra_values": values},
        {"dropout": 0.2, "seed": 3},
        {"scale": torch.rand(heads) / 2},
    ]
    for choice in draw.sample(choices, draw.randint(0, 4)):
        options |= choice
    inputs, options = arguments_of(draw, neighborhood_oracle.maps(*lengths, **sizes), options)
    neighborhood_oracle.check(*inputs, backend, **options)


def delta(draw, backend):
    (_, _, dim, value_dim), batch = heads_and_dims(draw), draw.choice(((), (2,)))
    length, decay = draw.choice((1, min(length_of(draw), 270))), draw.choice(("none", "token", "channel", "both"))
    given = delta_oracle.inputs(length, dim, value_dim, decay, draw.choice((0.01, 0.2, 20)), batch, draw.random() < 0.7)
    dtype, options = draw.choice(DTYPES), {"normalize_qk": draw.random() < 0.5}
    if draw.random() < 0.4:
        options["key_mask"] = torch.rand(*batch, length) < 0.8
    given = {name: placed(draw, x.to(dtype) if name in "qkv" else x) for name, x in given.items()}
    delta_oracle.check(backend, given, **options)


def unfused(draw, backend):
    """Whole numbers, so that the kernel and the bands must agree exactly."""
    axes, dim = draw.randint(1, 3), heads_and_dims(draw)[2]
    lengths = [draw.randint(1, (300, 20, 8)[axes - 1]) for _ in range(axes)]
    dilations = [min(draw.choice((1, 1, 2, 3)), length) for length in lengths]
    kernels = [draw.randint(1, min(length // step, 40)) for length, step in zip(lengths, dilations, strict=True)]
    options = {"kernel_size": kernels, "dilation": dilations, "is_causal": [draw.random() < 0.3 for _ in lengths]}
    qk, av = (getattr(natten, f"na{axes}d_{name}") for name in ("qk", "av"))
    rows, found = [placed(draw, x) for x in torch.randint(-2, 3, (4, 2, 2, *lengths, dim)).float()], []
    for dtype in torch.float32, torch.float64:
        q, k, v = (x.to(dtype).requires_grad_() for x in rows[:3])
        out = av(qk(q, k, **options), v, **options)
        found.append([x.double() for x in (out, *torch.autograd.grad(out, (q, k, v), rows[3].to(dtype)))])
    assert all(map(torch.equal, *found))


def small_windows(draw, backend):
    """With only the options that the kernels in quads take."""
    (heads, kv_heads, dim, value_dim), axes = heads_and_dims(draw), draw.randint(1, 3)
    lengths = [draw.randint(1, (300, 24, 8)[axes - 1]) for _ in range(axes)]
    dilations = [min(draw.choice((1, 1, 2, 3)), length) for length in lengths]
    kernels = [draw.randint(1, min(length // step, 8)) for length, step in zip(lengths, dilations, strict=True)]
    options = {"kernel_size": kernels, "dilation": dilations, "causal": [draw.random() < 0.3 for _ in lengths]}
    options |= draw.choice(({}, {"rpb": neighborhood_oracle.rpb_for(heads, kernels)}))
    sizes = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "value_dim": value_dim, "dtype": draw.choice(DTYPES)}
    inputs, options = arguments_of(draw, neighborhood_oracle.maps(*lengths, batch=draw.randint(1, 2), **sizes), options)
    neighborhood_oracle.check(*inputs, backend, **options)


def unit_rows(draw, backend):
    """Cosine attention's first step, on rows of any length."""
    shape, dtype = (2, 3, length_of(draw), heads_and_dims(draw)[2]), draw.choice(DTYPES)
    exponents = torch.randint(-25, 26, (*shape[:-1], 1)) * (dtype != torch.float16 and draw.random() < 0.5)
    rows, d_out = (placed(draw, x.to(dtype)) for x in (torch.randn(shape) * 10.0**exponents, torch.randn(shape)))
    exact_rows = rows.double().requires_grad_()
    lengths = exact_rows.norm(dim=-1, keepdim=True)
    found = compute(framework_of(rows), UNIT_ROWS, UnitRowsCall(rows.requires_grad_()), (), backend).out
    gradients = [
        torch.autograd.grad(y, x, d_out.to(y.dtype))[0] for x, y in ((rows, found), (exact_rows, exact_rows / lengths))
    ]
    rounding = 4 * torch.finfo(dtype).eps
    assert (found - exact_rows / lengths).abs().max() < rounding
    assert ((gradients[0] - gradients[1]) * lengths).abs().max() < rounding * d_out.abs().max()


def paged(draw, backend):
    from ops import test_paged

    (heads, kv_heads, *dims), queries, options = heads_and_dims(draw), draw.choice((1, 1, 2, 5, 40)), {}
    lengths, dtype = (
        [draw.choice((0, 1, 1, 5)) * length_of(draw) for _ in range(draw.randint(1, 3))],
        draw.choice(DTYPES),
    )
    for name in draw.sample(["scales", "softcap", "sinks"], draw.randint(0, 2)):
        options |= OPTIONS[name](len(lengths), heads, 0, 0)
    options["window"] = draw.choice((None, (draw.randint(0, 200), 0)))
    q = torch.randn(len(lengths), queries, heads, dims[0]).to(dtype)
    cache = test_paged.cache(lengths, draw.choice((1, 7, 16, 256)), kv_heads, *dims, dtype)
    test_paged.check(*(guarded(x, draw.random() < 0.5) for x in (q, *cache)), backend=backend, **options)


def sparse(draw, backend):
    from ops import test_sparse

    (heads, kv_heads, *dims), queries, keys, options = (
        heads_and_dims(draw),
        min(length_of(draw), 70),
        length_of(draw),
        {},
    )
    for name in draw.sample(["scales", "softcap", "sinks"], draw.randint(0, 2)):
        options |= OPTIONS[name](2, heads, 0, 0)
    indices = torch.randint(-1, keys, (2, draw.choice((1, kv_heads)), queries, length_of(draw)))
    inputs = *oracle.qkv((2,), heads, kv_heads, queries, keys, *dims, dtype=draw.choice(DTYPES)), indices
    inputs, options = arguments_of(draw, inputs, options)
    test_sparse.check(*inputs, backend, **options)


def int8_attention(draw, backend):
    from ops import test_int8_attention

    (heads, kv_heads, *dims), queries, keys, options = heads_and_dims(draw), length_of(draw), length_of(draw), {}
    for name in draw.sample(list(OPTIONS), draw.randint(0, 3)):
        options |= OPTIONS[name](2, heads, queries, keys)
    inputs = oracle.qkv((2,), heads, kv_heads, queries, keys, *dims, dtype=draw.choice(DTYPES))
    inputs, options = arguments_of(draw, inputs, options)
    with test_int8_attention.at_any_size():
        test_int8_attention.check(*inputs, tolerance=0.08, **options)


def functions(draw, backend):
    from ops import test_functions

    score, mask = (draw.choice([None, *names]) for names in (test_functions.SCORES, test_functions.MASKS))
    queries, keys = min(length_of(draw), 300), min(length_of(draw), 300)
    inputs = test_functions.inputs(queries, keys, draw.choice((1, 2, 4)), dim=heads_and_dims(draw)[2])
    options = draw.choice(({}, {"causal": True}, {"dropout": 0.2, "seed": 3}))
    test_functions.check(*(placed(draw, x) for x in inputs), score, test_functions.MASKS.get(mask), backend, **options)


@torch.no_grad()
def int8(draw, backend):
    """Each result's error is noise of about 1% of the product of its two rows' lengths, over the root of their size."""
    features, outputs, dtype = draw.choice((length_of(draw), 1100)), length_of(draw), draw.choice(DTYPES)
    layer = torch.nn.Linear(features, outputs, bias=False, dtype=dtype)
    x, weight = placed(draw, torch.randn(2, length_of(draw), features).to(dtype)), layer.weight.double()
    errors = heedful.accelerate(layer, quantize="int8")(x) - x.double() @ weight.T
    assert (errors.abs() <= 0.15 * x.double().norm(dim=-1, keepdim=True) * weight.norm(dim=-1) / features**0.5).all()


ON_ANY_BACKEND = exact, exact, packed, linear, neighborhood
ON_THE_CPU = delta, delta, unfused, small_windows, small_windows, unit_rows, paged, paged, functions, int8
ON_THE_CPU += sparse, int8_attention


def run_case(seed, backend):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    heedful.set_num_threads(draw.choice((1, 2, 7) if seed >= 0 else (1, 2, 7, 24)))
    kinds = ON_ANY_BACKEND if seed >= 0 else ON_THE_CPU
    kinds[seed % len(kinds)](draw, backend)


def _bridge(backends):
    through = []
    if any(name.startswith("jax") for name in backends):
        from jax_bridge import through_jax

        through.append(through_jax)
    if "triton" in backends:
        import gpu_bridge

        gpu_bridge.prepare_interpreter() if gpu_bridge.DEVICE == "cpu" else through.append(gpu_bridge.through_gpu)
    for wrap in through:
        for name in "attention", "varlen_attention", "linear_attention", "neighborhood_attention":
            setattr(heedful, name, wrap(getattr(heedful, name)))


def main(first, count, *backends):
    backends, failed = backends or ("cpu",), []
    warnings.simplefilter("ignore", RuntimeWarning)
    _bridge(backends)
    for seed in range(int(first), int(first) + int(count)):
        backend = backends[seed // 5 % len(backends)]
        print(f"seed {seed} on {backend}", flush=True)
        try:
            run_case(seed, backend)
        except Exception:
            failed.append(seed)
            print(f"FAILED seed {seed} on {backend}: {traceback.format_exc().splitlines()[-1]}", flush=True)
    sys.exit(f"failed: {failed}" if failed else 0)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # it borrows from some tests
    main(*sys.argv[1:])
