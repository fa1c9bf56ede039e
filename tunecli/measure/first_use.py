"""Checks a compiled model's kernels on the GPU that is about to run them.

A worker runs them, because a kernel's fault spoils the context of its process for good.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np

from tunecli.artifact.plan import Artifact, Kernel
from tunecli.errors import DeviceError, ModelError
from tunecli.measure.protocol import MeasureOptions
from tunecli.measure.services import Setup
from tunecli.measure.trials import Built
from tunecli.measure.worker import Worker, wait_for_news
from tunecli.ops.codec import decode_task
from tunecli.ops.task import Task
from tunecli.runtime.cuda_checks import Verdicts, kernel_digest, launches_of
from tunecli.schedules.backend import Binary, backend_for
from tunecli.schedules.plugins import Plugin
from tunecli.schedules.registry import space_for
from tunecli.schedules.render import packers_for
from tunecli.schedules.template import Config
from tunecli.targets.target import Target

_logger = logging.getLogger(__name__)
_MOST_OTHER_CONFIGS = 6
_DRAWS = 200
_PASSING_FAULTS = ("OUT_OF_MEMORY", "MemoryError")
"""In a message: the machine is short of memory now, which says nothing of the kernel."""


def with_checked_kernels(
    artifact: Artifact, numbers: Sequence[int], ordinal: int, verdicts: Verdicts
) -> Artifact:
    """Checks the kernels with these numbers, and replaces those that fail."""
    _logger.info("checking %d kernels on the %s, once", len(numbers), verdicts.device)
    kernels, codes = list(artifact.plan.kernels), list(artifact.code)
    sources = dict.fromkeys(kernel.plugin for kernel in kernels if kernel.plugin)
    plugins = tuple(Plugin(f"<plugin {at}>", source) for at, source in enumerate(sources))
    setup = Setup(artifact.target, MeasureOptions(), plugins)
    with closing(Worker("tunecli.measure.runner:Runner", [setup, ordinal])) as worker:
        checker = _Checker(worker, artifact.target, verdicts)
        for number in numbers:
            kernels[number], codes[number] = checker.right_kernel(kernels[number], codes[number])
    return replace(artifact, plan=replace(artifact.plan, kernels=tuple(kernels)), code=tuple(codes))


class _Checker:
    def __init__(self, worker: Worker, target: Target, verdicts: Verdicts) -> None:
        self._worker, self._target, self._verdicts = worker, target, verdicts

    def right_kernel(self, kernel: Kernel, code: bytes) -> tuple[Kernel, bytes]:
        task, config = _task_of(kernel), kernel.config
        failure = self._failure(task, config, Binary(code, launches_of(kernel)))
        if failure is None:
            return kernel, code
        wrong = f"the kernel for {kernel.task} fails its check on the {self._verdicts.device}"
        backend = backend_for(self._target)
        # Only its plugin, which is not loaded here, knows how such a kernel's weights are packed.
        others = () if kernel.plugin else _other_configs(task, config, self._target)
        for other in islice(others, _MOST_OTHER_CONFIGS):
            module = backend.render(task, other, kernel.symbol)
            binary = Binary(backend.compile(module.text), module.launch)
            if self._failure(task, other, binary) is None:
                _logger.warning("%s (%s), so another config runs in its place", wrong, failure)
                return replace(kernel, launch=module.stored_launch, config=dict(other)), binary.code
        raise DeviceError(
            f"{wrong} ({failure}), and no other config passes; run the model on "
            "the CPU, and report this with the output of `tunecli describe`"
        )

    def _failure(self, task: Task, config: Config, binary: Binary) -> str | None:
        digest = kernel_digest(task.name, binary.code, binary.launch)
        if self._verdicts.passed(digest):
            return None
        if failure := self._verdicts.failure(digest):
            return failure
        self._worker.request("check", task, Built(config, binary))
        while (reply := self._worker.poll()) is None:
            wait_for_news([self._worker])
        if (fault := reply.fault) is None:
            return None
        self._worker.close()
        said = fault.message + fault.traceback
        if (
            fault.progress.stage not in ("load", "run", "check")
            or fault.signal == "SIGKILL"
            or any(sign in said for sign in _PASSING_FAULTS)
        ):
            raise DeviceError(
                f"the kernel for {task.name} could not be checked: {fault.message}. Check the "
                "installation, and that the machine and its GPU have free memory"
            )
        if fault.cause != "late":
            self._verdicts.record(digest, fault.message or fault.status)
        return fault.message


def _task_of(kernel: Kernel) -> Task:
    try:
        return decode_task(kernel.definition)
    except ValueError as error:
        raise ModelError(
            f"the task {kernel.task} is damaged ({error}); compile the model again"
        ) from error


def _other_configs(task: Task, failed: Config, target: Target) -> Iterator[Config]:
    """Each template's default, and then seeded draws. All read the weights as they are packed."""
    space, rng, seen = space_for(task, target), np.random.default_rng(0), [failed]
    packers = packers_for(task, failed, target)
    drawn = (space.sample(rng) for _ in range(_DRAWS))
    usable = [config for config in drawn if space.rejects(config) is None]
    usable.sort(key=lambda config: space.features(config).estimate_s)
    for config in (*space.defaults, *usable):
        if config not in seen and packers_for(task, config, target) == packers:
            seen.append(config)
            yield config
