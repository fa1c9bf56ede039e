"""Vectors of float32 from and to memory that holds a narrower type."""

from tunecli.ir import half
from tunecli.ir.values import Pointer, Value
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget


def converts_float16(target: CpuTarget) -> bool:
    """Whether it has instructions for that. Otherwise LLVM would call a helper."""
    return target.architecture == "aarch64" or "f16c" in target.features


def load_floats(k: CpuKernel, source: Pointer, mask: Value | None = None) -> Value:
    lanes = k.target.lanes
    if source.dtype == "bfloat16":
        return half.from_bfloat16_bits(k, k.load(source.as_dtype("uint16"), lanes, mask))
    if source.dtype != "float16":
        return k.cast(k.load(source, lanes, mask), "float32")
    bits = k.load(source.as_dtype("uint16"), lanes, mask)
    if converts_float16(k.target):
        return k.cast(k.bitcast(bits, "float16"), "float32")
    return half.from_half_bits(k, bits)


def store_floats(k: CpuKernel, destination: Pointer, x: Value, mask: Value | None = None) -> None:
    if destination.dtype == "float32":
        k.store(destination, x, mask)
    elif destination.dtype == "bfloat16":
        k.store(destination.as_dtype("uint16"), half.to_bfloat16_bits(k, x), mask)
    elif converts_float16(k.target):
        k.store(destination.as_dtype("uint16"), k.bitcast(k.cast(x, "float16"), "uint16"), mask)
    else:
        k.store(destination.as_dtype("uint16"), half.to_half_bits(k, x), mask)
