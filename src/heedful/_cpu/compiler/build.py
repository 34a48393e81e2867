"""Link a kernel's helpers into one module, optimise it, and emit machine code."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from heedful._cpu.compiler.language import I8, I32, Builder, intrinsic
from heedful._cpu.compiler.private import Translation, translate
from heedful._cpu.target import Target

# Flush denormals to zero, mask all exceptions, round to nearest. Tiny softmax weights would otherwise send
# x86 multiplications to microcode, a hundred times slower.
_X86_FLOAT_MODE = 0x9FC0


def _entry_module(body: Translation, symbol: str, target: Target) -> ir.Module:
    """The kernel as a C function of up to three pointers."""
    module = body.create_ir_module(symbol)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I8.as_pointer()] * 3), symbol)
    b = Builder(entry.append_basic_block())
    if target.is_x86:
        callers_mode, our_mode = b.alloca(I32), b.alloca(I32)
        b.store(I32(_X86_FLOAT_MODE), our_mode)
        intrinsic(b, "llvm.x86.sse.stmxcsr", ir.VoidType(), callers_mode)
        intrinsic(b, "llvm.x86.sse.ldmxcsr", ir.VoidType(), our_mode)
    body.emit_call(b, entry.args)
    if target.is_x86:
        intrinsic(b, "llvm.x86.sse.ldmxcsr", ir.VoidType(), callers_mode)
    b.ret_void()
    return module


def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # The CPU's name sets the tuning. It also implies features that a hypervisor may hide, so list those exactly.
    features = ["-sse3", "-prefer-256-bit"] if target.is_x86 and target.features else []
    features += [f"+{feature}" for feature in sorted(target.features)]
    # These come last, since adding a feature brings back whatever LLVM knows it to be built on.
    features += [f"-{feature}" for feature in sorted(target.absent_features)]
    triple = target.triple + "-elf" if "windows" in target.triple else target.triple  # the JIT loads only ELF there
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, features=",".join(features), opt=2, codemodel="jitdefault", jit=True
    )


def _optimised(kernel: Callable[..., None], symbol: str, target: Target) -> tuple[Any, Any]:
    body, machine, context = translate(kernel, "noinline"), _machine(target), llvm.create_context()
    module = llvm.parse_assembly(str(_entry_module(body, symbol, target)), context)
    for translation in body.reachable(set()):
        module.link_in(llvm.parse_assembly(translation.get_llvm_str(), context))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # The kernels spell out their own vectors and unrolling; LLVM's attempts only add compile time.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine, module


def object_code(kernel: Callable[..., None], symbol: str, target: Target) -> bytes:
    machine, module = _optimised(kernel, symbol, target)
    return machine.emit_object(module)


def assembly(kernel: Callable[..., None], symbol: str, target: Target) -> str:
    machine, module = _optimised(kernel, symbol, target)
    return machine.emit_assembly(module)
