"""A run's progress on standard error: a live view on a terminal, and plain lines elsewhere."""

import math
import time
from pathlib import Path
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tunecli.cli.output import note, stderr_console
from tunecli.records.limits import Limits
from tunecli.records.precision import Variant
from tunecli.records.program import ModelEnd, Scored
from tunecli.records.reader import read_records
from tunecli.records.run_state import RunState, run_states
from tunecli.records.summary import ratio
from tunecli.records.types import (
    PASSED,
    Event,
    Final,
    Record,
    Resume,
    Run,
    TaskInfo,
    TaskList,
    Trial,
    faults_of,
)
from tunecli.records.user_kernel import is_replay
from tunecli.reports.causes import Incident
from tunecli.reports.failures import failure_view
from tunecli.reports.labels import task_labels
from tunecli.reports.precision import variant_text
from tunecli.reports.program import scored_text
from tunecli.reports.text import printable
from tunecli.reports.units import counted, format_duration, format_ratio, format_time

_REDRAW_S = 0.5
_FIRST_LINE_S = 2.0
_LINE_GROWTH = 0.1
_RAREST_LINE_S = 60.0
_FRAME_ROWS = 5


class ProgressView:
    """It draws only when a line is logged, so that no thread of its own disturbs a timing."""

    def __init__(self, verbose: bool, resumed: Path | None = None) -> None:
        self._verbose, self._resumed = verbose, resumed
        self._console = stderr_console()
        self._run_state: RunState | None = None
        self._runs: dict[int | None, RunState] = {}
        """By their place in a program. None has the program's own, or the only one."""
        self._live: Live | None = None
        self._labels: dict[str, str] = {}
        self._failed = 0
        self._earlier = 0, 0.0
        """The trials and the time of before this invocation."""
        self._stage = "searching"
        self._next_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def __call__(self, record: Record) -> None:
        if isinstance(record, Resume) and self._resumed and not self._runs:
            earlier = run_states(read_records(self._resumed, "resume", warn=lambda _: None))
            self._runs = {state.options.member: state for state in earlier}
        if isinstance(record, Run):
            self._runs[record.options.member] = RunState(record)
            self._begin(self._runs[record.options.member], "Tuning")
        elif isinstance(record, Resume):
            self._runs[record.options.member].add(record)
            self._begin(self._runs[record.options.member], "Resuming")
        elif isinstance(record, Scored | ModelEnd):
            self._follow_program(self._runs[None], record)
        elif self._run_state:
            self._follow(self._run_state, record)

    def _follow_program(self, state: RunState, event: Scored | ModelEnd) -> None:
        state.add(event)
        self.__exit__()
        if isinstance(event, Scored):
            text = scored_text(event, state.program, state.options.max_score_drop)
            note(f"[{format_duration(event.elapsed_s)}] {text}")
        elif event.declined:
            note(f"{state.run.models[event.model].name} stays on ONNX Runtime: {event.declined}")

    def _begin(self, run_state: RunState, verb: str) -> None:
        self._run_state, run = run_state, run_state.run
        self._earlier = run_state.trials, run_state.elapsed_s
        self._failed, self._stage = 0, "searching"
        self.__exit__()
        if run.models:
            note(f"{verb} {run.options.workload}: {counted(len(run.models), 'model')}")
            if run.options.score:
                note(f"The score command is: {run.options.score}")
            return
        if not run_state.has_tasks:
            note(f"Choosing the precision of {run.options.workload} for {run.target}")
            return
        place = "from its recorded times" if is_replay(run) else f"for {run.target}"
        note(f"{verb} {run.options.workload} {place}: {counted(len(run.tasks), 'task')}")
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._labels = task_labels(run.tasks)
            self._live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._live.start()
            self._live.update(self._table(run_state), refresh=True)
        else:
            self._next_at = time.monotonic() + _FIRST_LINE_S

    def _follow(self, run_state: RunState, event: Event) -> None:
        run_state.add(event)
        trial = event if isinstance(event, Trial) else None
        self._failed += bool(trial and trial.status not in PASSED)
        for fault in faults_of(event) if self._verbose else ():
            self._console.print(failure_view(Incident.of(trial or fault)))
        if isinstance(event, Variant):
            note(
                f"[{format_duration(event.elapsed_s)}] {variant_text(event, run_state.options.kl)}"
            )
        elif isinstance(event, TaskList):
            self._begin(run_state, "Tuning")
        if isinstance(event, Final) and self._stage == "searching":
            self._stage, self._next_at = "timing the finalists again", 0.0
        if time.monotonic() < self._next_at or not isinstance(event, Trial | Final):
            return
        if self._live:
            self._live.update(self._table(run_state), refresh=True)
            pause_s = _REDRAW_S
        else:
            note(self._status(run_state))
            pause_s = min(_FIRST_LINE_S + _LINE_GROWTH * run_state.elapsed_s, _RAREST_LINE_S)
        self._next_at = time.monotonic() + pause_s

    def _left_s(self, run_state: RunState) -> float | None:
        """To the nearer limit, at this invocation's rate of trials."""
        limits = Limits.of(run_state.options)
        left_s = math.inf if limits.seconds is None else limits.seconds - run_state.elapsed_s
        trials, elapsed_s = (
            run_state.trials - self._earlier[0],
            run_state.elapsed_s - self._earlier[1],
        )
        if limits.trials is not None and trials:
            left_s = min(left_s, (limits.trials - run_state.trials) * elapsed_s / trials)
        return max(left_s, 0.0) if math.isfinite(left_s) else None

    def _status(self, run_state: RunState) -> str:
        limit, left_s = run_state.options.trials, self._left_s(run_state)
        parts = (
            f"{run_state.trials:,} of {limit:,} trials"
            if limit
            else counted(run_state.trials, "trial"),
            self._failed and f"{self._failed:,} failed",
            run_state.reused and f"{counted(len(run_state.reused), 'task')} from the library",
            left_s and f"{format_duration(left_s)} left",
        )
        facts = ", ".join(str(part) for part in parts if part)
        return f"[{format_duration(run_state.elapsed_s)}] {self._stage}: {facts}"

    def _table(self, run_state: RunState) -> RenderableType:
        table = Table(box=None, pad_edge=False, header_style="bold")
        table.add_column("Task", no_wrap=True, overflow="ellipsis", max_width=self._name_width())
        for header in ("Trials", "Best", "Speed-up"):
            table.add_column(header, justify="right", no_wrap=True)
        tasks = self._shown(run_state)
        for task in tasks:
            state = run_state.task_states.tasks[task.name]
            choice = state.choice
            # The best of many noisy trials is partly luck, which a second timing takes out.
            sure = choice and (choice.retimed or choice.source == "library")
            table.add_row(
                Text(printable(self._labels.get(task.name, task.name))),
                "library" if task.name in run_state.reused else str(state.trials),
                format_time(choice.best_s) if choice else Text("failing", "red"),
                format_ratio(ratio(choice.default_s, choice.best_s) if choice and sure else None),
            )
        if hidden := len(run_state.run.tasks) - len(tasks):
            table.add_row(Text(f"and {counted(hidden, 'lighter task')}", "dim"))
        left_s = self._left_s(run_state)
        total_s = None if left_s is None else run_state.elapsed_s + left_s
        bar = ProgressBar(total=total_s, completed=run_state.elapsed_s)
        return Group(table, bar, Text(), Text(self._status(run_state)))

    def _name_width(self) -> int:
        return max(8, self._console.width - 30)

    def _shown(self, run_state: RunState) -> list[TaskInfo]:
        """As many of the heaviest tasks as the terminal has rows for, in the model's order."""
        tasks, rows = run_state.run.tasks, max(1, self._console.height - _FRAME_ROWS - 1)
        heaviest = sorted(tasks, key=lambda task: -task.mean_weight * task.flops)[:rows]
        names = {task.name for task in heaviest}
        return [task for task in tasks if task.name in names]
