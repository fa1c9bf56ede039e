"""What it takes to call a user's kernel, and the call of a C one."""

import ctypes
import hashlib
import os
import resource
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from tunecli.measure.user.arguments import Arguments
from tunecli.schedules.backend import Binary
from tunecli.schedules.user.c_build import ENTRY_POINT

_PAGE_FAULT_S = 2e-6
_FAIR_SHARE = 0.03


@dataclass(frozen=True)
class Outcome:
    seconds: float | None
    """None where it is no fair sample of the kernel's time."""
    returned: object = None
    containers: tuple[tuple[int, object], ...] = ()
    """The lists and the like among a function's arguments, by place, as it left them."""


class Call(Protocol):
    """One config, loaded. Both methods first restore the arguments that are written."""

    def run(self) -> Outcome:
        """Leaves in the host's buffers all that the kernel wrote."""

    def time(self) -> float:
        """The seconds of one call."""

    def close(self) -> None: ...


class Host(Protocol):
    def bind(self, binary: Binary, arguments: Arguments) -> Call: ...


class CHost:
    """Libraries stay loaded, since OpenMP's threads would outlive their code."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._libraries: dict[str, ctypes.CDLL] = {}

    def bind(self, binary: Binary, arguments: Arguments) -> Call:
        # For a name that it has seen, the loader would hand back the earlier library.
        name = f"{hashlib.sha256(binary.code).hexdigest()}.{os.getpid()}.so"
        if name not in self._libraries:
            path = self._folder / name
            path.write_bytes(binary.code)
            try:
                self._libraries[name] = ctypes.CDLL(str(path))
            finally:
                path.unlink()
        return _CCall(self._libraries[name], arguments)


class _CCall:
    def __init__(self, library: ctypes.CDLL, arguments: Arguments) -> None:
        self._arguments, self._function = arguments, library[ENTRY_POINT]
        self._function.restype = None
        owners = map(arguments.owner, range(len(arguments.task.arguments)))
        self._addresses = np.array([arguments.buffers[at].address for at in owners], np.uint64)
        self._readings = np.zeros((2, 2), np.int64)
        """Two of C's `struct timespec`."""
        self._passed = (
            ctypes.c_void_p(self._addresses.ctypes.data),
            ctypes.CDLL(None).clock_gettime,
            time.CLOCK_MONOTONIC_RAW,
            *(ctypes.c_void_p(reading.ctypes.data) for reading in self._readings),
        )

    def run(self) -> Outcome:
        before = _page_faults()
        seconds = self.time()
        # A first call may have had to fill the kernel's own buffers with pages.
        faulting_s = (_page_faults() - before) * _PAGE_FAULT_S
        return Outcome(seconds if faulting_s < _FAIR_SHARE * seconds else None)

    def time(self) -> float:
        self._arguments.restore()
        self._function(*self._passed)
        seconds, nanoseconds = (self._readings[1] - self._readings[0]).tolist()
        return float(seconds + 1e-9 * nanoseconds)

    def close(self) -> None:
        """It holds nothing of its own."""


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
