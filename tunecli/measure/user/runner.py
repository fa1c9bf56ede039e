"""The worker that checks a user's kernel and times it."""

import hashlib
import os
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

from cachetools import LRUCache
from threadpoolctl import threadpool_limits

from tunecli.measure.protocol import Checker, MeasureOptions
from tunecli.measure.stages import START_TIMEOUT_S, StageBoard
from tunecli.measure.timing import Sampler
from tunecli.measure.trials import Built, TrialRunner
from tunecli.measure.user.arguments import Arguments
from tunecli.measure.user.builder import UserBuilder
from tunecli.measure.user.calls import Call, CHost, Host
from tunecli.measure.user.cuda_calls import CudaHost
from tunecli.measure.user.judge import Judge
from tunecli.measure.user.python_calls import PythonHost
from tunecli.measure.user.scratch import ARCHIVE
from tunecli.ops.task import Task
from tunecli.records.user_workload import Archive
from tunecli.schedules.backend import Binary
from tunecli.schedules.template import Config
from tunecli.targets.cpu.cores import physical_cores, usable_cores
from tunecli.targets.target import Target

_DEFAULT_RUN_S = 60.0
_LEAST_RUN_S = 4.0
_SLOWEST = 10
"""Times the default's first call, beyond which a call counts as hung."""
_SAMPLE_S = 2e-3
_MOST_REPEATS = 200
_TRIAL_S = 5e-3
"""The search needs only a rough ranking, and gains more from further trials than from samples."""
_YARDSTICK_SHARE = 0.1
"""Of the wall clock. The machine drifts little within ten calls."""
_REMEMBERED = 64
_SHORTEST_S = 1e-9


@dataclass
class _Loaded:
    subject: int
    binary: Binary
    call: Call
    arguments: Arguments
    checked_s: float | None = None


@dataclass(frozen=True)
class _Recent:
    taken_at: float
    times_s: tuple[float, ...]
    """A kernel's last two samples."""


