"""What a run achieved, computed from its log alone."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, Literal

import msgspec

from tunecli.errors import UsageError
from tunecli.records.command import with_budgets
from tunecli.records.lines import LogSource, source_name
from tunecli.records.peak import peak_share
from tunecli.records.precision import (
    LayerList,
    PrecisionState,
    PrecisionSummary,
    Sensitivity,
    Variant,
    VariantTimes,
)
from tunecli.records.program import ProgramState
from tunecli.records.program_summary import ModelInProgram, ScoreSummary, joined, speedup_of
from tunecli.records.reader import read_records
from tunecli.records.task_state import TaskState, TaskStates
from tunecli.records.trials import TrialList
from tunecli.records.tvm import TvmRun, TvmTrial
from tunecli.records.types import (
    PASSED,
    Block,
    End,
    Event,
    Fault,
    Final,
    ModelTiming,
    Record,
    Resume,
    Reused,
    Run,
    SizeTiming,
    StoredConfig,
    TaskEnd,
    TaskInfo,
    TaskList,
    Trial,
    faults_of,
)

_LOGGER = logging.getLogger(__name__)
_SHORTEST_S, _LONGEST_S = 1e-15, 1e9


@dataclass(frozen=True)
class TrialCounts:
    total: int
    ok: int
    failed: int
    unmeasured: int


@dataclass(frozen=True)
class TaskSummary:
    name: str
    weight: int
    """How often the model runs it."""
    flops: int | None
    trials: int
    failed: int
    source: Literal["tuned", "library", "default"]
    default_s: float | None
    best_s: float | None
    config: StoredConfig | None
    """None where no config has passed."""
    times_s: tuple[float, ...] = ()
    """The samples behind `best_s`."""
    ending: str | None = None
    """Why it needs no more trials: `converged`, `exhausted` or `hopeless`."""
    rejections: Mapping[str, int] = field(default_factory=dict)
    """How many configs were turned down for each reason, at no cost in trials."""
    share: float = 1.0
    """Of the model's calls, for an open task at one band of sizes."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    peak_share: float | None = None
    """Of the machine's peak in the task's format, or of its bandwidth where that is the limit."""

    @property
    def mean_weight(self) -> float:
        return self.weight * self.share

    @property
    def speedup(self) -> float | None:
        return ratio(self.default_s, self.best_s)

    @property
    def gflops(self) -> float | None:
        return ratio(self.flops and self.flops / 1e9, self.best_s)

    @property
    def all_failed(self) -> bool:
        """Whether the task was tried and nothing worked."""
        return self.config is None and (self.trials > 0 or self.ending is not None)


@dataclass(frozen=True)
class ModelSummary:
    """The whole model's medians, timed interleaved."""

    default_s: float | None
    tuned_s: float | None
    skipped: str | None
    """Why there are no times."""
    defaults_kept: bool = False
    """The search found other configs, but the model was not measured faster with them."""
    rejected_s: float | None = None
    """The model with those configs."""
    blocks: tuple[Block, ...] = field(default=(), repr=False)
    by_size: tuple[SizeTiming, ...] = ()
    """With open sizes, the calls over which the times above are means."""
    onnxruntime_speedup: float | None = None
    """Of the tuned model over ONNX Runtime on the model as given."""
    onnxruntime_version: str | None = None

    @property
    def speedup(self) -> float | None:
        return ratio(self.default_s, self.tuned_s)


