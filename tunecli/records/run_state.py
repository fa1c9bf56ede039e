"""The state of a run, from its lines so far, and what it offers a library."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tunecli.records.effort import Effort
from tunecli.records.library_entry import Entry
from tunecli.records.limits import Limits
from tunecli.records.precision import PrecisionState
from tunecli.records.program import ProgramState
from tunecli.records.task_state import TaskState, TaskStates
from tunecli.records.types import (
    End,
    Event,
    ModelTiming,
    Overlap,
    Record,
    Resume,
    Reused,
    Run,
    StoredConfig,
    TaskList,
    Trial,
)


@dataclass(frozen=True)
class Offer:
    entry: Entry
    outranked: tuple[StoredConfig, ...] = ()
    """The configs that lost to the entry's in a second timing."""


class RunState:
    """Follows one run's lines, in constant memory."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.task_states = TaskStates(run)
        self.options = run.options
        self.elapsed_s = run.import_s
        self.budget_start_s = 0.0
        """Where on the run's clock its present time budget began."""
        self.complete = False
        self.model_due = True
        """Whether anything was tried since the whole model's last timing."""
        self.speedup_over_onnx_runtime: float | None = None
        """Of the tuned model, when the two were last timed in turn."""
        self.overlap: Overlap | None = None
        """The last trial of programmatic dependent launch."""
        self.reused: dict[str, Reused] = {}
        self.precision = PrecisionState()
        self.program = ProgramState()
        self.has_tasks = run.options.max_error is None
        """False until a run that chooses its precision has listed them."""
        self._budget = Effort()

    @property
    def trials(self) -> int:
        return sum(state.trials for state in self.task_states.tasks.values())

    def add(self, event: Event) -> None:
        self.task_states.add(event)
        self.precision.add(event)
        self.program.add(event)
        self.elapsed_s = max(self.elapsed_s, event.elapsed_s)
        self.complete = isinstance(event, End) and event.status == "complete"
        if isinstance(event, Resume):
            if event.options.time_budget_s != self.options.time_budget_s:
                self.budget_start_s = event.elapsed_s - event.import_s
            if Limits.of(event.options) != Limits.of(self.options):
                self.program.ended.clear()
            self.options = event.options
        elif isinstance(event, Trial | ModelTiming):
            self.model_due = isinstance(event, Trial)
            if isinstance(event, ModelTiming) and event.peer:
                self.speedup_over_onnx_runtime = event.peer.speedup
            if isinstance(event, ModelTiming) and event.overlap:
                self.overlap = event.overlap
        elif isinstance(event, TaskList):
            self.run, self.has_tasks = event.applied_to(self.run), True
            self.budget_start_s = event.elapsed_s
        elif isinstance(event, Reused):
            self.reused[event.task] = event
        elif isinstance(event, End) and self.complete:
            self._budget = self._budget.merged(self._spent(event))

    def offers(self) -> Iterator[Offer]:
        """One for each task with a config that was checked and timed on the device."""
        fixed = {name: size for name, size in self.options.dims.items() if isinstance(size, int)}
        for task in self.run.tasks:
            state = self.task_states.tasks[task.name]
            choice = state.choice
            if choice is None or not choice.best_s or choice.best_s < 0:
                continue
            reused = self.reused.get(task.name)
            entry = Entry(
                task=task.name,
                templates=task.templates,
                config=choice.config,
                best_s=_rounded(choice.best_s),
                default_s=_rounded(choice.default_s) if choice.default_s else None,
                retimed=reused.retimed if reused else choice.retimed,
                trials=reused.trials if reused else state.trials,
                effort=reused.effort if reused else self._effort(state),
                sizes=fixed | task.sizes,
                target=self.run.target,
                hardware=self.run.hardware,
                definition=task.definition,
            )
            yield Offer(entry, tuple(finalist.config for finalist in state.finalists))

    def _spent(self, end: End) -> Effort:
        limits = Limits.of(self.options)
        tasks = max(1, len(self.run.tasks) - len(self.reused))
        # A run keeps back a little of its time, and must still count as having used it.
        seconds = limits.seconds if end.reason == "time" and limits.seconds else end.elapsed_s
        return Effort(trials_per_task=self.trials / tasks, seconds_per_task=seconds / tasks)

    def _effort(self, state: TaskState) -> Effort:
        # A task is finished only once its winner has been confirmed.
        if state.timed > 1 and (state.final is None or state.trials_since_final):
            return self._budget
        limits = Limits.of(self.options)
        if state.ending == "converged" and limits.patience is None:
            # It stopped near the peak, as it would again with this budget.
            return self._budget.merged(limits.per_task(len(self.run.tasks)))
        patience = limits.patience if state.ending == "converged" else None
        ending = Effort(patience=patience, exhausted=state.ending == "exhausted")
        return self._budget.merged(ending)


def run_states(records: Iterable[Record]) -> list[RunState]:
    """One for each run in a log."""
    found: list[RunState] = []
    for record in records:
        if isinstance(record, Run):
            found.append(RunState(record))
        elif found:
            found[-1].add(record)
    return found


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.5g}")
