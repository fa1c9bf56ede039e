"""What a run does differently for a user's own kernel."""

import dataclasses
import logging
import math
import os
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from tunecli.errors import LogError, UsageError
from tunecli.files import replacing
from tunecli.measure.protocol import Candidate, Measurement, Measurer
from tunecli.ops.user_kernel import UserKernel
from tunecli.records.types import FORMAT_VERSION, Failure, Options, Reused, Run, TaskList
from tunecli.records.user_kernel import kernel_of
from tunecli.records.user_workload import ARCHIVE_SUFFIX, UserWorkload
from tunecli.schedules.template import Config
from tunecli.schedules.user.space import UserSpace
from tunecli.targets.compilers import COMPILED_LANGUAGES, compiler_version
from tunecli.targets.parse import split_target
from tunecli.tuning.options import repeat_command
from tunecli.tuning.recorder import Clock
from tunecli.tuning.spaces import Spaces
from tunecli.tuning.task_list import list_tasks
from tunecli.workloads.user.resolve import is_kernel_file, user_workload

_logger = logging.getLogger(__name__)
_LEAST_PROOF_S = 30.0
_QUOTED_LINES = 24


def own_kernel(workload: object, seed: object, **for_models: object) -> UserWorkload | None:
    """None for a model. With a kernel, the options `for_models` are refused where they are set."""
    # A seed that cannot be used is refused with the other options.
    kernel = user_workload(workload, abs(seed) if isinstance(seed, int) else 0)
    for name, value in for_models.items():
        if kernel and value is not None and value not in ({}, []):
            flag = name.replace("_", "-")
            raise UsageError(f"--{flag} is for models, and {kernel.name} is none; leave it out")
    return kernel


def kernel_options(options: Options, kernel: UserWorkload) -> Options:
    """With what follows from the kernel."""
    if options.trials is None and options.time_budget_s is None:
        options = replace(options, trials=kernel.trials, time_budget_s=kernel.time_budget_s)
    task = kernel.task
    if kernel.recorded:
        if options.cluster or not options.measure:
            flag = "--cluster" if options.cluster else "--no-measure"
            raise UsageError(f"a replay only looks its times up; leave out {flag}")
        # They are another machine's.
        return replace(options, library=None)
    on_gpu = task.language == "cuda" or any(
        argument.device == "cuda" for argument in task.arguments
    )
    if on_gpu and options.target == Options(workload="").target:
        options = replace(options, target="cuda")
    is_for_gpu = split_target(options.target, options.threads)[0] == "cuda"
    if is_for_gpu != on_gpu and (on_gpu or task.language != "python"):
        wanted = "cuda" if on_gpu else "llvm"
        raise UsageError(f"{kernel.name} cannot run on '{options.target}'; use --target {wanted}")
    # No key could cover all that a function imports or reads, so an entry is only a first guess.
    return replace(options, retune=True) if task.language == "python" else options


def local_task(kernel: UserWorkload) -> UserKernel:
    """With this machine's compiler."""
    language = kernel.task.language
    compiler = compiler_version(language) if language in COMPILED_LANGUAGES else ""
    return dataclasses.replace(kernel.task, compiler=compiler)


def list_kernel(
    options: Options, kernel: UserWorkload, measurer: Measurer, spaces: Spaces, clock: Clock
) -> tuple[TaskList, list[Reused]]:
    """The one task, once its default or the library's config has passed. Raises UsageError."""
    compiler = measurer.machine.get("compilers", {}).get(kernel.task.language, "")
    task = dataclasses.replace(kernel.task, compiler=compiler)
    space = cast(UserSpace, spaces(task))
    if task.values_of(default := space.default()) != space.wanted_default:
        spelt = _spelt(task, default)
        _logger.warning("the first values are ruled out, so the default is %s", spelt)
    listed, reused = list_tasks(options, task, measurer.target, spaces)
    if options.trials == 0 or kernel.recorded:
        return listed, reused
    measurer.start(0)
    limit_s = max(options.time_budget_s or math.inf, _LEAST_PROOF_S)

    def trial(config: Config) -> Measurement | None:
        results = list(measurer.measure([Candidate(task, config)], clock.deadline(limit_s)))
        return results[0] if results else None

    if reused:
        # The arrays' values are no part of the key, so the entry was checked on others.
        if (result := trial(reused[0].config)) and not result.error:
            return listed, reused
        listed, reused = list_tasks(replace(options, retune=True), task, measurer.target, spaces)
    _require_pass(task, default, trial(default), limit_s)
    return listed, reused


def _require_pass(
    task: UserKernel, default: Config, result: Measurement | None, limit_s: float
) -> None:
    subject = f"the default config of {task.function} ({_spelt(task, default)})"
    if result is None:
        raise UsageError(
            f"{subject} did not finish in {limit_s:.0f} s; correct it, or raise --time-budget"
        )
    if error := result.error:
        _logger.debug("%s failed:\n%s", subject, error.traceback)
        raise UsageError(
            f"{subject} fails with {result.status}: {error.message}. Correct the kernel or its "
            f"arguments, or list first the values that work{_evidence(error)}"
        )
    if result.checker == "none" and result.times_s:
        _logger.warning(
            "no result of %s is checked: give its expected values, or have it write an array",
            task.function,
        )


def _evidence(error: Failure) -> str:
    """The compiler's own words, or the frames of a function's traceback that are the user's."""
    _, compiled, said = error.traceback.rpartition("The compiler said:\n")
    if compiled:
        return "\n" + "\n".join(said.splitlines()[:_QUOTED_LINES])
    _, called, frames = error.traceback.rpartition("self._function(*given, **self._config)\n")
    own = frames[frames.find("  File ") :] if called and "  File " in frames else ""
    return own and "\n" + "\n".join(own.splitlines()[-_QUOTED_LINES:])


def _spelt(task: UserKernel, config: Config) -> str:
    return " ".join(f"{name}={value}" for name, value in task.values_of(config).items())


def keep_kernel(run: Run, kernel: UserWorkload, log: Path) -> Run:
    """Put a kernel from Python beside its log, for `resume` and for the command that repeats it."""
    source = kernel.name
    if _needs_archive(run.options):
        source = os.path.abspath(_archive_of(log))
        with replacing(Path(source), LogError) as file:
            file.write(kernel.archive)
    command = repeat_command(replace(run.options, workload=source), run.target)
    return replace(run, format_version=FORMAT_VERSION, command=command)


def kernel_again(log: Path, run: Run) -> UserWorkload | None:
    """For `resume`. None where the run is not of a user's kernel."""
    if (task := kernel_of(run)) is None:
        return None
    source = _archive_of(log) if _needs_archive(run.options) else run.options.workload
    kernel = user_workload(source, run.options.seed)
    if kernel is None or kernel.task != dataclasses.replace(task, compiler=""):
        raise LogError(
            f"the kernel of {source} has changed since {log} was started; restore it, or tune the "
            f"new one with --records {log} to start from these trials"
        )
    return kernel


def require_same_compiler(log: Path, run: Run, measurer: Measurer) -> None:
    machines = run.environment, measurer.machine
    then, now = (", ".join(machine.get("compilers", {}).values()) for machine in machines)
    if then != now:
        raise LogError(
            f"{log} was built with {then}, and this machine has {now}; "
            "use that compiler, or start a new run"
        )


def _needs_archive(options: Options) -> bool:
    """A kernel from Python has its source's path or its function's name for a workload."""
    return not (os.path.isabs(options.workload) and is_kernel_file(options.workload))


def _archive_of(log: Path) -> Path:
    return log.with_name(log.name + ARCHIVE_SUFFIX)
