"""The sizes that kernels read from the GPU's memory, since a graph cannot change its arguments."""

from collections.abc import Mapping, Sequence

import numpy as np

from tunecli.artifact.plan import Plan
from tunecli.ops.cache import CACHE_SYMBOLS
from tunecli.ops.generic import RUN
from tunecli.ops.task import Array
from tunecli.sizes import symbols_in
from tunecli.targets.cuda.gpu import LoadedKernel

_ENTRY_BYTES = 8


class SymbolTable:
    """Reading it delays a kernel, so it serves only those whose sizes change in every run."""

    def __init__(self, plan: Plan, kernels: Sequence[LoadedKernel]) -> None:
        self.growing = {RUN.name}
        """The symbols that differ from one run or token to the next."""
        if plan.cache:
            lengths = {*symbols_in((plan.cache.past, plan.cache.keys)), *CACHE_SYMBOLS}
            of_tokens = symbols_in(plan.buffers[plan.inputs[0]].shape)
            self.growing |= {symbol.name for symbol in lengths.difference(of_tokens)}
        known = {symbol.name for symbol in (*plan.symbols, *CACHE_SYMBOLS, RUN)}
        self._names: list[str] = []
        self.entries: dict[int, int] = {}
        """By a kernel's number, the offset of its symbols."""
        for number, kernel in enumerate(kernels):
            names = kernel.launches.symbols
            if kernel.launches.takes_table and known >= {*names} and self.growing & {*names}:
                self.entries[number] = self.nbytes
                self._names += names

    @property
    def nbytes(self) -> int:
        return _ENTRY_BYTES * len(self._names)

    def values(self, sizes: Mapping[str, int]) -> Array:
        return np.array([sizes[name] for name in self._names], np.int64)
