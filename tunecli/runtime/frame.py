"""One context's registers for one plan, and the native calls that run it."""

import ctypes
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tunecli.artifact.bytecode import Bytecode
from tunecli.artifact.plan import Plan
from tunecli.errors import InputError
from tunecli.ops.cache import CACHE_SYMBOLS, SPARE, STORE
from tunecli.ops.generic import RUN
from tunecli.ops.task import Array, Shape, numpy_type
from tunecli.runtime.arrays import OutputMemory, address_of
from tunecli.runtime.cache import KeptCache, Lease, Store
from tunecli.runtime.inputs import too_large
from tunecli.runtime.outputs import checked_output, filled_output
from tunecli.runtime.termination import POLL_S, check_termination
from tunecli.targets.cpu.interpreter_code import NO_MEMORY, PAUSED, Register
from tunecli.targets.cpu.pool import Pool

_POOL, _ARGUMENT = int(Register.POOL), int(Register.ARGUMENT)

_SizedOutput: TypeAlias = tuple[int, str, OutputMemory, Shape, int, int]
"""Its position, name, memory, shape, bytes and register."""
Profile: TypeAlias = tuple[list[tuple[float, int]], dict[str, int]]
"""The seconds and the runs of each kernel's call, and the symbols' values."""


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
    cache: KeptCache | None
    runs: Iterator[int] = field(default_factory=itertools.count)
    """A context's own count would give two threads the same seeded numbers."""


@dataclass(frozen=True)
class _Outputs:
    """Those that a run does not put in a cache's store, each with its position and its buffer."""

    early: list[tuple[int, str, str]]
    """With their names too. They are made before the run."""
    late: list[tuple[int, str]]
    """The run works their shapes out."""

    @classmethod
    def of(cls, plan: Plan, stored: list[int]) -> "_Outputs":
        results = {name for stage in plan.stages for name in stage.results}
        others = [(at, *pair) for at, pair in enumerate(plan.outputs.items()) if at not in stored]
        return cls(
            [(at, name, buffer) for at, name, buffer in others if buffer not in results],
            [(at, buffer) for at, _, buffer in others if buffer in results],
        )


