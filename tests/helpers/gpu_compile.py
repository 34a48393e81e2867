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
from gpu_calls import calls
from triton.backends.compiler import GPUTarget

from heedful._frameworks.torch import arrays, storage
from heedful._gpu import devices, launch

TARGETS = {  # with the shared memory that one program may have
    "sm_80": (GPUTarget("cuda", 80, 32), devices.AMPERE, 163 * 1024),
    "sm_86": (GPUTarget("cuda", 86, 32), devices.AMPERE, 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), devices.HOPPER, 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), devices.BLACKWELL, 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), devices.ROCM, 64 * 1024),
}


def inner_loop(assembly):
    """The instructions of the shortest loop that multiplies matrices: that over the blocks which need no hiding."""
    labels, instructions, loops = {}, [], []
    for line in assembly.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif re.match(r"\s+/\*[0-9a-f]+\*/", line):
            instructions.append(line)
            if (jump := re.search(r"BRA.*(\.L_x_\d+)", line)) and jump[1] in labels:
                loops.append("\n".join(instructions[labels[jump[1]] :]))
    # A wait may lie at the kernel's end and jump back, but such a span holds the exit too.
    loops = [x for x in loops if ("MMA" in x or x.count("FFMA") > 100) and "MUFU.EX2" in x and "EXIT" not in x]
    return min((loop.count("\n") + 1 for loop in loops), default=None)


def facts_of(compiled):
    loop = None
    if "amdgcn" in compiled.asm:
        code = compiled.asm["amdgcn"]
        registers, spilled = (int(re.search(rf"\.vgpr_{name}: +(\d+)", code)[1]) for name in ("count", "spill_count"))
    else:
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
            loop = inner_loop(
                subprocess.check_output(
                    [triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True, stderr=subprocess.DEVNULL
                )
            )
        code, registers, spilled = compiled.asm["ptx"], *map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    instructions = sorted(set(re.findall(r"tcgen05\.mma|wgmma|mma\.sync|v_mfma|cp\.async|\.tf32", code)))
    facts = {"shared": compiled.metadata.shared, "registers": registers, "spilled": spilled, "uses": instructions}
    return facts | {"loop": loop and loop * compiled.metadata.num_warps}  # of all its warps, in one step


def main(name, *wanted):
    target, family, limit = TARGETS[name]
    driver = {"get_current_target": lambda: target, "get_current_device": int, "get_current_stream": int}
    triton.runtime.driver.set_active(types.SimpleNamespace(**driver))
    devices.describe, devices.refusal, seen = lambda _: devices.Device(family, 132), lambda *_: None, set()

    def compile_only(function, job, first, count, variant, warps, stages):
        compiled = launch.compile_for(function, job, warps, stages)
        if compiled not in seen:
            seen.add(compiled)
            print(json.dumps({"call": call, "kernel": compiled.name, "limit": limit, **facts_of(compiled)}), flush=True)

    launch._start = compile_only
    arrays.holds_its_values = storage.holds_its_values = lambda _: True  # nothing is launched, so meta tensors will do
    for call in wanted:
        kind, dtype, dim = call.split(":")
        out = calls(getattr(torch, dtype), int(dim), "meta")[kind]()
        if out.requires_grad:
            out.backward(torch.empty_like(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
