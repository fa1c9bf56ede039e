"""Floats of any width in memory, and float32 in registers."""

from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ir.half import from_bfloat16_bits, to_bfloat16_bits
from tunecli.ir.values import Pointer, Value


def load_floats(k: GpuKernel, first: Pointer, lanes: int) -> Value:
    return as_floats(k, k.load(as_stored(first), lanes), first.dtype)


def as_stored(pointer: Pointer) -> Pointer:
    """A bfloat16 is loaded and stored as its bits."""
    return pointer.as_dtype("uint16") if pointer.dtype == "bfloat16" else pointer


def as_floats(k: GpuKernel, stored: Value, dtype: str) -> Value:
    return from_bfloat16_bits(k, stored) if dtype == "bfloat16" else k.cast(stored, "float32")


def rounded(k: GpuKernel, x: Value, dtype: str) -> Value:
    """As a float dtype. A bfloat16 is given as its bits."""
    return to_bfloat16_bits(k, x) if dtype == "bfloat16" else k.cast(x, dtype)
