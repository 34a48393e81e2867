"""From a kernel's function to its units, and from each of those to machine code."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm

from heedful._cpu.compiler import ir, private
from heedful._cpu.compiler.language import I8, I32, I64, Builder, intrinsic
from heedful._cpu.compiler.library import Library, Unit
from heedful._cpu.target import Target
from heedful._cpu.variant import Variant, compiling, current_variant

# Flush denormals to zero, mask all exceptions, round to nearest. Tiny softmax weights would otherwise send
# x86 multiplications to microcode, a hundred times slower.
_X86_FLOAT_MODE = 0x9FC0
_LIBRARY = Library()


def _write_entry(kernel: Callable[..., None], target: Target, b: Builder) -> None:
    """The kernel as a C function of up to three pointers. An `int` parameter gets the address."""
    if target.is_x86:
        callers_mode, our_mode = b.alloca(I32), b.alloca(I32)
        b.store(I32(_X86_FLOAT_MODE), our_mode)
        intrinsic(b, "llvm.x86.sse.stmxcsr", ir.VOID, callers_mode)
        intrinsic(b, "llvm.x86.sse.ldmxcsr", ir.VOID, our_mode)
    body = _LIBRARY.translated(kernel, "noinline")
    words = zip(b.function.args, body.args, strict=False)
    b.call(body, [b.ptrtoint(word, I64) if parameter.type is I64 else word for word, parameter in words])
    if target.is_x86:
        intrinsic(b, "llvm.x86.sse.ldmxcsr", ir.VOID, callers_mode)
    b.ret()


def units_of(kernel: Callable[..., None], symbol: str, variant: Variant, target: Target) -> Iterator[Unit]:
    """Each is translated when it is asked for, so LLVM can start on the first meanwhile."""
    with compiling(variant):
        entry = _LIBRARY.entry(symbol, [I8.as_pointer()] * 3, functools.partial(_write_entry, kernel, target))
    return _LIBRARY.units(entry)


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


def prepared(unit: Unit, target: Target, as_object: bool = True) -> Callable[[], bytes]:
    """The rest of the work, which takes nearly all the time. It holds no lock, so any thread may do it, once."""
    machine, context = _machine(target), llvm.create_context()
    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    module = llvm.parse_assembly(header + unit.text, context)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # The kernels spell out their own vectors and unrolling; LLVM's attempts only add compile time.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    pass_builder = llvm.create_pass_builder(machine, tuning)
    passes = llvm.create_new_module_pass_manager() if unit.is_optimal else pass_builder.getModulePassManager()

    def finish() -> bytes:
        with machine, context, module, tuning, pass_builder, passes:  # freed here, and not by whoever collects them
            private.run_passes(passes, module, pass_builder)
            return private.emit(machine, module, as_object)

    return finish


def assembly(kernel: Callable[..., None], symbol: str, target: Target) -> str:
    """Of all its units, in the current variant."""
    units = units_of(kernel, symbol, current_variant(), target)
    return "".join(prepared(unit, target, as_object=False)().decode() for unit in units)
