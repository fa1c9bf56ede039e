"""One context's registers for one plan, and the native calls that run it."""

import ctypes
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunecli.artifact.bytecode import Bytecode
from tunecli.artifact.plan import Plan
from tunecli.errors import InputError
from tunecli.ops.task import Array, Shape, numpy_type
from tunecli.runtime.arrays import OutputMemory, address_of
from tunecli.runtime.inputs import too_large
from tunecli.runtime.outputs import checked_output, filled_output
from tunecli.runtime.termination import POLL_S, check_termination
from tunecli.targets.cpu.interpreter_code import NO_MEMORY, PAUSED, Register
from tunecli.targets.cpu.pool import Pool

_POOL, _ARGUMENT = int(Register.POOL), int(Register.ARGUMENT)
_SIGNATURE = (ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)


@dataclass(frozen=True, eq=False)
class LoadedPlan:
    """What every context shares. Its executor keeps the code loaded."""

    plan: Plan
    bytecode: Bytecode
    interpreter: int
    kernels: Array
    """Their addresses."""
    weights: Array
    memory_bytes: int


class Frame:
    def __init__(self, loaded: LoadedPlan, arenas: Array) -> None:
        self._loaded, self._arenas = loaded, arenas
        self._plan, self._bytecode = plan, bytecode = loaded.plan, loaded.bytecode
        self._array = bytecode.registers.copy()
        # A memoryview takes half the time that NumPy needs for one element.
        self._registers = self._array.data
        self._address = self._array.ctypes.data
        for register, array in (
            (Register.REGISTERS, self._array),
            (Register.CODE, bytecode.code),
            (Register.ARENAS, arenas),
            (Register.WEIGHTS, loaded.weights),
            (Register.KERNELS, loaded.kernels),
        ):
            self._registers[register] = array.ctypes.data
        self._registers[Register.SLICE] = round(POLL_S * 1e9)
        self._interpret = ctypes.CFUNCTYPE(*_SIGNATURE)(loaded.interpreter)
        self._interpret_holding_gil = ctypes.PYFUNCTYPE(*_SIGNATURE)(loaded.interpreter)

        first = min((bytecode.symbols[one.name] for one in plan.symbols), default=0)
        self._sizes = self._registers[first : first + len(plan.symbols)]
        self._last_sizes: bytes | None = None
        results = {name for stage in plan.stages for name in stage.results}
        self._late = [(at, own) for at, own in enumerate(plan.outputs.values()) if own in results]
        self._early = {name: own for name, own in plan.outputs.items() if own not in results}
        self._memory: dict[str, OutputMemory] = {}
        """By buffer. A profile uses the same as a run, or it would time the faults of new pages."""
        self._outputs: list[tuple[str, OutputMemory, Shape, int, int]] = []

    def call(
        self, pool: Pool, inputs: tuple[Any, ...], given: Mapping[str, Any] | None
    ) -> list[Any] | None:
        """A whole run of a plan without fallbacks, or None if the inputs fail any check."""
        registers, bytecode = self._registers, self._bytecode
        registers[_ARGUMENT] = id(inputs)
        if self._interpret_holding_gil(self._address, bytecode.bind):
            return None
        if (sizes := self._sizes.tobytes()) != self._last_sizes:
            self._outputs, self._last_sizes = self._size_outputs(), sizes
        outputs = []
        for name, memory, shape, nbytes, register in self._outputs:
            if given and name in given:
                array = checked_output(name, given[name], shape, memory.dtype)
                registers[register] = address_of(array)
            else:
                try:
                    array, registers[register] = memory.array(shape, nbytes)
                except MemoryError as error:
                    raise self._error(NO_MEMORY) from error
            outputs.append(array)
        registers[_POOL] = pool.address()
        if status := self._interpret(self._address, bytecode.stages[0]):
            self._finish(status)
        for position, own in self._late:
            outputs.insert(position, self._result(own))
        if given and self._late:
            pairs = zip(self._plan.outputs, outputs, strict=True)
            return [filled_output(name, given, array) for name, array in pairs]
        return outputs

    def run(self, pool: Pool, stage: int, buffers: dict[str, Array], sizes: dict[str, int]) -> None:
        registers, bytecode, steps = self._registers, self._bytecode, self._plan.stages[stage]
        for name, size in sizes.items():
            if name in bytecode.symbols:
                registers[bytecode.symbols[name]] = size
        # The bytecode keeps the fault flags in registers, and checks them itself.
        kinds = self._plan.buffers
        used = {
            one: buffers[one] for one in steps.reads + steps.writes if kinds[one].kind != "fault"
        }
        for name, array in used.items():
            registers[bytecode.buffers[name]] = address_of(array)
        self._last_sizes = None
        self._set_room(sum(used[name].nbytes for name in steps.writes if name in used))
        registers[_POOL] = pool.address()
        if status := self._interpret(self._address, bytecode.stages[stage]):
            self._finish(status)
        sizes.update((one.name, registers[bytecode.symbols[one.name]]) for one in steps.sets)
        buffers.update((name, self._result(name)) for name in steps.results)

    def profile(
        self, pool: Pool, stage: int, buffers: dict[str, Array], sizes: dict[str, int]
    ) -> list[tuple[float, int]]:
        counts = [len(one.calls) for one in self._plan.stages[: stage + 1]]
        nanoseconds, runs = table = np.zeros((2, sum(counts)), np.int64)
        self._array[[Register.TIMES, Register.RUNS]] = nanoseconds.ctypes.data, runs.ctypes.data
        try:
            self.run(pool, stage, buffers, sizes)
        finally:
            self._array[[Register.TIMES, Register.RUNS]] = 0
        return [(spent * 1e-9, count) for spent, count in table.T[sum(counts[:-1]) :].tolist()]

    def host_array(self, buffer: str, shape: Shape) -> Array:
        memory = self._memory_of(buffer)
        return memory.array(shape, math.prod(shape) * memory.dtype.itemsize)[0]

    def _finish(self, status: int) -> None:
        """Go on with a run that has paused, or raise what ended it."""
        while status == PAUSED:
            check_termination()
            status = self._interpret(self._address, self._registers[Register.RESUME])
        if status:
            raise self._error(status)

    def _memory_of(self, buffer: str) -> OutputMemory:
        if buffer not in self._memory:
            self._memory[buffer] = OutputMemory(numpy_type(self._plan.buffers[buffer].dtype))
        return self._memory[buffer]

    def _shape(self, buffer: str) -> Shape:
        return tuple(self._registers[self._bytecode.shapes[buffer]].tolist())

    def _size_outputs(self) -> list[tuple[str, OutputMemory, Shape, int, int]]:
        outputs = []
        for name, own in self._early.items():
            memory = self._memory_of(own)
            shape, nbytes = self._shape(own), self._registers[self._bytecode.shapes[own].stop]
            outputs.append((name, memory, shape, nbytes, self._bytecode.buffers[own]))
        self._set_room(sum(output[3] for output in outputs))
        return outputs

    def _set_room(self, host_bytes: int) -> None:
        """A system that overcommits would grant more, and end the process once it is written."""
        room = self._loaded.memory_bytes - host_bytes
        if room < 0:
            raise self._error(NO_MEMORY)
        self._registers[Register.MEMORY] = room - sum(self._arenas[:, 1].tolist())

    def _result(self, buffer: str) -> Array:
        array = self.host_array(buffer, self._shape(buffer))
        source = self._registers[self._bytecode.buffers[buffer]]
        ctypes.memmove(address_of(array), source, array.nbytes)
        return array

    def _symbol_values(self) -> dict[str, int]:
        return {name: self._registers[at] for name, at in self._bytecode.symbols.items()}

    def _error(self, status: int) -> InputError:
        if status == NO_MEMORY:
            return too_large(self._plan, self._symbol_values())
        failure = self._bytecode.failures[status]
        if failure.kind == "index":
            return InputError(failure.message)
        values = " and ".join(f"{name} is {self._registers[at]}" for name, at in failure.values)
        found = f", but {values}" if values else ""
        return InputError(f"{failure.message}{found}; check the model's inputs")
