"""The number formats. Each is one row of `FORMATS`, and the templates that name it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Tolerances:
    """How far right answers may be apart in a format, as shares of the largest output."""

    operand: float = 0.0
    """For a kernel that reads it. Zero where the kernel's reference rounds in the same way."""
    result: float = 0.0
    """For a kernel that stores its result in it."""
    attention: float = 0.0
    """For attention that multiplies in it, where a near tie in the softmax may round either way."""
    reordered: float = 0.0
    """For a model under other configs. A sum in another order may round to the next narrow value,
    and later layers spread the step."""
    output: float = 0.0
    """For a model's output in it, beside another runtime's."""


@dataclass(frozen=True)
class NumberFormat:
    name: str
    kind: Literal["float", "integer", "blocks", "cache"]
    """`blocks` is for a matmul's weights alone, as integers with a scale for every few of them.
    `cache` is for a decoder's keys and values, as integers with a scale for each row."""
    bits: int
    """Of one weight, without its scale."""
    dtypes: tuple[str, ...]
    """That of its weights in memory, and then that of its activations if they have another."""
    rounding_error: float
    """The relative error of an operand that was rounded to it from float32."""
    targets: tuple[str, ...] = ()
    """The kinds of target on which a float32 layer may be given it."""
    tolerances: Tolerances = Tolerances()


_CPU, _CUDA, _BOTH = ("cpu",), ("cuda",), ("cpu", "cuda")

# In float32 a reordered sum errs near 1e-6 and Winograd's F(4x4,3x3) near 1e-5. In float16, storing
# the result errs by 5e-4. One term dropped from a sum of 10,000 errs near 1e-2.
_FLOAT64 = Tolerances(operand=1e-9, result=1e-9, output=1e-4)
_FLOAT32 = Tolerances(operand=1e-4, result=1e-4, output=1e-4)
_FLOAT16 = Tolerances(operand=3e-3, result=3e-3, reordered=1e-2, output=1e-2)
_BFLOAT16 = Tolerances(result=4e-3, attention=1e-2, reordered=5e-2, output=1e-2)
_INT16 = Tolerances(attention=1e-3, reordered=1e-2)
_INT8 = Tolerances(attention=1e-2, reordered=0.3)

FORMATS = {
    row.name: row
    for row in (
        NumberFormat("float64", "float", 64, ("float64",), 0.0, (), _FLOAT64),
        NumberFormat("float32", "float", 32, ("float32",), 0.0, (), _FLOAT32),
        NumberFormat("int8", "integer", 8, ("int8", "uint8"), 2.0**-6, _BOTH, _INT8),
        NumberFormat("float16", "float", 16, ("float16",), 2.0**-10, _CUDA, _FLOAT16),
        NumberFormat("int16", "integer", 16, ("int16", "uint16"), 2.0**-10, _CPU, _INT16),
        NumberFormat("tf32", "float", 32, ("float32",), 2.0**-10, _CUDA),
        NumberFormat("int4", "blocks", 4, ("uint8",), 2.0**-3, _BOTH),
        NumberFormat("int5", "blocks", 5, ("uint8",), 2.0**-4, _BOTH),
        NumberFormat("int6", "blocks", 6, ("uint8",), 2.0**-5, _BOTH),
        NumberFormat("int8_blocks", "blocks", 8, ("uint8",), 2.0**-6, _BOTH),
        NumberFormat("bfloat16", "float", 16, ("bfloat16",), 2.0**-8, _BOTH, _BFLOAT16),
        NumberFormat("cache8", "cache", 8, ("int8",), 2.0**-7),
        NumberFormat("cache16", "cache", 16, ("int16",), 2.0**-15),
    )
}
"""Those that a layer may be given come in the order in which they are likely to be fastest."""

LAYER_FORMATS = tuple(name for name, row in FORMATS.items() if row.targets)
BLOCK_FORMATS = tuple(name for name, row in FORMATS.items() if row.kind == "blocks")
CACHE_FORMATS = tuple(name for name, row in FORMATS.items() if row.kind == "cache")


def block_format(bits: int) -> str:
    return next(name for name in BLOCK_FORMATS if FORMATS[name].bits == bits)


def formats_on(target_kind: str) -> tuple[str, ...]:
    """The formats that a float32 layer may be given on a `cpu` or a `cuda` target."""
    return tuple(name for name, row in FORMATS.items() if target_kind in row.targets)


def tolerances_of(dtype: str) -> Tolerances:
    """Those of the first format that lies in memory as this dtype. All zero if there is none."""
    return next((row.tolerances for row in FORMATS.values() if dtype in row.dtypes), Tolerances())


def require_elementwise(name: str) -> None:
    """For a task's field, which may come from a log: both operands must be able to have it."""
    if name not in FORMATS or FORMATS[name].kind in ("blocks", "cache"):
        raise ValueError(f"there is no product in {name}")
