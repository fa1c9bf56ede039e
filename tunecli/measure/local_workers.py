"""The workers of one machine: which there are, starting them, and waiting for them."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tunecli.errors import DeviceError, TargetError
from tunecli.measure.serve import Reply
from tunecli.measure.services import Setup
from tunecli.measure.user.scratch import Scratch
from tunecli.measure.worker import Worker, wait_for_news
from tunecli.schedules.user.space import UserSpace
from tunecli.targets.cpu.cores import usable_cores
from tunecli.targets.cpu.host import why_not_runnable
from tunecli.targets.parse import target_text
from tunecli.targets.target import CpuTarget, Target

logger = logging.getLogger(__name__)

_MOST_BUILDERS = 8
_MOST_EMULATORS = 4
_MOST_FAILED_STARTS = 3


def require_runnable(target: CpuTarget) -> None:
    if reason := why_not_runnable(target):
        raise TargetError(
            f"cannot measure '{target_text(target)}' here: {reason}. Tune on such a machine, or "
            "reach one with --cluster ADDRESS; --no-measure only builds the kernels"
        )


def builder_count(cores: int) -> int:
    return min(cores, _MOST_BUILDERS)


class LocalWorkers:
    """`cpus` confines the workers to those logical CPUs, and `gpus` to those devices."""

    def __init__(
        self,
        setup: Setup,
        stop: threading.Event,
        cpus: Sequence[int] = (),
        gpus: Sequence[int] | None = None,
    ) -> None:
        self._stop = stop
        cores = len(cpus) or usable_cores()
        devices = _devices(setup.target, setup.options.timed, cores) if gpus is None else gpus
        self._scratch: Scratch | None = None
        builder = "tunecli.measure.services:Builder"
        runner = "tunecli.measure.runner:Runner"
        builders = builder_count(cores)
        told: list[object] = [setup]
        if kernel := setup.options.kernel:
            builder = "tunecli.measure.user.builder:UserBuilder"
            runner = "tunecli.measure.user.runner:UserRunner"
            builders = builders if setup.options.languages else 1
            # The emulator runs only generated code.
            devices = [] if setup.emulated else devices
            default = UserSpace(kernel.task, setup.target).default()
            setup = replace(setup, options=replace(setup.options, kernel=None))
            self._scratch = Scratch(kernel.archive)
            told = [setup.target, setup.options, self._scratch.folder, default]
        self.builders = [Worker(builder, told, cpus) for _ in range(builders)]
        self.runners = [Worker(runner, [*told, index], cpus) for index in devices]
        """None for a target that this machine can only build for."""
        self.caller = Worker("tunecli.measure.services:Caller", [setup], cpus)
        self.all = [*self.builders, *self.runners, self.caller]
        self.shares_cores = setup.target.host_threads > 0 and setup.options.timed
        """Whether a build would disturb a timing."""
        for worker in self.builders + self.runners:
            worker.start()

    def must_stop(self, deadline: float) -> bool:
        return self._stop.is_set() or time.monotonic() >= deadline

    def replies(self) -> Iterator[tuple[Worker, Reply]]:
        """Wait a moment at the most. Raises DeviceError once a worker keeps failing to start."""
        wait_for_news(self.all)
        for worker in self.all:
            if reply := worker.poll():
                self._require_started(worker, _MOST_FAILED_STARTS)
                yield worker, reply

    def await_start(self, deadline: float) -> None:
        while any(worker.starting for worker in self.all) and not self.must_stop(deadline):
            wait_for_news(self.all)
            for worker in self.all:
                worker.poll()

    def require_started(self) -> None:
        for worker in self.all:
            self._require_started(worker, 1)

    def abandon_work(self) -> None:
        for worker in self.all:
            if worker.busy:
                worker.close()

    def rest(self) -> None:
        """End the processes. Each starts again when it is next asked."""
        for worker in self.all:
            worker.close()

    def close(self) -> None:
        self.rest()
        if self._scratch:
            self._scratch.close()

    def _require_started(self, worker: Worker, attempts: int) -> None:
        if (fault := worker.start_fault) and worker.failed_starts >= attempts:
            doing = "open the device" if fault.progress.stage == "device" else "start"
            logger.debug("a worker could not %s:\n%s", doing, fault.traceback)
            last = fault.traceback.rpartition("\n")[2].strip() if fault.cause != "raised" else ""
            said = f" (its last output: {last})" if last and last != fault.message else ""
            raise DeviceError(
                f"a measuring worker could not {doing}: {fault.message}{said}. Check the "
                "installation, the plugins, and the limits on memory and processes"
            )


def _devices(target: Target, timed: bool, cores: int) -> Sequence[int]:
    if isinstance(target, CpuTarget):
        if timed:
            require_runnable(target)
        return [] if why_not_runnable(target) else [0]
    if not timed:
        return range(min(cores, _MOST_EMULATORS))
    from tunecli.targets.cuda.devices import matching_gpus

    return matching_gpus(target)
