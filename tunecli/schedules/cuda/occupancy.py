"""How a grid's blocks share a GPU, and how long they should take."""

from dataclasses import dataclass
from functools import cached_property

from tunecli.ir.gpu.launch import WARP
from tunecli.ops.task import Task
from tunecli.schedules.template import Features
from tunecli.sizes import typical
from tunecli.targets.cuda.architectures import REGISTERS_PER_THREAD, architecture
from tunecli.targets.target import CudaTarget

LAUNCH_S = 2e-6
MEMORY_LATENCY = 600
"""In cycles."""
BARRIER_LATENCY = 50
L2_BYTES_PER_CYCLE = 32
"""For each multiprocessor."""
SCHEDULERS = 4
"""Each issues one instruction of one warp in a cycle."""

# The compiler wants more registers than can be counted in advance, and spills if it is refused.
_REGISTER_MARGIN = 1.3
_TIGHT_MARGIN = 0.88
_REGISTER_UNIT = 8
_SPILL_SLOWDOWN = 3.0
_BLOCK_CYCLES = 40
"""For starting and retiring one block."""
# The share of the lesser of two costs that the greater one fails to hide.
_EXPOSED = 0.2


@dataclass(frozen=True)
class Occupancy:
    target: CudaTarget
    blocks: int
    threads: int
    registers: int
    """That a thread is expected to need."""
    shared_bytes: int = 0
    tight: bool = False
    """Give the compiler fewer registers than that, so that more blocks may fit."""

    @property
    def queued(self) -> int:
        """The blocks that the busiest multiprocessor runs."""
        return -(-self.blocks // self.target.multiprocessors)

    @cached_property
    def resident(self) -> int:
        """The blocks that a multiprocessor runs at once."""
        limits = architecture(self.target)
        wanted = self.registers * (_TIGHT_MARGIN if self.tight else _REGISTER_MARGIN)
        registers = min(int(-(-wanted // _REGISTER_UNIT)) * _REGISTER_UNIT, REGISTERS_PER_THREAD)
        fitting = min(
            self.queued,
            limits.resident_blocks,
            limits.resident_threads // self.threads,
            limits.shared_bytes // max(1, self.shared_bytes + limits.reserved_bytes),
            # Each scheduler has its own quarter of the registers, and whole warps in it.
            self.target.registers_per_block
            // SCHEDULERS
            // (WARP * registers)
            * SCHEDULERS
            // (self.threads // WARP),
        )
        return max(1, fitting)

    def rejects(self) -> str | None:
        if self.shared_bytes > self.target.shared_bytes:
            return f"needs {self.shared_bytes} bytes of shared memory"
        if self.threads > self.target.threads_per_block:
            return f"needs {self.threads} threads in a block"
        return None

    def features(
        self,
        task: Task,
        busy: float,
        latency: float,
        extra_s: float = 0.0,
        nbytes: int | None = None,
    ) -> Features:
        """From the cycles for which a block keeps its busiest unit at work, and takes alone.

        `nbytes` is what it reads and writes, where packing makes that less than the task's own.
        """
        limits, nbytes = architecture(self.target), nbytes or task.nbytes
        waves = -(-self.queued // self.resident)
        seconds = (
            overlapped(self.queued * (busy + _BLOCK_CYCLES), waves * latency) / limits.cycles_per_s
        )
        available = min(REGISTERS_PER_THREAD, self.target.registers_per_block // self.threads)
        if self.tight or self.registers * _REGISTER_MARGIN > available * 1.1:
            # Whether it spills only a trial can tell, and a default must not.
            seconds *= _SPILL_SLOWDOWN if self.registers > available else 1.5
        memory_s = nbytes / limits.memory_bytes_per_s
        return Features(
            estimate_s=LAUNCH_S + overlapped(seconds, memory_s) + extra_s,
            balance=self.blocks / (waves * self.resident * self.target.multiprocessors),
            work_items=self.blocks / self.target.multiprocessors,
            register_use=self.registers
            * self.threads
            * self.resident
            / self.target.registers_per_block,
            l1_footprint=self.shared_bytes / self.target.shared_bytes,
            l2_footprint=nbytes / self.target.l2_bytes,
            far_traffic=nbytes / max(1, typical(task.flops)),
        )


def overlapped(*costs: float) -> float:
    """The time of things that go on at once, though never perfectly."""
    return max(costs) + _EXPOSED * (sum(costs) - max(costs))


def sizes_up_to(size: int, choices: tuple[int, ...]) -> tuple[int, ...]:
    """The ascending choices as far as the first one that covers a size."""
    return choices[: 1 + sum(choice < size for choice in choices)]
