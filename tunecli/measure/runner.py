"""The worker that checks kernels and times them."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tunecli.measure.buffers import GuardedBuffer
from tunecli.measure.device import BoundKernel, WrongAnswerError, open_device
from tunecli.measure.open_sizes import at_other_sizes, typical_sizes
from tunecli.measure.operands import Operands, OperandStore, packer_key
from tunecli.measure.protocol import Checker
from tunecli.measure.services import Setup
from tunecli.measure.stages import START_TIMEOUT_S, StageBoard
from tunecli.measure.timing import Sampler
from tunecli.measure.trials import Built, TrialRunner
from tunecli.ops.task import Task
from tunecli.schedules.backend import Binary
from tunecli.schedules.plugins import install_plugins
from tunecli.schedules.render import packers_for
from tunecli.schedules.template import Config


@dataclass(frozen=True)
class _Loaded:
    task: Task
    like: Task | None
    """Whose constants it uses."""
    subject: int
    kernel: BoundKernel
    operands: Operands
    buffers: Mapping[str, GuardedBuffer]


class Runner(TrialRunner[_Loaded]):
    def __init__(self, board: StageBoard, setup: Setup, index: int) -> None:
        super().__init__(setup.options.timed)
        self._board, self._setup = board, setup
        install_plugins(setup.plugins)
        board.enter("device", START_TIMEOUT_S)
        self._device = open_device(setup.target, index, setup.emulated)
        self._store = OperandStore(setup.options.seed)

    @property
    def held_bytes(self) -> int:
        return self._store.held_bytes

    def prepare(self, task: Task, config: Config) -> int:
        """Make a candidate's operands while it is being built. Returns the bytes newly packed."""
        before = self._store.packed_so_far_bytes
        for other in (task, *at_other_sizes(task)):
            self._operands(task, other, config, 0)
        return self._store.packed_so_far_bytes - before

    def check(self, task: Task, built: Built) -> None:
        """Check a compiled model's kernel, twice since a race may not show in one run."""
        sized = task if task.typical.possible else next(iter(at_other_sizes(task)), task)
        self._check_other_sizes(sized, built, 0)
        with self._loaded(sized, [built], 0) as (loaded,):
            self._check(loaded)
            self._check(loaded)
        self._device.note_pass(task, built.binary)

    @property
    def _checker(self) -> Checker:
        return self._device.checker

    def _note_pass(self, task: Task, binary: Binary) -> None:
        self._device.note_pass(task, binary)

    def _identity(self, task: Task, subject: int, built: Built) -> Hashable:
        self._board.enter("pack", self._setup.timeouts(task).build_s, subject)
        packers = packers_for(task, built.config, self._setup.target)
        packing = frozenset((name, packer_key(packer)) for name, packer in packers.items())
        return task, hashlib.sha256(built.binary.code).digest(), built.binary.launch, packing

    def _operands(
        self, task: Task, sized: Task, config: Config, subject: int
    ) -> tuple[Task | None, Operands, Mapping[str, GuardedBuffer]]:
        """`sized` is the task itself, or the same with other typical sizes."""
        timeouts, like = self._setup.timeouts(sized), None if sized == task else task.typical
        self._board.enter("reference", timeouts.check_s, subject)
        operands = self._store.operands(sized.typical, like)
        self._board.enter("pack", timeouts.build_s, subject)
        packers = packers_for(task, config, self._setup.target)
        return like, operands, self._store.packed(sized.typical, packers, like)

    def _load(
        self, task: Task, sized: Task, built: Built, subject: int, weight_bytes: int
    ) -> _Loaded:
        like, operands, buffers = self._operands(task, sized, built.config, subject)
        self._board.move_on("load")
        kernel = self._device.bind(built.binary, sized, buffers, weight_bytes)
        return _Loaded(sized.typical, like, subject, kernel, operands, buffers)

    @contextmanager
    def _loaded(
        self, task: Task, kernels: Sequence[Built], weight_bytes: int
    ) -> Iterator[list[_Loaded]]:
        with ExitStack() as stack:
            loaded = []
            for subject, built in enumerate(kernels):
                loaded.append(self._load(task, task, built, subject, weight_bytes))
                stack.callback(loaded[-1].kernel.close)
            yield loaded

    def _check_other_sizes(self, task: Task, built: Built, subject: int) -> None:
        for other in at_other_sizes(task):
            loaded = self._load(task, other, built, subject, 0)
            try:
                self._check(loaded)
            except WrongAnswerError as error:
                sizes = ", ".join(f"{name}={size}" for name, size in typical_sizes(other).items())
                raise WrongAnswerError(f"at {sizes}: {error}") from error
            finally:
                loaded.kernel.close()

    def _check(self, loaded: _Loaded) -> None:
        timeouts, expectations = self._setup.timeouts(loaded.task), loaded.operands.expectations
        self._board.enter("check", timeouts.check_s, loaded.subject)
        for name, expectation in expectations.items():
            expectation.poison(loaded.buffers[name])
        self._board.enter("run", timeouts.run_s, loaded.subject)
        try:
            whole = loaded.kernel.run()
            self._board.enter("check", timeouts.check_s, loaded.subject)
            for name, buffer in loaded.buffers.items():
                if damage := buffer.damage(name):
                    raise WrongAnswerError(damage)
        except BaseException:
            # The next candidate must not be blamed for what this one did to the buffers.
            self._store.forget(loaded.task, loaded.like)
            raise
        for name, expectation in expectations.items():
            expectation.require(loaded.buffers[name], whole)

    def _sampler(self, loaded: _Loaded) -> Sampler:
        # A sample may be a warm-up call and a timed one, or a millisecond of short ones.
        limit_s = 2 * self._setup.timeouts(loaded.task).run_s + 0.05

        def sample() -> float:
            self._board.enter("time", limit_s, loaded.subject)
            return loaded.kernel.sample()

        return sample