class UserRunner(TrialRunner[_Loaded]):
    def __init__(
        self,
        board: StageBoard,
        target: Target,
        options: MeasureOptions,
        folder: Path,
        default: Config,
        index: int,
    ) -> None:
        super().__init__(options.timed, _TRIAL_S)
        self._board, self._options, self._default = board, options, default
        self._archive = Archive(folder / ARCHIVE)
        self._task = self._archive.manifest.task
        self._builder = UserBuilder(board, target, options, folder, default)
        _allow_threads(target.host_threads or usable_cores(), bind=self._task.language != "python")
        board.enter("device", START_TIMEOUT_S)
        self._gpu = None if target.host_threads else index
        self._host: Host = CHost(folder) if self._task.language != "cuda" else CudaHost(index)
        self._judge: Judge | None = None
        self._called: set[Hashable] = set()
        """The configs that a Python function has had the chance to compile."""
        self._recent = LRUCache[Binary, _Recent](_REMEMBERED)

    @property
    def held_bytes(self) -> int:
        return self._judge.held_bytes if self._judge else 0

    @property
    def _checker(self) -> Checker:
        return "native" if self._judged().checks_anything else "none"

    def prepare(self, task: Task, config: Config) -> int:
        """All configs share their arguments, and nothing is packed."""
        return 0

    def _identity(self, task: Task, subject: int, built: Built) -> Hashable:
        return hashlib.sha256(built.binary.code).digest(), built.binary.launch

    @contextmanager
    def _loaded(
        self, task: Task, kernels: Sequence[Built], weight_bytes: int
    ) -> Iterator[list[_Loaded]]:
        arguments = self._judged().arguments
        with ExitStack() as stack:
            loaded = []
            for subject, built in enumerate(kernels):
                self._board.enter("load", START_TIMEOUT_S, subject)
                call = stack.enter_context(closing(self._host.bind(built.binary, arguments)))
                loaded.append(_Loaded(subject, built.binary, call, arguments))
            yield loaded

    def _check(self, loaded: _Loaded) -> None:
        judge, compiles = self._judged(), self._may_compile(loaded)
        self._board.enter("run", self._limit_s(judge, compiles), loaded.subject)
        try:
            outcome = loaded.call.run()
            self._board.enter("check", START_TIMEOUT_S, loaded.subject)
            loaded.arguments.require_undamaged()
        except BaseException:
            judge.forget_arguments()
            raise
        self._called.add(loaded.binary.launch)
        judge.require(loaded.arguments, outcome)
        loaded.checked_s = outcome.seconds

    def _sampler(self, loaded: _Loaded) -> Sampler:
        if self._may_compile(loaded):
            self._check(loaded)
        limit_s = self._limit_s(self._judged(), compiles=False)

        def timed() -> float:
            times_s: list[float] = []
            until = time.monotonic() + _SAMPLE_S
            while not times_s or (time.monotonic() < until and len(times_s) < _MOST_REPEATS):
                self._board.enter("time", limit_s, loaded.subject)
                times_s.append(loaded.call.time())
            return max(median_low(times_s), _SHORTEST_S)

        def sample() -> float:
            checked_s, loaded.checked_s = loaded.checked_s or 0.0, None
            time_s = checked_s if checked_s > _SAMPLE_S else timed()
            earlier_s = (
                self._recent[loaded.binary].times_s[-1:] if loaded.binary in self._recent else ()
            )
            self._recent[loaded.binary] = _Recent(time.monotonic(), (*earlier_s, time_s))
            return time_s

        return sample

    def _yardstick(self, loaded: _Loaded) -> Sampler:
        """Neighbouring trials share the samples of a long one, which would take half their time."""
        sample = self._sampler(loaded)

        def shared() -> float:
            recent = self._recent.get(loaded.binary)
            if recent is None or min(recent.times_s) < _SAMPLE_S:
                return sample()
            if time.monotonic() - recent.taken_at > min(recent.times_s) / _YARDSTICK_SHARE:
                sample()
            # One disturbed sample would flatter every trial that shares it.
            return min(self._recent[loaded.binary].times_s)

        return shared

    def _judged(self) -> Judge:
        if self._judge is None:
            returns = None
            if self._task.language == "python":
                self._board.enter("load", START_TIMEOUT_S)
                self._host = host = PythonHost(self._archive, self._gpu)
                returns = host.returns
            self._judge = Judge(self._archive, self._bind_default, returns)
        return self._judge

    def _bind_default(self, arguments: Arguments) -> Call:
        binary = self._builder.build(self._task, self._default)
        self._board.enter("load", START_TIMEOUT_S)
        call = self._host.bind(binary, arguments)
        limit_s = self._options.run_timeout_s or _DEFAULT_RUN_S
        if self._task.language == "python":
            limit_s += self._options.build_timeout_s or _DEFAULT_RUN_S
        self._board.enter("run", limit_s)
        return call

    def _may_compile(self, loaded: _Loaded) -> bool:
        return self._task.language == "python" and loaded.binary.launch not in self._called

    def _limit_s(self, judge: Judge, compiles: bool) -> float:
        """The default's first call shows how long the kernel takes, with any compiling."""
        usual_s = _SLOWEST * judge.first_call_s
        if self._options.run_timeout_s is None:
            return _LEAST_RUN_S + usual_s + compiles * (self._options.build_timeout_s or 0)
        return self._options.run_timeout_s + compiles * (self._options.build_timeout_s or usual_s)


def _allow_threads(threads: int, bind: bool) -> None:
    """A worker starts with one thread for each library. Only NumPy's BLAS is loaded by now."""
    for library in ("OMP", "OPENBLAS", "MKL", "NUMBA"):
        os.environ[f"{library}_NUM_THREADS"] = str(threads)
    threadpool_limits(threads)
    # With no core to spare, a thread that wakes is often put on its waker's core, and stays.
    if bind and threads > 1 and threads == len(physical_cores()):
        os.environ.setdefault("OMP_PROC_BIND", "spread")
        os.environ.setdefault("OMP_PLACES", "cores")
