"""LLVM IR text to a CPU's object code or assembly."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tunecli.targets.cpu.features import feature_string
from tunecli.targets.forks import hold_across_forks
from tunecli.targets.target import CpuTarget

_in_llvm = llvm.ffi.lib._lock
"""What llvmlite holds during each call. It has no public name."""

# A child that is forked while another thread is inside LLVM would wait for that thread for ever.
hold_across_forks(_in_llvm)


@cache
def initialise_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@cache
def _machine(target: CpuTarget) -> Any:
    initialise_llvm()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=feature_string(target),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


def _simplified(modules: tuple[str, ...], target: CpuTarget) -> Any:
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
    # Templates tile, vectorise and unroll for themselves, and the code generator hoists and shares
    # what is left. LLVM's standard pipeline takes five times as long as these.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(linked, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return linked


@contextmanager
def _code_generator(target: CpuTarget) -> Iterator[Any]:
    """Without loop strength reduction, which is most of an unrolled tile's build.

    The switch belongs to the whole process, where others may use LLVM too, so it is put back.
    """
    with _in_llvm:
        llvm.set_option("tunecli", "-disable-lsr=1")
        try:
            yield _machine(target)
        finally:
            llvm.set_option("tunecli", "-disable-lsr=0")


def compile_object(target: CpuTarget, *modules: str) -> bytes:
    """One position-independent object file from the modules, linked."""
    module = _simplified(modules, target)
    with _code_generator(target) as machine:
        return machine.emit_object(module)


def compile_assembly(target: CpuTarget, *modules: str) -> str:
    module = _simplified(modules, target)
    with _code_generator(target) as machine:
        return machine.emit_assembly(module)