@dataclass(frozen=True)
class TuningSummary:
    log: str
    status: Literal["complete", "interrupted"]
    """`interrupted` also where the run was killed or is still going."""
    reason: str | None
    """What ended it, where the log says."""
    elapsed_s: float | None
    counts: TrialCounts
    failures: Mapping[str, int]
    """How many trials failed with each status, the commonest first."""
    tasks: tuple[TaskSummary, ...] = field(repr=False)
    model: ModelSummary | None
    profile_s: Mapping[str, float | None] = field(repr=False)
    """Where the tuning time went."""
    trials: Sequence[Trial] = field(repr=False)
    errors: Sequence[Trial] = field(repr=False)
    """The trials that failed. The `error` of each has its stage, message and traceback."""
    other_errors: tuple[Fault, ...] = field(repr=False)
    """Failures in the search, in a finalist's second timing or in the whole model's."""
    run: Run = field(repr=False)
    """The log's first line: options, tasks and environment."""
    precision: PrecisionSummary | None = None
    """None without `--max-error`."""
    models: tuple[ModelInProgram, ...] = ()
    """Only for a whole program, whose tasks and trials are those of all its models."""
    score: ScoreSummary | None = None

    @property
    def members(self) -> tuple["TuningSummary", ...]:
        """The runs of a program's models."""
        return tuple(model.summary for model in self.models if model.summary)

    @property
    def program_speedup(self) -> float | None:
        return speedup_of(self.models)

    @property
    def latencies_s(self) -> tuple[float, float] | None:
        """The whole model as given with default kernels, and as `compile` will build it.

        Precision and the search were each timed in turn with what they replace, so their ratios
        multiply without the machine's drift.
        """
        model, precision = self.model, self.precision
        lowering = precision.speedup if precision else 1.0
        if model and model.default_s and model.tuned_s:
            return lowering * model.default_s, min(model.default_s, model.tuned_s)
        if precision and precision.float32_s and not precision.reason:
            return precision.float32_s, precision.float32_s / lowering
        return None

    @property
    def target(self) -> str | None:
        return self.run.target or None

    @property
    def workload(self) -> str | None:
        return self.run.options.workload or None

    @property
    def tvm_tool(self) -> str | None:
        """The TVM tuner that wrote the log, or None for tunecli's own."""
        return self.run.tool if isinstance(self.run, TvmRun) else None

    @property
    def timed_tasks(self) -> tuple[TaskSummary, ...]:
        return tuple(task for task in self.tasks if task.best_s is not None)

    @property
    def estimated_s(self) -> float | None:
        """The timed tasks' best times, weighted and summed. It is no measurement of the model."""
        return self._weighted([task.best_s for task in self.timed_tasks])

    @property
    def estimated_default_s(self) -> float | None:
        """The same sum over the same tasks' defaults."""
        return self._weighted([task.default_s for task in self.timed_tasks])

    def _weighted(self, times_s: Sequence[float | None]) -> float | None:
        # TVM's logs do not say how often a model runs each task.
        if self.tvm_tool or not times_s or None in times_s:
            return None
        pairs = zip(self.timed_tasks, times_s, strict=True)
        return sum(task.mean_weight * (time_s or 0.0) for task, time_s in pairs)

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints, as plain data."""
        model = self.model and {**asdict(self.model), "speedup": self.model.speedup}
        tasks = [
            {**asdict(task), "speedup": task.speedup, "gflops": task.gflops} for task in self.tasks
        ]
        before_s, after_s = self.latencies_s or (None, None)
        document: dict[str, Any] = {
            "written_by": self.tvm_tool or "tunecli",
            "workload": self.workload,
            "status": self.status,
            "reason": self.reason,
            "target": self.target,
            "elapsed_s": self.elapsed_s,
            "before_s": before_s,
            "after_s": after_s,
            "trials": self.counts,
            "failures": self.failures,
            "tasks": tasks,
            "estimated_s": self.estimated_s,
            "estimated_default_s": self.estimated_default_s,
            "estimated_tasks": len(self.timed_tasks),
            "model": model,
            "precision": self.precision,
            "untuned_ops": self.run.untuned_ops,
            "profile_s": self.profile_s,
        }
        if self.models:
            document["models"] = [model.to_json() for model in self.models]
            document |= {"program_speedup": self.program_speedup, "score": self.score}
        return msgspec.json.decode(msgspec.json.encode(document))


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    """None unless both figures exist and the quotient is finite."""
    if numerator is None or not denominator:
        return None
    quotient = numerator / denominator
    return quotient if math.isfinite(quotient) else None


def summarize_runs(source: LogSource) -> list[TuningSummary]:
    """A summary of each run in a log. There is at least one."""
    return summarize_records(read_records(source), source_name(source))


def summarize(source: LogSource, run: int | None = None) -> TuningSummary:
    """One run's summary: that with the given index in a concatenated log, or else the last."""
    summaries = summarize_runs(source)
    name, count = source_name(source), len(summaries)
    if run is None and count > 1:
        _LOGGER.warning("%s holds %d runs; using the last", name, count)
    if run is not None and not -count <= run < count:
        raise UsageError(f"{name} has no run {run}; give an index from 0 to {count - 1}")
    return summaries[-1 if run is None else run]


def summarize_records(records: Iterable[Record], log: str) -> list[TuningSummary]:
    tallies: list[_Tally] = []
    for record in records:
        if isinstance(record, Run):
            tallies.append(_Tally(record))
        else:
            tallies[-1].add(record)
    groups: list[list[_Tally]] = []
    for tally in tallies:
        if tally.run.options.member is not None and groups and groups[-1][0].run.models:
            groups[-1].append(tally)
        else:
            groups.append([tally])
    return [
        joined(first.summary(log), first.program, [member.summary(log) for member in members])
        if first.run.models
        else first.summary(log)
        for first, *members in groups
    ]


