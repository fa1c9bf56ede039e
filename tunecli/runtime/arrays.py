"""NumPy arrays as generated code takes and fills them, at the least cost in Python."""

import ctypes
import sys
from functools import partial
from typing import Any

import numpy as np

from tunecli.artifact.assembler import Assembler, Operand, Value
from tunecli.artifact.bytecode import Require
from tunecli.artifact.plan import ALIGNMENT, CachePlan, Plan
from tunecli.errors import TargetError
from tunecli.ops.cache import PAST_SPARE, PAST_STORE
from tunecli.ops.task import Array, Shape, numpy_type
from tunecli.targets.cpu.interpreter_code import Op, Register

# Fields of PyObject, PyTupleObject and PyArrayObject, whose places every extension module has
# compiled into it.
_HEAD = object.__basicsize__
_TYPE, _ITEMS = _HEAD - 8, tuple.__basicsize__
_DATA, _RANK, _AXES, _STRIDES, _DTYPE, _FLAGS = (_HEAD + 8 * word for word in (0, 1, 2, 3, 5, 6))
_CONTIGUOUS_AND_ALIGNED = 0x101

_KEPT_BLOCKS = 2
"""A caller in a loop holds one output while the next is made. The largest is kept as well."""


def _check_offsets() -> None:
    """Generated code would read a changed layout as garbage, and could end the process."""

    def word(address: int) -> int:
        return ctypes.c_int64.from_address(address).value

    array = np.zeros((3, 5), np.float32)
    strided, holder, start = array[:, ::2], (array,), id(array)
    if not (
        sys.implementation.name == "cpython"
        and np.ndarray.__basicsize__ >= _FLAGS + 8
        and word(id(holder) + _ITEMS) == start
        and word(start + _TYPE) == id(np.ndarray)
        and word(start + _DATA) == array.ctypes.data
        and word(start + _RANK) & 0xFFFFFFFF == array.ndim
        and word(start + _DTYPE) == id(array.dtype)
        and word(start + _FLAGS) & _CONTIGUOUS_AND_ALIGNED == _CONTIGUOUS_AND_ALIGNED
        and word(id(strided) + _FLAGS) & _CONTIGUOUS_AND_ALIGNED != _CONTIGUOUS_AND_ALIGNED
        and word(word(start + _AXES) + 8) == array.shape[1]
        and word(word(start + _STRIDES)) == array.strides[0]
    ):
        raise TargetError(
            f"NumPy {np.__version__} on {sys.implementation.name} {sys.version.split()[0]} lays "
            "out arrays in a way that this tunecli does not know; upgrade tunecli, or use NumPy 2"
        )


_check_offsets()


def address_of(array: Array) -> int:
    """`array.ctypes.data`, at a third of its cost."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):  # It is read-only or empty.
        return array.ctypes.data


def read_array(
    plan: Plan, out: Assembler, require: Require, position: int, address: int
) -> list[Operand]:
    """Write the code that checks and reads one of a tuple of arrays, the entry's argument.

    In Python that takes a microsecond for each, and a decoder has sixty for every token.
    """
    name = plan.inputs[position]
    buffer = plan.buffers[name]
    rank = len(buffer.shape or ())
    array = out.fetch(Op.LOAD, Value(int(Register.ARGUMENT)), _ITEMS + 8 * position)

    def require_field(field: int, bits: int, expected: int) -> None:
        found = out.fetch(Op.AND, out.fetch(Op.LOAD, array, field), bits)
        require(Op.REQUIRE_EQUAL, found, expected)

    require_field(_TYPE, -1, id(np.ndarray))
    require_field(_DTYPE, -1, id(numpy_type(buffer.dtype)))
    require_field(_RANK, 0xFFFFFFFF, rank)
    require_dense = partial(require_field, _FLAGS, _CONTIGUOUS_AND_ALIGNED, _CONTIGUOUS_AND_ALIGNED)
    out.emit(Op.LOAD, address, array, _DATA)
    lengths = out.fetch(Op.LOAD, array, _AXES)
    axes = [out.fetch(Op.LOAD, lengths, 8 * axis) for axis in range(rank)]
    if plan.cache and name in (pasts := [tensor.past for tensor in plan.cache.tensors]):
        in_store = partial(_require_view, plan.cache, pasts.index(name), out, require, array, axes)
        out.branch(out.symbol(PAST_SPARE), in_store, require_dense)
    else:
        require_dense()
    return list(axes)


def _require_view(
    cache: CachePlan, number: int, out: Assembler, require: Require, array: Value, axes: list[Value]
) -> None:
    """Check that an array is the first positions of one tensor of the pasts' store."""
    tensor, times = cache.tensors[number], partial(out.compute, Op.MULTIPLY)
    capacity = out.compute(Op.ADD, axes[2], out.symbol(PAST_SPARE))
    offset = times(times(axes[0], capacity), cache.offsets[number])
    start = out.compute(Op.ADD, out.symbol(PAST_STORE), offset)
    require(Op.REQUIRE_EQUAL, out.fetch(Op.LOAD, array, _DATA), start)
    strides = out.fetch(Op.LOAD, array, _STRIDES)
    stride: Operand = numpy_type(tensor.dtype).itemsize
    for axis, length in ((3, tensor.depth), (2, capacity), (1, tensor.heads), (0, 1)):
        require(Op.REQUIRE_EQUAL, out.fetch(Op.LOAD, strides, 8 * axis), stride)
        stride = times(stride, length)


class _Block:
    """NumPy aligns to 16 bytes only, and then most vector stores would straddle two lines."""

    __slots__ = ("address", "capacity", "memory", "start", "unused")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.memory = np.empty(capacity + ALIGNMENT, np.uint8)
        address = address_of(self.memory)
        self.start = -address % ALIGNMENT
        self.address = address + self.start
        self.unused = sys.getrefcount(self.memory)
        """The count when no array lies in it. Every view, even of a view, adds one."""


class OutputMemory:
    """One output's arrays, in memory that is used again once the caller has let go of it.

    New memory costs a page fault every 4 KB, which can take longer than filling it.
    """

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self._blocks: list[_Block] = []

    def array(self, shape: Shape, nbytes: int) -> tuple[Array, int]:
        """With its address."""
        for block in self._blocks:
            # A small output that is kept must not hold on to a large block.
            fits = nbytes <= block.capacity <= 2 * nbytes
            if fits and sys.getrefcount(block.memory) == block.unused:
                break
        else:
            growing = any(one.capacity < nbytes for one in self._blocks)
            block = _Block(nbytes + nbytes // 4 * growing)
            kept = [block, *self._blocks[: _KEPT_BLOCKS - 1]]
            largest = max([block, *self._blocks], key=lambda one: one.capacity)
            self._blocks = kept if largest in kept else [*kept, largest]
        return np.ndarray(shape, self.dtype, block.memory, block.start), block.address
