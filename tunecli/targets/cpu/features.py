"""Which instruction sets a named CPU has, according to LLVM."""

import subprocess
import sys
from functools import cache

from tunecli.errors import TargetError
from tunecli.targets.child_python import python_command, python_environment
from tunecli.targets.target import CpuTarget

# Only those that can turn up in a kernel. A hypervisor that hides the others, or a microcode
# update that adds one, must not make the same chip look like another.
_X86 = """
    sse2 sse3 ssse3 sse4.1 sse4.2 sse4a popcnt lzcnt bmi bmi2 tbm movbe clflushopt gfni
    avx avx2 fma fma4 xop f16c avxvnni avxifma avxneconvert avxvnniint8 avxvnniint16
    avx512f avx512cd avx512dq avx512bw avx512vl avx512ifma avx512vbmi avx512vbmi2 avx512vnni
    avx512bitalg avx512vpopcntdq avx512bf16 avx512fp16 avx10.1 avx10.2
    amx-tile amx-int8 amx-bf16 egpr ndd nf ccmp push2pop2 ppx zu
"""
_ARM = """
    neon fullfp16 fp16fml dotprod i8mm bf16 rdm complxnum fptoint sha3 lse rcpc rcpc-immo
    sve sve2 cssc mops
"""
KNOWN_FEATURES = {"x86_64": tuple(sorted(_X86.split())), "aarch64": tuple(sorted(_ARM.split()))}
ARM_DOT_PRODUCTS = {"dotprod": "asimddp", "i8mm": "i8mm", "bf16": "bf16"}
"""LLVM's names for them, with Linux's."""

_PROBE_TIMEOUT_S = 60


def identifying_features(target: CpuTarget) -> tuple[str, ...]:
    """The features that tell chips apart in a library, whose keys must not change.

    AMX, and the dot products of an AArch64 chip that LLVM cannot name, were not always detected.
    """
    unnamed = ARM_DOT_PRODUCTS if target.cpu == "generic" else ()
    return tuple(
        name for name in target.features if not name.startswith("amx-") and name not in unnamed
    )


def feature_string(target: CpuTarget) -> str:
    """The features as LLVM takes them. What the target lacks is off even if its CPU has it."""
    known = KNOWN_FEATURES[target.architecture]
    lacking = [f"-{name}" for name in known if name not in target.features]
    return ",".join(lacking + [f"+{name}" for name in target.features])


@cache
def named_features(triple: str, cpu: str, attributes: str = "") -> tuple[str, ...]:
    """The features of a CPU as `-mattr` changes them. LLVM may die of a name, so a child asks."""
    try:
        probe = subprocess.run(
            python_command(__name__, triple, cpu, attributes),
            env=python_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TargetError(f"cannot start Python to check the target: {error}") from error
    for line in probe.stderr.splitlines():
        # For AArch64, LLVM only warns and goes on with a generic CPU.
        if "not a recognized processor" in line:
            raise TargetError(
                f"LLVM knows no CPU called {cpu!r} for {triple}; use a name such as haswell, "
                "skylake-avx512 or znver4, or -mtriple=aarch64-linux-gnu with one such as "
                "neoverse-n1, or leave -mcpu out to detect this machine's"
            )
        if "not a recognized feature" in line:
            raise TargetError(
                f"LLVM knows no feature {line.split()[0]} for {triple}; correct -mattr"
            )
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"
        raise TargetError(
            f"LLVM cannot generate code for {cpu!r} on {triple} ({reason}); "
            "name a 64-bit CPU, or leave -mcpu and -mattr out"
        )
    return tuple(probe.stdout.split())


@cache
def probe_features(triple: str, cpu: str, attributes: str = "") -> tuple[str, ...]:
    """`named_features` in this process, for names that came from LLVM itself.

    llvmlite cannot list a CPU's features. But LLVM inlines a function only into a caller that has
    all of its features, so the functions that inlining removes give the answer.
    """
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    names = KNOWN_FEATURES[triple.partition("-")[0].replace("arm64", "aarch64")]
    lines = [f'target triple = "{triple}"', "@effect = external global i32"]
    for name in names:
        features = f"{attributes},+{name}".lstrip(",")
        lines.append(
            f'define internal void @"{name}"() "target-features"="{features}" '
            "{ store volatile i32 0, ptr @effect  ret void }"
        )
    calls = " ".join(f'call void @"{name}"()' for name in names)
    lines.append(f"define void @caller() {{ {calls} ret void }}")
    module = llvm.parse_assembly("\n".join(lines))
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=attributes)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    left = {function.name for function in module.functions}
    return tuple(name for name in names if name not in left)


if __name__ == "__main__":
    sys.stdout.write(" ".join(probe_features(*sys.argv[1:])))
