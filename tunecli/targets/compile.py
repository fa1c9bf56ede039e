"""LLVM IR text to object code, assembly or PTX."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tunecli.targets.features import feature_string
from tunecli.targets.target import CpuTarget, CudaTarget, Target

_generating = threading.Lock()


@cache
def initialise_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@cache
def _machine(target: Target) -> Any:
    initialise_llvm()
    if isinstance(target, CudaTarget):
        backend = llvm.Target.from_triple("nvptx64-nvidia-cuda")
        return backend.create_target_machine(cpu=f"sm_{target.capability}", opt=3)
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=feature_string(target),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


def _simplified(modules: tuple[str, ...], target: Target) -> Any:
    machine = _machine(target)
    # A context keeps its types and constants for ever, so each build has its own.
    context = llvm.create_context()
    parsed = [llvm.parse_assembly(text, context) for text in modules]
    for module in parsed:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
    linked = parsed[0]
    for module in parsed[1:]:
        linked.link_in(module)
    linked.verify()
    # Templates vectorise and unroll for themselves.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    if isinstance(target, CudaTarget):
        passes = builder.getModulePassManager()
    else:
        # A CPU's code generator hoists and shares what these leave. The standard pipeline takes
        # five times as long.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
    passes.run(linked, builder)
    return linked


@contextmanager
def _code_generator(target: Target) -> Iterator[Any]:
    """Without loop strength reduction on a CPU, where it is most of an unrolled tile's build.

    The switch belongs to the whole process, where others may use LLVM too, so it is put back.
    """
    with _generating:
        llvm.set_option("tunecli", f"-disable-lsr={int(isinstance(target, CpuTarget))}")
        try:
            yield _machine(target)
        finally:
            llvm.set_option("tunecli", "-disable-lsr=0")


def compile_object(target: CpuTarget, *modules: str) -> bytes:
    """One position-independent object file from the modules, linked."""
    module = _simplified(modules, target)
    with _code_generator(target) as machine:
        return machine.emit_object(module)


def compile_assembly(target: Target, *modules: str) -> str:
    """Assembly, which for CUDA is PTX."""
    module = _simplified(modules, target)
    with _code_generator(target) as machine:
        return machine.emit_assembly(module)
