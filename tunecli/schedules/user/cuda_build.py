"""Building a CUDA kernel, and working out its launch."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tunecli.errors import BuildError, InvalidScheduleError
from tunecli.ops.task import Array
from tunecli.ops.user_kernel import Argument, UserKernel, Value
from tunecli.schedules.backend import Binary
from tunecli.schedules.template import Config
from tunecli.schedules.user.expressions import Expression
from tunecli.targets.cuda.architectures import MOST_BLOCKS, MOST_PARTS
from tunecli.targets.cuda.nvrtc import compile_cuda
from tunecli.targets.target import CudaTarget

_MOST_GRID = (MOST_BLOCKS, MOST_PARTS, MOST_PARTS)
_MOST_BLOCK = (1024, 1024, 64)
_NO_REDEFINING = "--diag-error=47"
"""A header's own definition of a parameter would otherwise win, with a mere warning."""
_PARAMETER = re.compile(r"\.([busf])(\d+)\b[^\[]*(?:\[(\d+)\])?")


@dataclass(frozen=True)
class GridLaunch:
    symbol: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    values: tuple[bytes | int, ...]
    """For each of the kernel's parameters, a scalar's bytes or an array's place."""
    variables: tuple[tuple[int, str], ...]
    """The place of each array that is copied to a variable, and that variable's symbol."""


class CudaBuilder:
    def __init__(
        self, task: UserKernel, source: Path, target: CudaTarget, scalars: Mapping[int, Array]
    ) -> None:
        self._task, self._source, self._target, self._scalars = task, source, target, scalars

    def build(self, config: Config) -> Binary:
        task, values = self._task, self._task.values_of(config)
        grid = _sides("grid", task.grid, values, _MOST_GRID)
        block = _sides("block", task.block, values, _MOST_BLOCK)
        shared_bytes = _size("shared_bytes", task.shared_bytes, values)
        variables = {
            at: argument.name for at, argument in enumerate(task.arguments) if argument.symbol
        }
        macros = [f"-D{name}={text}" for name, text in task.definitions(config).items()]
        flags = [f"-arch=sm_{self._target.capability}", "-I.", _NO_REDEFINING, *task.flags, *macros]
        names = [task.function, *(f"&{name}" for name in variables.values())]
        with contextlib.chdir(self._source.parent):
            compiled = compile_cuda(self._source.read_bytes(), self._source.name, flags, names)
        symbol, *symbols = compiled.symbols
        passed = self._values(compiled.ptx, symbol)
        copied = tuple(zip(variables, symbols, strict=True))
        return Binary(compiled.cubin, GridLaunch(symbol, grid, block, shared_bytes, passed, copied))

    def _values(self, ptx: str, symbol: str) -> tuple[bytes | int, ...]:
        """The driver copies bytes unchecked, so they are held to the entry point's declaration."""
        function = self._task.function
        entry = re.search(rf"\.entry\s+{re.escape(symbol)}\s*\(([^)]*)\)", ptx)
        if entry is None:
            raise BuildError(f"{function} is no kernel; declare it __global__")
        declared = [found for text in entry[1].split(",") if (found := _PARAMETER.search(text))]
        passed = [
            (at, argument) for at, argument in enumerate(self._task.arguments) if argument.passed
        ]
        if len(declared) != len(passed):
            raise BuildError(f"{function} takes {len(declared)} arguments, not {len(passed)}")
        return tuple(
            self._value(at, argument, found[1], int(found[2]) // 8 * int(found[3] or 1))
            for (at, argument), found in zip(passed, declared, strict=True)
        )

    def _value(self, place: int, argument: Argument, kind: str, size: int) -> bytes | int:
        """`kind` is PTX's: `f`, `s`, `u`, or `b` for bits of no declared type."""
        if argument.kind == "array":
            if size == 8 and kind != "f":
                return place
        elif (scalar := self._scalars[place]).dtype.kind in "biu" and kind != "f" and size <= 8:
            number, bits = int(scalar), 8 * size
            if -(1 << bits - 1) <= number < 1 << bits:
                return (number % (1 << bits)).to_bytes(size, "little")
        elif kind == "b" and scalar.nbytes == size:
            return scalar.tobytes()
        elif kind in "bf" and size in (2, 4, 8) and scalar.dtype.kind != "c":
            return np.asarray(scalar, f"<f{size}").tobytes()
        takes = {"f": "a float", "b": "a value"}.get(kind, "an integer")
        raise BuildError(
            f"{self._task.function} takes {takes} of {size} bytes where it is given "
            f"{argument.name}, a {argument.dtype} {argument.kind}"
        )


def _sides(
    what: str, texts: Sequence[str], values: Mapping[str, Value], limits: Sequence[int]
) -> tuple[int, ...]:
    sides = (*(_size(what, text, values) for text in texts), 1, 1)[:3]
    if not all(0 < side <= most for side, most in zip(sides, limits, strict=True)):
        raise InvalidScheduleError(f"the {what} is {sides}; its sides must be from 1 to {limits}")
    return sides


def _size(what: str, text: str, values: Mapping[str, Value]) -> int:
    """A fraction is rounded up, so that `1000 / BLOCK` blocks cover a thousand threads."""
    try:
        return math.ceil(Expression(text, values, f"the {what}").value(values))
    except (ArithmeticError, TypeError, ValueError) as error:
        raise InvalidScheduleError(f"the {what} {text!r} is no size: {error}") from error
