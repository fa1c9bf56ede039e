"""LLVM IR text to object code, assembly or PTX."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tunecli.targets.features import feature_string
from tunecli.targets.target import CudaTarget, Target

NVPTX_TRIPLE = "nvptx64-nvidia-cuda"


@cache
def initialise_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@cache
def _machine(target: Target) -> Any:
    initialise_llvm()
    if isinstance(target, CudaTarget):
        backend = llvm.Target.from_triple(NVPTX_TRIPLE)
        return backend.create_target_machine(cpu=f"sm_{target.capability}", opt=3)
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=feature_string(target),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


def _optimised(modules: tuple[str, ...], target: Target) -> Any:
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
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(linked, passes)
    return linked


def compile_object(target: Target, *modules: str) -> bytes:
    """One position-independent object file from the modules, linked."""
    return _machine(target).emit_object(_optimised(modules, target))


def compile_assembly(target: Target, *modules: str) -> str:
    """Assembly, which for CUDA is PTX."""
    return _machine(target).emit_assembly(_optimised(modules, target))
