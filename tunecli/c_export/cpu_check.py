"""Code that tells whether the CPU under it has a target's instruction sets."""

from collections import defaultdict

from tunecli.ir.builder import Builder
from tunecli.ir.module import Module
from tunecli.ir.types import INDEX, INT32
from tunecli.ir.values import Pointer, Value
from tunecli.targets.cpu.system import ARCH_PRCTL, REQUEST_STATE, TILE_STATE
from tunecli.targets.target import CpuTarget

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x80000000
X86_BITS = {
    (1, 0, _EDX): "sse2:26",
    (1, 0, _ECX): "sse3:0 ssse3:9 fma:12 sse4.1:19 sse4.2:20 movbe:22 popcnt:23 avx:28 f16c:29",
    (7, 0, _EBX): "bmi:3 avx2:5 bmi2:8 avx512f:16 avx512dq:17 avx512ifma:21 clflushopt:23 "
    "avx512cd:28 avx512bw:30 avx512vl:31",
    (7, 0, _ECX): "avx512vbmi:1 avx512vbmi2:6 gfni:8 avx512vnni:11 avx512bitalg:12 "
    "avx512vpopcntdq:14",
    (7, 0, _EDX): "amx-bf16:22 avx512fp16:23 amx-tile:24 amx-int8:25",
    (7, 1, _EAX): "avxvnni:4 avx512bf16:5 avxifma:23",
    (7, 1, _EDX): "avxvnniint8:4 avxneconvert:5 avxvnniint16:10 avx10.1:19 avx10.2:19 egpr:21 "
    "ndd:21 nf:21 ccmp:21 push2pop2:21 ppx:21 zu:21",
    (_EXTENDED + 1, 0, _ECX): "lzcnt:5 sse4a:6 xop:11 fma4:16 tbm:21",
}
"""The features that each leaf, subleaf and register of CPUID reports, with their bits."""
_SAVED_STATE = {"avx": 0x6, "avx512f": 0xE0, "amx-tile": 0x60000, "egpr": 0x80000}
"""The registers that the operating system must save, as bits of XCR0."""
_OSXSAVE, _AVX10_LEAF = 1 << 27, 0x24

# Machine code, since llvmlite can read assembly only for the machine that it runs on.
_CPUID, _XGETBV = "tunecli_cpuid", "tunecli_xgetbv"
_INSTRUCTIONS = {
    # push rbx; r8 = rdx; eax = edi; ecx = esi; cpuid; store eax, ebx, ecx, edx at r8; pop rbx
    _CPUID: "53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 4189500c 5b",
    # r8 = rdx; ecx = 0; xgetbv; store eax at r8
    _XGETBV: "4989d0 31c9 0f01d0 418900",
}

_HWCAP, _HWCAP2 = 16, 26
ARM_BITS = {
    "neon": (_HWCAP, 1, ""),
    "lse": (_HWCAP, 8, "LSE"),
    "fullfp16": (_HWCAP, 10, "FP16"),
    "rdm": (_HWCAP, 12, "RDM"),
    "complxnum": (_HWCAP, 14, "FCMA"),
    "rcpc": (_HWCAP, 15, "LRCPC"),
    "sha3": (_HWCAP, 17, "SHA3"),
    "dotprod": (_HWCAP, 20, "DotProd"),
    "sve": (_HWCAP, 22, "SVE"),
    "fp16fml": (_HWCAP, 23, "FHM"),
    "rcpc-immo": (_HWCAP, 26, "LRCPC2"),
    "sve2": (_HWCAP2, 1, "SVE2"),
    "fptoint": (_HWCAP2, 8, "FRINTTS"),
    "i8mm": (_HWCAP2, 13, "I8MM"),
    "bf16": (_HWCAP2, 14, "BF16"),
    "cssc": (_HWCAP2, 34, "CSSC"),
    "mops": (_HWCAP2, 43, "MOPS"),
}
"""Linux's word and bit for each feature, and Arm's name for it, which macOS goes by."""


def baseline_attributes(target: CpuTarget) -> str:
    """For a function that must run on every CPU of the target's architecture."""
    cpu, features = ("x86-64", "+sse2") if target.architecture == "x86_64" else ("generic", "+neon")
    return f'nounwind "target-cpu"="{cpu}" "target-features"="{features}"'


def cpu_fits(k: Builder, module: Module, target: CpuTarget) -> Value:
    """A bool. For a target with AMX it also asks Linux for the registers."""
    if target.architecture == "x86_64":
        return _x86_fits(k, module, target)
    fits = k.coerce(True, INDEX.of("bool"))
    for word, bit, name in (ARM_BITS[feature] for feature in target.features):
        if "apple" not in target.triple:
            fits &= (k.call("getauxval", INDEX, k.constant(word)) & 1 << bit).ne(0)
        elif name:
            answer, null = k.local("int64", 2), Pointer(k, "uint8", "null")
            k.store(answer, 0)
            k.store(answer + 1, 8)
            key = k.table(list(f"hw.optional.arm.FEAT_{name}\0".encode()), "uint8")
            k.call("sysctlbyname", INT32, key, answer, answer + 1, null, k.constant(0))
            fits &= k.load(answer).ne(0)
    return fits


def _x86_fits(k: Builder, module: Module, target: CpuTarget) -> Value:
    for name, digits in _INSTRUCTIONS.items():
        code = bytes.fromhex(digits)
        listed = f"[{len(code)} x i8] [{', '.join(f'i8 {byte}' for byte in code)}]"
        header = f"internal void @{name}(i32, i32, ptr) noinline {baseline_attributes(target)}"
        module.add(name, f"{header} prologue {listed}", Builder())
    answer = k.local("uint32", 4)

    def ask(instruction: str, leaf: int = 0, subleaf: int = 0, register: int = _EAX) -> Value:
        k.call(instruction, None, k.constant(leaf, INT32), k.constant(subleaf, INT32), answer)
        return k.cast(k.load(answer + register), "int64")

    masks: dict[tuple[int, int, int], int] = defaultdict(int)
    for place, bits in X86_BITS.items():
        for name, bit in (entry.split(":") for entry in bits.split()):
            if name in target.features:
                masks[place] |= 1 << int(bit)
    state = sum(bits for name, bits in _SAVED_STATE.items() if name in target.features)
    if "apple" in target.triple:  # It starts to save AVX-512's registers at their first use.
        state &= _SAVED_STATE["avx"]
    if state:
        masks[1, 0, _ECX] |= _OSXSAVE
    fits = k.variable(True, INDEX.of("bool"))
    for (leaf, subleaf, register), mask in masks.items():
        known = ask(_CPUID, leaf & _EXTENDED) >= leaf
        fits.set(fits.get() & known & (ask(_CPUID, leaf, subleaf, register) & mask).eq(mask))
    if "avx10.2" in target.features:
        fits.set(fits.get() & (ask(_CPUID, _AVX10_LEAF, 0, _EBX) & 0xFF >= 2))
    if state:
        with k.when(fits.get()):
            fits.set((ask(_XGETBV) & state).eq(state))
    if "amx-tile" in target.features and "linux" in target.triple:
        with k.when(fits.get()):
            words = map(k.constant, (ARCH_PRCTL, REQUEST_STATE, TILE_STATE))
            fits.set(k.call("syscall", INDEX, *words).eq(0))
    return fits.get()
