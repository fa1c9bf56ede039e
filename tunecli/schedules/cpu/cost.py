"""The analytic estimate: what a kernel asks of a nominal core, turned into time and features.

The rates here and the factors in each template are round figures, fitted to timings of the layers
of common networks on an Ice Lake server. They only have to rank configs well enough for a default;
the cost model learns how a real machine differs from them.
"""

import math
from dataclasses import dataclass

from tunecli.schedules.cpu.tile import TileShape
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Features
from tunecli.targets.target import CpuTarget

_HERTZ = 3e9
_FMAS_PER_CYCLE = 2
_LOADS_PER_CYCLE = 1.2
"""Beside multiply-adds. Ice Lake reaches no more, though it has two load ports."""
_FMA_LATENCY = 4
_L2_BYTES_PER_CYCLE = 32
_FAR_BYTES_PER_CYCLE = 9
_MEMORY_BYTES_PER_CYCLE = 3.5
CORES_TO_FILL_MEMORY = 16
"""More cores share the same bandwidth, here about 170 GB/s."""
_ITEM_CYCLES = 80
_BARRIER_CYCLES = 2000
_ARRIVAL_CYCLES = 60
"""For each thread after the second: they add to one word, one after another."""


def loop_cycles(arithmetic: float, loads: float, unroll: int) -> float:
    """One step of an inner loop. Every instruction costs a little: cores are often shared."""
    busiest = max(arithmetic / _FMAS_PER_CYCLE, loads / _LOADS_PER_CYCLE, _FMA_LATENCY)
    return busiest + 0.25 * loads + 1 / unroll


def step_cycles(rows: float, vectors: float, unroll: int) -> float:
    """One step of a register tile. Each row is a stream, and a core follows only so many."""
    return loop_cycles(rows * vectors, rows + vectors, unroll) * (1 + 0.025 * max(rows - 8, 0))


def spilled(footprint: float, capacity: int) -> float:
    """The share of a reused block that misses a cache. Misses start well before it is full."""
    return min(max(1.2 * (footprint / capacity - 0.6), 0.0), 1.0)


@dataclass(frozen=True)
class Demand:
    """Totals over all threads."""

    cycles: float
    """Of arithmetic and of loads that hit the first cache."""
    multiplies: float
    """Scalar multiply-adds, padding included."""
    items: int
    barriers: int = 1
    l2_bytes: float = 0
    far_bytes: float = 0
    """From beyond the second cache, each weighted by how much of its wait goes unhidden."""
    cold_bytes: float = 0
    """Weights from memory."""
    exposed: float = 1
    """The share of the cold bytes that no prefetch hides under arithmetic."""
    copied_bytes: float = 0
    l1_footprint: float = math.nan
    l2_footprint: float = math.nan
    inner_steps: float = math.nan

    def features(
        self, flops: int, target: CpuTarget, tile: TileShape, unroll: int, prefetch: float
    ) -> Features:
        most = max(min(target.threads, self.items), 1)
        teams = (most, *(1 << power for power in range(2, most.bit_length())))
        cycles, team = min((self._cycles_on(team), team) for team in teams)
        flops, accumulators = max(flops, 1), tile.rows * tile.vectors
        return Features(
            estimate_s=cycles / _HERTZ,
            work=2 * self.multiplies / flops,
            balance=self.items / target.threads / ceil_div(self.items, team),
            work_items=self.items / target.threads,
            register_use=tile.registers / target.registers,
            loads_per_fma=tile.loads_per_fma,
            inner_steps=self.inner_steps * accumulators,
            unrolled_steps=unroll * accumulators,
            l1_footprint=self.l1_footprint / target.l1_bytes,
            l2_footprint=self.l2_footprint / target.l2_bytes,
            l2_traffic=self.l2_bytes / flops,
            far_traffic=(self.far_bytes + self.cold_bytes) / flops,
            copy_traffic=self.copied_bytes / flops,
            prefetch=prefetch,
            team=team,
        )

    def _cycles_on(self, team: int) -> float:
        # Cores never run at quite the same speed, so coarse items cost even when they divide.
        busiest = ceil_div(self.items, team) + (0.08 if team > 1 else 0)
        cached = _overlapped(self.cycles, self.l2_bytes / _L2_BYTES_PER_CYCLE)
        far = self.far_bytes / _FAR_BYTES_PER_CYCLE
        cold = self.cold_bytes / _MEMORY_BYTES_PER_CYCLE * max(team / CORES_TO_FILL_MEMORY, 1)
        stalled = 0.8 * self.exposed * cold + far
        total = _overlapped(cached + stalled, far + cold) + self.items * _ITEM_CYCLES
        barrier = _BARRIER_CYCLES + _ARRIVAL_CYCLES * max(team - 2, 0)
        return total * busiest / self.items + self.barriers * barrier


def _overlapped(first: float, second: float) -> float:
    """Two activities that run side by side, and get in each other's way when they are close."""
    return (first**4 + second**4) ** 0.25
