"""What a run has to offer a library."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tunecli.records.entry import Effort, Entry
from tunecli.records.limits import Limits
from tunecli.records.standing import Standing, Standings
from tunecli.records.types import End, Event, Record, Resume, Reused, Run, StoredConfig, TaskInfo


@dataclass(frozen=True)
class Offer:
    entry: Entry
    outranked: tuple[StoredConfig, ...] = ()
    """The configs that lost to the entry's in a second timing."""


class Harvest:
    """Follows one run's lines, in constant memory."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.standings = Standings(run)
        self.options = run.options
        self.elapsed_s = run.import_s
        self.complete = False
        self._reused: dict[str, Reused] = {}
        self._budget = Effort()

    @property
    def trials(self) -> int:
        return sum(standing.trials for standing in self.standings.tasks.values())

    def add(self, event: Event) -> None:
        self.standings.add(event)
        self.elapsed_s = max(self.elapsed_s, event.elapsed_s)
        self.complete = isinstance(event, End) and event.status == "complete"
        if isinstance(event, Resume):
            self.options = event.options
        elif isinstance(event, Reused):
            self._reused[event.task] = event
        elif isinstance(event, End) and self.complete:
            self._budget = self._budget.merged(self._spent(event))

    def offers(self) -> Iterator[Offer]:
        """One for each task with a config that was checked and timed on the device."""
        for task in self.run.tasks:
            standing = self.standings.tasks[task.name]
            choice = standing.choice
            if choice is None or not choice.best_s or choice.best_s < 0:
                continue
            reused = self._reused.get(task.name)
            entry = Entry(
                task=task.name,
                templates=task.templates,
                config=choice.config,
                best_s=_rounded(choice.best_s),
                default_s=_rounded(choice.default_s) if choice.default_s else None,
                retimed=choice.retimed,
                trials=reused.trials if reused else standing.trials,
                effort=self._effort(task, standing),
                target=self.run.target,
                hardware=self.run.hardware,
                definition=task.definition,
            )
            finalists = standing.final.finalists if standing.final and choice.retimed else ()
            yield Offer(entry, tuple(finalist.config for finalist in finalists))

    def _spent(self, end: End) -> Effort:
        limits = Limits.of(self.options)
        tasks = max(1, len(self.run.tasks) - len(self._reused))
        # A run keeps back a little of its time, and must still count as having used it.
        seconds = limits.seconds if end.reason == "time" and limits.seconds else end.elapsed_s
        return Effort(trials_per_task=self.trials / tasks, seconds_per_task=seconds / tasks)

    def _effort(self, task: TaskInfo, standing: Standing) -> Effort:
        if task.name in self._reused:
            return self._budget
        # A task is finished only once its winner has been confirmed.
        if standing.timed > 1 and (standing.final is None or standing.trials_since_final):
            return self._budget
        patience = Limits.of(self.options).patience if standing.ending == "converged" else None
        ending = Effort(patience=patience, exhausted=standing.ending == "exhausted")
        return self._budget.merged(ending)


def harvests(records: Iterable[Record]) -> list[Harvest]:
    """One for each run in a log."""
    found: list[Harvest] = []
    for record in records:
        if isinstance(record, Run):
            found.append(Harvest(record))
        elif found:
            found[-1].add(record)
    return found


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.5g}")