class Frame:
    def __init__(self, loaded: LoadedPlan, arenas: Array) -> None:
        self._loaded, self._arenas = loaded, arenas
        self._plan, self._bytecode = plan, bytecode = loaded.plan, loaded.bytecode
        self._array = bytecode.registers.copy()
        # A memoryview takes half the time that NumPy needs for one element.
        self._registers = self._array.data
        for register, array in (
            (Register.REGISTERS, self._array),
            (Register.CODE, bytecode.code),
            (Register.ARENAS, arenas),
            (Register.WEIGHTS, loaded.weights),
            (Register.KERNELS, loaded.kernels),
        ):
            self._registers[register] = array.ctypes.data
        self._registers[Register.SLICE] = round(POLL_S * 1e9)
        # Arguments that are converted once halve the time of a call through ctypes.
        address = ctypes.c_void_p.from_param(self._array.ctypes.data)
        self._interpret = partial(ctypes.CFUNCTYPE(ctypes.c_int64)(loaded.interpreter), address)
        self._entries = [ctypes.c_int64.from_param(entry) for entry in bytecode.stages]
        self._fails_to_bind = partial(
            ctypes.PYFUNCTYPE(ctypes.c_int64)(loaded.interpreter),
            *(address, ctypes.c_int64.from_param(bytecode.bind)),
        )

        first = min((bytecode.symbols[one.name] for one in plan.symbols), default=0)
        self._sizes = self._registers[first : first + len(plan.symbols)]
        self._last_sizes: tuple[bytes, bool] | None = None
        self._cache_symbols = [bytecode.symbols[own.name] for own in CACHE_SYMBOLS if plan.cache]
        self._run_register = bytecode.symbols.get(RUN.name)
        self._all_outputs = _Outputs.of(plan, [])
        self._unstored_outputs = _Outputs.of(plan, loaded.cache.positions if loaded.cache else [])
        self._memory: dict[str, OutputMemory] = {}
        """By buffer. A profile uses the same as a run, or it would time the faults of new pages."""
        self._outputs: list[_SizedOutput] = []

    def call(
        self, pool: Pool, inputs: tuple[Any, ...], given: Mapping[str, Any] | None
    ) -> list[Any] | None:
        """A whole run of a plan without fallbacks, or None if the inputs fail any check."""
        self._registers[_ARGUMENT] = id(inputs)
        cache = self._loaded.cache
        if cache is None or not cache.serves(inputs):
            if cache is not None:
                self._place_cache()
            return None if self._fails_to_bind() else self._run_bound(pool, given, None)
        source, spare = cache.source(inputs)
        if source is None or not self._bind_in_store(source, spare):
            source = None
            self._place_cache()
            if self._fails_to_bind():
                return None
        if given and not given.keys().isdisjoint(cache.outputs):
            return self._run_bound(pool, given, None)
        return self._run_cached(pool, given, cache, source)

    def _bind_in_store(self, store: Store, spare: int) -> bool:
        self._place_cache(past_spare=spare, past_store=store.address)
        if self._fails_to_bind():
            return False
        batch, past, _ = self._registers[self._bytecode.cache_sizes].tolist()
        return (batch, past + spare) == (store.batch, store.capacity)

    def _place_cache(
        self, spare: int = 0, past_spare: int = 0, store: int = 0, past_store: int = 0
    ) -> None:
        """By default the pasts and the presents are dense arrays."""
        values = spare, past_spare, store, past_store
        for register, value in zip(self._cache_symbols, values, strict=False):
            self._registers[register] = value

    def _run_cached(
        self, pool: Pool, given: Mapping[str, Any] | None, cache: KeptCache, source: Store | None
    ) -> list[Any]:
        registers, symbols = self._registers, self._bytecode.symbols
        try:
            lease = cache.lease(source, *registers[self._bytecode.cache_sizes].tolist())
        except (MemoryError, OSError) as error:
            raise self._error(NO_MEMORY) from error
        registers[symbols[SPARE.name]] = lease.store.capacity - lease.keys if lease else 0
        registers[symbols[STORE.name]] = lease.store.address if lease else 0
        try:
            outputs = self._run_bound(pool, given, lease)
        except InputError:
            if lease is None or lease.store is not source:
                raise
            with source.found_ragged():
                return self._run_cached(pool, given, cache, source)
        if lease is not None:
            for position, present in zip(cache.positions, cache.presents(lease), strict=True):
                outputs[position] = present
        return outputs

    def _run_bound(
        self, pool: Pool, given: Mapping[str, Any] | None, lease: Lease | None
    ) -> list[Any]:
        """All outputs, but for the presents if they go to a store."""
        registers, wanted = self._registers, self._unstored_outputs if lease else self._all_outputs
        if (sizes := (self._sizes.tobytes(), lease is None)) != self._last_sizes:
            self._outputs, self._last_sizes = self._size_outputs(wanted), sizes
        outputs: list[Any] = [None] * len(self._plan.outputs)
        for position, name, memory, shape, nbytes, register in self._outputs:
            if given and name in given:
                outputs[position] = checked_output(name, given[name], shape, memory.dtype)
                registers[register] = address_of(outputs[position])
            else:
                try:
                    outputs[position], registers[register] = memory.array(shape, nbytes)
                except MemoryError as error:
                    raise self._error(NO_MEMORY) from error
        self._run_stage(pool, 0)
        for position, buffer in wanted.late:
            outputs[position] = self._result(buffer)
        if given and wanted.late:
            pairs = zip(self._plan.outputs, outputs, strict=True)
            return [filled_output(name, given, array) for name, array in pairs]
        return outputs

    def run(self, pool: Pool, stage: int, buffers: dict[str, Array], sizes: dict[str, int]) -> None:
        registers, bytecode, steps = self._registers, self._bytecode, self._plan.stages[stage]
        self._place_cache()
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
        self._run_stage(pool, stage)
        sizes.update((one.name, registers[bytecode.symbols[one.name]]) for one in steps.sets)
        buffers.update((name, self._result(name)) for name in steps.results)

    def profile(
        self, pool: Pool, stage: int, buffers: dict[str, Array], sizes: dict[str, int]
    ) -> list[tuple[float, int]]:
        with self._timing(stage) as spent:
            self.run(pool, stage, buffers, sizes)
        return spent

    def profile_call(self, pool: Pool, inputs: tuple[Any, ...]) -> Profile | None:
        """Of a `call`, which unlike a stage's run may append to a cache in place."""
        with self._timing(0) as spent:
            outputs = self.call(pool, inputs, None)
        return None if outputs is None else (spent, self._symbol_values())

    @contextmanager
    def _timing(self, stage: int) -> Iterator[list[tuple[float, int]]]:
        """Afterwards, the list has the seconds and the runs of each of the stage's calls."""
        counts = [len(one.calls) for one in self._plan.stages[: stage + 1]]
        nanoseconds, runs = table = np.zeros((2, sum(counts)), np.int64)
        self._array[[Register.TIMES, Register.RUNS]] = nanoseconds.ctypes.data, runs.ctypes.data
        spent: list[tuple[float, int]] = []
        try:
            yield spent
        finally:
            self._array[[Register.TIMES, Register.RUNS]] = 0
        spent += [(time * 1e-9, count) for time, count in table.T[sum(counts[:-1]) :].tolist()]

    def host_array(self, buffer: str, shape: Shape) -> Array:
        memory = self._memory_of(buffer)
        return memory.array(shape, math.prod(shape) * memory.dtype.itemsize)[0]

    def _run_stage(self, pool: Pool, stage: int) -> None:
        self._registers[_POOL] = pool.address()
        if self._run_register is not None:
            self._registers[self._run_register] = next(self._loaded.runs)
        status = self._interpret(self._entries[stage])
        while status == PAUSED:
            check_termination()
            status = self._interpret(ctypes.c_int64(self._registers[Register.RESUME]))
        if status:
            raise self._error(status)

    def _memory_of(self, buffer: str) -> OutputMemory:
        if buffer not in self._memory:
            self._memory[buffer] = OutputMemory(numpy_type(self._plan.buffers[buffer].dtype))
        return self._memory[buffer]

    def _shape(self, buffer: str) -> Shape:
        return tuple(self._registers[self._bytecode.shapes[buffer]].tolist())

    def _size_outputs(self, wanted: _Outputs) -> list[_SizedOutput]:
        outputs = []
        for position, name, own in wanted.early:
            memory = self._memory_of(own)
            shape, nbytes = self._shape(own), self._registers[self._bytecode.shapes[own].stop]
            outputs.append((position, name, memory, shape, nbytes, self._bytecode.buffers[own]))
        self._set_room(sum(output[4] for output in outputs))
        return outputs

    def _set_room(self, host_bytes: int) -> None:
        """A system that overcommits would grant more, and end the process once it is written."""
        room = self._loaded.memory_bytes - host_bytes
        if room < 0:
            raise self._error(NO_MEMORY)
        self._registers[Register.MEMORY] = room - sum(self._arenas[:, 1].tolist())

    def _result(self, buffer: str) -> Array:
        memory, shape = self._memory_of(buffer), self._shape(buffer)
        nbytes = math.prod(shape) * memory.dtype.itemsize
        array, address = memory.array(shape, nbytes)
        ctypes.memmove(address, self._registers[self._bytecode.buffers[buffer]], nbytes)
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
