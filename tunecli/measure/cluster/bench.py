"""What runs inside a Dask worker: the same measurer as on a single machine."""

import math
import pickle
import threading
import time
from collections.abc import Sequence
from typing import Any

from tunecli.errors import DeviceError, TunecliError
from tunecli.measure.local import LocalMeasurer
from tunecli.measure.local_workers import require_runnable
from tunecli.measure.protocol import Candidate, Measurement
from tunecli.measure.services import Setup
from tunecli.ops.task import Task
from tunecli.schedules.template import Config
from tunecli.targets.codec import encode_target
from tunecli.targets.compilers import compiler_version
from tunecli.targets.cpu.cores import physical_cores
from tunecli.targets.cpu.system import host_identity
from tunecli.targets.machine import describe_machine
from tunecli.targets.parse import parse_target
from tunecli.targets.target import CpuTarget

# A Dask worker runs tasks on several threads, and may serve more than one driver.
_one_at_a_time = threading.Lock()


class Bench:
    """One driver's place on one worker.

    It is the result of a Dask task. The scheduler has it dropped when the driver goes, even by
    SIGKILL, and its child processes end with it.
    """

    def __init__(self) -> None:
        self._opened: LocalMeasurer | None = None

    def __call__(self, request: bytes) -> bytes:
        method, arguments = pickle.loads(request)
        with _one_at_a_time:
            return pickle.dumps(getattr(self, method)(*arguments))

    def survey(
        self, target_text: str, threads: int | None, timed: bool, languages: Sequence[str] = ()
    ) -> dict[str, Any]:
        """Plain data, so that a driver of another version can read it."""
        # One logical CPU of each core.
        cores = {core: cpus[0] for core, cpus in physical_cores().items()}
        survey = {"machine": describe_machine(languages), "host": host_identity(), "cores": cores}
        try:
            for language in languages:
                compiler_version(language)
            target, gpus = parse_target(target_text, threads), {}
            if timed and isinstance(target, CpuTarget):
                require_runnable(target)
            elif timed:
                gpus = _gpus(target)
        except TunecliError as error:
            return {**survey, "refusal": str(error)}
        return {**survey, "target": encode_target(target), "gpus": gpus}

    def open(
        self, setup: Setup, weight_bytes: int, cpus: Sequence[int], gpus: Sequence[int] | None
    ) -> None:
        self._opened = LocalMeasurer(setup, threading.Event(), cpus, gpus)
        self._opened.start(weight_bytes)

    def measure(self, candidates: Sequence[Candidate]) -> list[Measurement]:
        return list(self._measurer.measure(candidates, math.inf))

    def compare(
        self, task: Task, configs: Sequence[Config], duration_s: float, limit_s: float
    ) -> list[Measurement]:
        return self._measurer.compare(task, configs, duration_s, time.monotonic() + limit_s)

    def call(self, function: str, arguments: Sequence[Any], keep: bool, limit_s: float) -> Any:
        return self._measurer.call(function, arguments, time.monotonic() + limit_s, keep)

    @property
    def _measurer(self) -> LocalMeasurer:
        if self._opened is None:
            # Dask makes a lost bench anew when a worker comes back at the same address.
            raise DeviceError("the worker has restarted")
        return self._opened


def _gpus(target: Any) -> dict[str, int]:
    from tunecli.targets.cuda.devices import gpu_identity, matching_gpus

    return {gpu_identity(ordinal): ordinal for ordinal in matching_gpus(target)}
