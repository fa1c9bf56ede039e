"""LLVM IR text to PTX, or to the emulator's object code.

Both need LLVM's standard pipeline, which CPU kernels do without: GPU templates leave it to hoist
their addresses out of loops, and it is what lowers the emulator's coroutines.
"""

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tunecli.targets.cpu.compile import initialise_llvm
from tunecli.targets.cpu.features import feature_string
from tunecli.targets.cpu.host import host_target
from tunecli.targets.cuda.architectures import ptx_capability
from tunecli.targets.target import CudaTarget

# LLVM takes the first version that has the architecture, and `ldmatrix` came after sm_75.
_PTX_VERSIONS = {75: "+ptx65"}


def compile_ptx(text: str, target: CudaTarget) -> str:
    """In the oldest version of PTX that will do, so that old drivers accept it."""
    machine = _gpu_machine(ptx_capability(target))
    return machine.emit_assembly(_optimised(text, machine, level=1))


def compile_for_emulator(text: str, *, optimise: bool = False) -> bytes:
    """Object code for this machine. A kernel runs too briefly to repay being optimised."""
    level = 2 if optimise else 0
    machine = _host_machine(level)
    return machine.emit_object(_optimised(text, machine, level))


@cache
def _gpu_machine(capability: int) -> Any:
    initialise_llvm()
    backend = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    version = _PTX_VERSIONS.get(capability, "")
    return backend.create_target_machine(cpu=f"sm_{capability}", features=version, opt=3)


@cache
def _host_machine(level: int) -> Any:
    initialise_llvm()
    host = host_target()
    return llvm.Target.from_triple(host.triple).create_target_machine(
        cpu=host.cpu, features=feature_string(host), opt=level, reloc="pic", codemodel="small"
    )


def _optimised(text: str, machine: Any, level: int) -> Any:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Templates vectorise and unroll for themselves.
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module
