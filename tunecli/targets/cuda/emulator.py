"""Runs a GPU kernel on the CPU to check it. It never gives a time."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tunecli.ir.gpu import emulator_matrices, emulator_memory, emulator_threads
from tunecli.ir.gpu.launch import WARP, Launch, Launches
from tunecli.ir.gpu.state import EXCHANGE_BYTES, QUEUE_WORDS, TRACE_WORDS, Fault, Field
from tunecli.ir.module import Module
from tunecli.ops.task import Array
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cuda.compile import compile_for_emulator
from tunecli.targets.memory import aligned_zeros

UNINITIALISED = 0xFF
"""A byte that, repeated, is a NaN at every float width."""
_SINK_BYTES = 4096
_NEAR_BYTES = 1 << 20


class KernelFaultError(Exception):
    """An emulated kernel did what a GPU would fault on, or would only get right by luck."""


@dataclass(frozen=True)
class Emulation:
    """What the emulator needs of a kernel besides its code."""

    launches: Launches
    piece_bytes: int


@dataclass(frozen=True)
class EmulatedSource:
    text: str
    emulation: Emulation


@dataclass(frozen=True)
class Region:
    """Host memory that stands for one operand."""

    name: str
    address: int
    size: int
    writable: bool


class Emulator:
    """One loaded kernel."""

    def __init__(self, code: bytes, emulation: Emulation) -> None:
        self._emulation = emulation
        symbols = [launch.symbol for launch in emulation.launches.grids]
        self._library = LoadedCode([code], symbols, _runtime()[1])

    def run(
        self,
        operands: Sequence[Region],
        sizes: Mapping[str, int],
        *,
        backwards: bool = False,
        blocks: Sequence[int] | None = None,
    ) -> None:
        """Run all the launches on uninitialised scratch, or only some blocks of the last ones."""
        launches = self._emulation.launches.at(sizes)
        values = [sizes[name] for name in launches.symbols]
        scratch = aligned_zeros(launches.scratch_bytes)
        scratch.fill(UNINITIALISED)
        regions = [*operands, Region("the scratch", scratch.ctypes.data, scratch.nbytes, True)]
        for launch in launches.grids:
            self.launch(
                launch,
                regions,
                values,
                backwards=backwards,
                blocks=None if launch.prepares else blocks,
            )

    def launch(
        self,
        launch: Launch,
        regions: Sequence[Region],
        sizes: Sequence[int] = (),
        *,
        backwards: bool = False,
        blocks: Sequence[int] | None = None,
        traced: int = 0,
        table: int = 0,
    ) -> Array:
        """Run one grid on its operands, scratch and sizes. Raises KernelFaultError.

        Returns up to `traced` of its accesses to shared memory, as `TRACE_WORDS` describes them.
        """
        shared = aligned_zeros(launch.shared_bytes)
        trace = np.empty((traced, TRACE_WORDS), np.int64)
        memory = {
            Field.ARGUMENTS: np.array([*(region.address for region in regions), *sizes, table]),
            Field.REGIONS: np.array([(r.address, r.address + r.size, r.writable) for r in regions]),
            Field.SHARED: shared,
            Field.STAMPS: np.zeros(2 * launch.shared_bytes, np.int64),
            Field.FRAMES: np.empty(launch.threads, np.int64),
            Field.QUEUES: np.empty(launch.threads * QUEUE_WORDS, np.int64),
            Field.EXCHANGE: aligned_zeros(2 * EXCHANGE_BYTES),
            Field.SINK: aligned_zeros(_SINK_BYTES),
            Field.TRACE: trace,
        }
        state = np.zeros(len(Field), np.int64)
        for field, array in memory.items():
            state[field] = array.ctypes.data
        state[Field.REGION_COUNT] = len(regions)
        state[Field.THREADS] = launch.threads
        state[Field.BACKWARDS] = backwards
        state[Field.SHARED_BYTES] = launch.shared_bytes
        state[Field.TRACE_ROOM] = traced
        state[Field.PIECE_SHIFT] = self._emulation.piece_bytes.bit_length() - 1

        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
        run_block = signature(_runtime()[1]["emulator_run_block"])
        order = reversed if backwards else iter
        for block in order(range(launch.blocks) if blocks is None else blocks):
            for part in order(range(launch.parts)):
                shared.fill(UNINITIALISED)
                state[Field.BLOCK], state[Field.PART] = block, part
                run_block(state.ctypes.data, self._library[launch.symbol])
                if state[Field.FAULT]:
                    common = Region("shared memory", shared.ctypes.data, shared.nbytes, True)
                    where = f"thread {state[Field.FAULT_THREAD]} of block ({block}, {part})"
                    what = _explain(state, [*regions, common])
                    raise KernelFaultError(f"in {launch.symbol}, {where} {what}")
        return trace[: traced - state[Field.TRACE_ROOM]]

    def close(self) -> None:
        self._library.close()


def sample_of_blocks(launches: Launches, share: float) -> list[int] | None:
    """About a share of the blocks, with the first and the last. None where all have to run."""
    grids = [launch for launch in launches.grids if not launch.prepares]
    if not grids:
        return None
    first, *later = grids
    count = max(2, round(first.blocks * share))
    if count >= first.blocks or not all(
        one.follows and one.blocks == first.blocks for one in later
    ):
        return None
    between = np.random.default_rng(0).choice(first.blocks - 2, count - 2, replace=False) + 1
    return [0, *sorted(between.tolist()), first.blocks - 1]


def _explain(state: Array, regions: Sequence[Region]) -> str:
    address, detail = int(state[Field.FAULT_ADDRESS]), int(state[Field.FAULT_DETAIL])

    def distance(region: Region) -> int:
        return max(region.address - address, address + 1 - region.address - region.size, 0)

    near = min((region for region in regions if region.size), key=distance)
    place = f"byte {address - near.address} of {near.name}"
    outside = "far from every buffer"
    if distance(near) < _NEAR_BYTES:
        outside = f"at {place}, which has {near.size}"
    warp, lane = divmod(detail, 1 << emulator_memory.LANE_BITS)
    whole = lane == emulator_memory.WHOLE_WARP
    other = f"a fragment of warp {warp}" if whole else f"thread {warp * WARP + lane}"
    return {
        Fault.READ_OUTSIDE: f"read {detail} bytes out of bounds, {outside}",
        Fault.WRITE_OUTSIDE: f"wrote {detail} bytes out of bounds, {outside}",
        Fault.WRITE_TO_INPUT: f"wrote to {place}, which is an input",
        Fault.MISALIGNED: f"made a misaligned access: {place} is not a multiple of {detail}",
        Fault.READ_RACE: f"read {place} with no barrier since {other} wrote it",
        Fault.WRITE_RACE: f"wrote {place} with no barrier since {other} used it",
        Fault.DIVERGENCE: "did not reach the same barrier, shuffle or fragment as the others",
        Fault.TOO_MANY_COPIES: "began more copies than the emulator can hold, and awaited none",
    }[Fault(state[Field.FAULT])]


@cache
def _runtime() -> tuple[LoadedCode, dict[str, int]]:
    """The emulator's own functions, kept loaded, and their addresses."""
    module = Module()
    functions = (
        *emulator_memory.FUNCTIONS,
        *emulator_matrices.FUNCTIONS,
        emulator_threads.run_block,
    )
    symbols = [emulator_memory.define(module, function) for function in functions]
    library = LoadedCode([compile_for_emulator(module.text, optimise=True)], symbols)
    return library, {symbol: library[symbol] for symbol in symbols}