class _Tally:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._task_states = TaskStates(run)
        kind = TvmTrial if isinstance(run, TvmRun) else Trial
        self._trials, self._errors = TrialList(kind), TrialList(kind)
        self._other_errors: list[Fault] = []
        self._statuses: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        self._rejections: dict[str, dict[str, int]] = {}
        self._profile_s = {"import": run.import_s, "search": 0.0, "build": 0.0, "run": 0.0}
        self._works: dict[bytes, float] = {}
        self._model: ModelTiming | None = None
        self._precision = PrecisionState()
        self.program = ProgramState()
        self._last: Event | None = None
        self._elapsed_s = run.import_s

    def add(self, event: Event) -> None:
        self._task_states.add(event)
        self._last = event
        if event.elapsed_s > self._elapsed_s:
            self._elapsed_s = event.elapsed_s
        if isinstance(event, Trial | Reused) and 0 < event.work < 1:
            self._works[_kernel_key(event.task, event.config)] = event.work
        if isinstance(event, Trial):
            self._add_trial(event)
            return
        self._other_errors += faults_of(event)
        self._precision.add(event)
        self.program.add(event)
        if isinstance(event, Final):
            self._profile_s["run"] += event.run_s
        elif isinstance(event, ModelTiming):
            self._model = event
            self._profile_s["model"] = self._profile_s.get("model", 0.0) + event.run_s
        elif isinstance(event, LayerList | Sensitivity | Variant | VariantTimes):
            self._profile_s["precision"] = self._profile_s.get("precision", 0.0) + event.run_s
        elif isinstance(event, TaskList):
            self.run = event.applied_to(self.run)
        elif isinstance(event, TaskEnd):
            self._rejections[event.task] = event.rejections
        elif isinstance(event, Resume):
            self._profile_s["import"] += event.import_s
            self.run = with_budgets(self.run, event.options)

    def _add_trial(self, trial: Trial) -> None:
        if not trial.number:
            trial = msgspec.structs.replace(trial, number=len(self._trials) + 1)
        self._trials.append(trial)
        self._statuses[trial.status] += 1
        self._model = None  # It was timed with the configs of before this trial.
        if trial.status not in PASSED:
            self._errors.append(trial)
            self._failed[trial.task] += 1
        profile_s = self._profile_s
        profile_s["search"] += trial.search_s
        profile_s["build"] += trial.build_s
        profile_s["run"] += trial.run_s

    def summary(self, log: str) -> TuningSummary:
        end = self._last if isinstance(self._last, End) else None
        infos = {task.name: task for task in self.run.tasks}
        clocked = not isinstance(self.run, TvmRun)
        statuses, max_error = self._statuses, self.run.options.max_error
        return TuningSummary(
            log=log,
            status=end.status if end else "interrupted",
            reason=(end.reason or None) if end else None,
            elapsed_s=self._elapsed_s if clocked else None,
            counts=TrialCounts(
                len(self._trials), statuses["ok"], len(self._errors), statuses["unmeasured"]
            ),
            failures={name: count for name, count in statuses.most_common() if name not in PASSED},
            tasks=tuple(
                self._task(name, infos.get(name), state)
                for name, state in self._task_states.tasks.items()
            ),
            model=_model_summary(self._model) if self._model else None,
            profile_s=self._profile_s if clocked else dict.fromkeys(self._profile_s),
            trials=self._trials,
            errors=self._errors,
            other_errors=tuple(self._other_errors),
            run=self.run,
            precision=None
            if max_error is None
            else self._precision.summary(max_error, self.run.options.kl),
        )

    def _task(self, name: str, info: TaskInfo | None, state: TaskState) -> TaskSummary:
        choice = state.choice
        best_s = plausible_time(choice.best_s) if choice else None
        work = self._works.get(_kernel_key(name, choice.config), 1.0) if choice else 1.0
        return TaskSummary(
            name=name,
            weight=info.weight if info else 1,
            flops=(info.flops or None) if info else None,
            trials=state.trials,
            failed=self._failed[name],
            source=choice.source if choice else "default",
            default_s=plausible_time(choice.default_s) if choice else None,
            best_s=best_s,
            config=choice.config if choice else None,
            times_s=tuple(filter(plausible_time, choice.times_s)) if choice else (),
            ending=state.ending,
            rejections=self._rejections.get(name, {}),
            share=min(max(info.share, 0.0), 1.0) if info else 1.0,
            sizes=info.sizes if info else {},
            peak_share=peak_share(info, self.run, best_s, work) if info else None,
        )


def _kernel_key(task: str, config: StoredConfig) -> bytes:
    return msgspec.json.encode((task, config), order="sorted")


def _model_summary(timing: ModelTiming) -> ModelSummary:
    default_s, tuned_s, rejected_s = (
        plausible_time(median(times_s)) if times_s else None
        for times_s in (timing.default_times_s, timing.tuned_times_s, timing.rejected_times_s)
    )
    skipped = timing.skipped or (timing.error.message if timing.error else None)
    kept = bool(rejected_s or timing.tuned_was_slower or (timing.error and timing.winners))
    blocks = (
        one
        for one in timing.blocks
        if all(map(plausible_time, (one.default_s, one.tuned_s, one.yardstick_s)))
    )
    beside = (timing.peer.speedup, timing.peer.version) if timing.peer else ()
    return ModelSummary(
        default_s, tuned_s, skipped, kept, rejected_s, tuple(blocks), timing.by_size, *beside
    )


def plausible_time(time_s: float | None) -> float | None:
    return time_s if time_s is not None and _SHORTEST_S < time_s < _LONGEST_S else None
