"""Compiles the Triton kernels for a GPU that is not here, through the same plans and the same JIT as a real call.

Run it without TRITON_INTERPRET, as `python gpu_compile.py TARGET CALL:DTYPE:DIM ...`. It prints a line of JSON for each
kernel. Its tensors are on the meta device, so a plan that read a value, and so waited for the GPU, would fail here.
"""

import json
import re
import subprocess
import sys
import tempfile
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

import heedful
from heedful._frameworks.torch import arrays, storage
from heedful._gpu import devices, launch

TARGETS = {  # with the shared memory that one program may have
    "sm_80": (GPUTarget("cuda", 80, 32), devices.AMPERE, 163 * 1024),
    "sm_86": (GPUTarget("cuda", 86, 32), devices.AMPERE, 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), devices.HOPPER, 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), devices.ROCM, 64 * 1024),
}


def calls(dtype, dim):
    def rows(*shape, dtype=dtype, trained=True):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trained and dtype.is_floating_point)

    def qkv(queries=4096, keys=4096, trained=True):
        return [rows(2, heads, n, dim, trained=trained) for heads, n in ((8, queries), (2, keys), (2, keys))]

    def every_option():
        options = {"mask": rows(4096, 4096, dtype=torch.bool), "bias": rows(1, 8, 4096, 4096), "key_mask": padding}
        options |= {"window": (512, 0), "softcap": 30.0, "alibi": rows(8, trained=False), "dropout": 0.1, "seed": 1}
        return heedful.attention(*qkv(), scale=rows(8), sinks=rows(8), q_offset=rows(2, dtype=torch.int64), **options)

    def neighborhood(*lengths, **options):
        return heedful.neighborhood_attention(*(rows(2, *lengths, 4, dim) for _ in range(3)), 7, **options)

    def with_state(length, **options):
        options |= {"causal": True, "return_state": True, "key_mask": padding[:, :length]}
        _, state = heedful.linear_attention(*qkv(length, length, length > 1), **options)
        return heedful.linear_attention(*qkv(length, length, length > 1), state=state, **options)[0]

    def paged(*queries, **options):
        q, k, v = (rows(*shape, dim, trained=False) for shape in ((*queries, 8), (512, 16, 2), (512, 16, 2)))
        table, lengths = rows(2, 256, dtype=torch.int32), rows(2, dtype=torch.int32)
        return heedful.paged_attention(q, k, v, table, lengths, **options)

    padding, extra = rows(2, 4096, dtype=torch.bool), rows(2, 4, 4, dim)
    favor = {"feature_map": "favor", "projection": rows(256, dim, dtype=torch.float32)}
    packed = [rows(8192, 8, dim) for _ in range(3)] + [rows(33, dtype=torch.int32)]
    return {
        "causal": lambda: heedful.attention(*[rows(2, 8, 4096, dim)] * 3, causal=True),
        "padded": lambda: heedful.attention(*qkv(4099, 4099), key_mask=rows(2, 4099, dtype=torch.bool), causal=True),
        "packed": lambda: heedful.varlen_attention(*packed, window=(512, 0)),
        "softcap": lambda: heedful.attention(*qkv(), softcap=30.0, causal=True),
        "bias": lambda: heedful.attention(*qkv(), bias=rows(1, 8, 4096, 4096)),
        "options": every_option,
        "decode": lambda: heedful.attention(*qkv(1, trained=False), key_mask=padding, causal=True),
        "paged": lambda: paged(2, 1),
        "paged-prefill": lambda: paged(4096, cu_seqlens_q=rows(3, dtype=torch.int32)),
        "ones": lambda: heedful.attention(*[rows(1, 1, dim)] * 3, window=(1, 1), q_offset=1, dropout=0.5, seed=1),
        "line": lambda: neighborhood(4096),
        "map": lambda: neighborhood(56, 56, rpb=rows(4, 13, 13), extra_keys=extra, extra_values=extra, dilation=2),
        "volume": lambda: neighborhood(8, 24, 24, causal=(True, False, False), stride=2),
        "favor": lambda: heedful.linear_attention(*qkv(), causal=True, **favor),
        "cross": lambda: heedful.linear_attention(*qkv(1), **favor),
        "decay": lambda: with_state(4096, log_decay=rows(8, 4096), **favor),
        "elu": lambda: heedful.linear_attention(*qkv(), causal=True),
        "step": lambda: with_state(1, log_decay=rows(8, 1, trained=False), **favor),
    }


def facts_of(compiled):
    if "amdgcn" in compiled.asm:
        code = compiled.asm["amdgcn"]
        registers, spilled = (int(re.search(rf"\.vgpr_{name}: +(\d+)", code)[1]) for name in ("count", "spill_count"))
    else:
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        code, registers, spilled = compiled.asm["ptx"], *map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    instructions = sorted(set(re.findall(r"wgmma|mma\.sync|v_mfma|cp\.async|\.tf32", code)))
    return {"shared": compiled.metadata.shared, "registers": registers, "spilled": spilled, "uses": instructions}


def main(name, *wanted):
    target, family, limit = TARGETS[name]
    driver = {"get_current_target": lambda: target, "get_current_device": int, "get_current_stream": int}
    triton.runtime.driver.set_active(types.SimpleNamespace(**driver))
    devices.describe, devices.refusal, seen = lambda _: devices.Device(family, 132), lambda *_: None, set()

    def compile_only(function, job, first, count, warps, stages):
        compiled = function.warmup(job, first, grid=(count,), num_warps=warps, num_stages=stages, **launch.OPTIONS)
        if compiled not in seen:
            seen.add(compiled)
            print(json.dumps({"call": call, "kernel": compiled.name, "limit": limit, **facts_of(compiled)}), flush=True)

    launch._start = compile_only
    arrays.holds_its_values = storage.holds_its_values = lambda _: True  # nothing is launched, so meta tensors will do
    for call in wanted:
        kind, dtype, dim = call.split(":")
        out = calls(getattr(torch, dtype), int(dim))[kind]()
        if out.requires_grad:
            out.backward(torch.empty_like(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
