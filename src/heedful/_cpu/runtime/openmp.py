"""An OpenMP runtime's way to run `function(argument)` on its pool, as `parallel(function, argument, threads, 0)`."""

import ctypes
from typing import Any

from heedful._cpu.runtime.kernel import load_ir

_Parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_KMP_FUNCTIONS = "global_thread_num", "push_num_threads", "fork_call"

# The runtime passes a task two thread numbers before its arguments, and wants to be told where in the source it is.
_FORK = """
@unknown = private constant [23 x i8] c";unknown;unknown;0;0;;\\00"
@where = private global {{i32, i32, i32, i32, ptr}} {{i32 0, i32 2, i32 0, i32 22, ptr @unknown}}

define private void @task(ptr %global_number, ptr %team_number, ptr %function, ptr %argument) {{
  call void %function(ptr %argument)
  ret void
}}

define void @{name}(ptr %function, ptr %argument, i32 %threads, i32 %flags) {{
  %caller = call i32 inttoptr (i64 {global_thread_num} to ptr)(ptr @where)
  call void inttoptr (i64 {push_num_threads} to ptr)(ptr @where, i32 %caller, i32 %threads)
  call void (ptr, i32, ptr, ...) inttoptr (i64 {fork_call} to ptr)(
    ptr @where, i32 2, ptr @task, ptr %function, ptr %argument)
  ret void
}}
"""


def gnu_parallel(library: ctypes.CDLL) -> Any:
    return _Parallel(("GOMP_parallel", library))


def kmp_parallel(library: ctypes.CDLL) -> Any:
    """For Intel's and LLVM's runtimes, which on Windows have only their own interface."""
    addresses = {name: ctypes.cast(library[f"__kmpc_{name}"], ctypes.c_void_p).value for name in _KMP_FUNCTIONS}
    name = f"parallel_by_{addresses['fork_call']}"
    return _Parallel(load_ir(_FORK.format(name=name, **addresses), name))
