"""Which of a model's builds for several targets runs on this machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunecli.artifact.plan import Artifact
from tunecli.targets.cpu.cores import usable_cores
from tunecli.targets.cpu.host import host_target, why_not_runnable
from tunecli.targets.target import CpuTarget, Target


@dataclass(frozen=True)
class Variants:
    targets: tuple[Target, ...]
    artifacts: Callable[[], Sequence[Artifact]]
    """Reading those that do not run here is put off until they are saved."""


def best_variant(targets: Sequence[Target]) -> int:
    """The position of the CPU target that uses the most of this machine.

    Where none can run here it is the one that asks for least, whose refusal says what is missing.
    """
    cpus = {at: target for at, target in enumerate(targets) if isinstance(target, CpuTarget)}
    if len(targets) == 1 or not cpus:
        return 0
    runnable = [at for at, target in cpus.items() if not why_not_runnable(target)]
    if not runnable:
        return min(cpus, key=lambda at: len(cpus[at].features))
    host, cores = host_target(1), usable_cores()

    def fit(at: int) -> tuple[int, ...]:
        target = cpus[at]
        threads = min(target.threads, cores)
        return target.lanes, threads, len(target.features), target.cpu == host.cpu, -target.threads

    return max(runnable, key=fit)
