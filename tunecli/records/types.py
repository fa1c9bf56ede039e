"""The lines of a log. Fields may be added, with defaults, but are never renamed or reused.

`elapsed_s` is always the run's own clock: it counts from the start of `tune`, and each `resume`
carries on from the last line.
"""

from statistics import median
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from tunecli.records.effort import Effort
from tunecli.records.precision import PrecisionEvent
from tunecli.records.program import ProgramEvent, ProgramModel

FORMAT_VERSION = 3
"""The newest that can be read."""

StoredConfig: TypeAlias = dict[str, Any]
"""A value for each knob, plus `template` and `version`."""
Status: TypeAlias = Literal[
    "ok",
    "unmeasured",
    "invalid_schedule",
    "build_error",
    "build_timeout",
    "device_error",
    "run_error",
    "run_timeout",
    "wrong_answer",
]
PASSED: frozenset[Status] = frozenset({"ok", "unmeasured"})
Ending: TypeAlias = Literal["converged", "exhausted", "hopeless"]
"""Why a task needs no more trials: early stopping, no config left, or none that works."""


class Failure(Struct, frozen=True, gc=False):
    stage: str
    message: str
    traceback: str = ""
    """For a dead worker, its signal and last output."""
    signal: str | None = None
    """Such as `SIGSEGV`."""


class Calls(Struct, frozen=True):
    """How many of a model's calls came at, or close to, these sizes of its open axes."""

    sizes: dict[str, int]
    count: Annotated[int, Meta(ge=1)]


class Options(Struct, frozen=True, kw_only=True):
    """What `tune` was asked for. Paths are absolute."""

    workload: str
    target: str = "llvm"
    threads: int | None = None
    trials: int | None = None
    time_budget_s: float | None = None
    early_stopping: int | None = None
    seed: int = 0
    tuner: str = "xgb"
    tasks: str | None = None
    input_shapes: str | None = None
    dims: dict[str, int | str] = field(default_factory=dict)
    traffic: tuple[Calls, ...] = ()
    """The sizes that occurred together in the samples."""
    build_timeout_s: float | None = None
    run_timeout_s: float | None = None
    measure: bool = True
    library: str | None = None
    """None under `--no-library`."""
    retune: bool = False
    records: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    cluster: str | None = None
    samples: str | None = None
    """None also where they came from Python's memory."""
    max_error: float | None = None
    precision: tuple[str, ...] | None = None
    metric: bool = False
    """Whether a function from Python takes the error's place."""
    score: str | None = None
    score_folder: str | None = None
    """Where that command is run."""
    max_score_drop: float | None = None
    member: int | None = None
    """For one model's run within a program's, its place in that run's `models`."""
    kl: bool = False
    """Whether the error is a KL divergence, so that `max_error` is `--max-kl`."""
    text: str | None = None
    tokenizer: str | None = None


def format_version(options: Options) -> int:
    """The oldest version whose readers take a run for what it is."""
    if options.member is not None or options.traffic or options.max_error is not None:
        return 3
    return 2 if any(isinstance(size, str) for size in options.dims.values()) else 1


class TaskInfo(Struct, frozen=True, kw_only=True):
    name: str
    weight: int
    flops: int
    definition: dict[str, Any]
    """As `encode_task` gives it."""
    templates: dict[str, int] = field(default_factory=dict)
    """The version of each template that is searched."""
    default: StoredConfig | None = None
    """What an untuned model uses. None where the task is skipped or has no valid config."""
    seeds: tuple[StoredConfig, ...] = ()
    """Configs from the library and from `--records`, which are tried right after the default."""
    share: float = 1.0
    """Of the model's calls. An open task is listed once for each band of sizes."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Those at which an open task is timed, and which `flops` is for."""

    @property
    def mean_weight(self) -> float:
        return self.weight * self.share


class Run(Struct, frozen=True, kw_only=True, tag="run"):
    """The first line."""

    format_version: int
    started: str = ""
    """ISO 8601, in UTC."""
    command: str = ""
    """The shell command that repeats the run."""
    seed: int = 0
    options: Options
    target: str
    """In full, as `--target` takes it."""
    hardware: dict[str, Any] = field(default_factory=dict)
    """As `encode_target` gives it."""
    environment: dict[str, Any] = field(default_factory=dict)
    """All that `describe` prints."""
    model_sha256: str | None = None
    """None unless the workload is a file."""
    whole_model: bool = False
    """False where the workload is one operator."""
    tasks: tuple[TaskInfo, ...] = ()
    """The tasks that this run tunes."""
    untuned_ops: dict[str, int] = field(default_factory=dict)
    """How often each ONNX operator occurs outside the tunable tasks."""
    weight_bytes: int = 0
    """Of the whole model, which decides whether a kernel finds its weights in the cache."""
    fixed_kernels: int = 0
    """The distinct kernels that are not tuned."""
    load_s: float = 0.0
    """The part of `import_s` that went to the model itself."""
    peak_flops: float | None = None
    """What the target's threads reach on multiply-adds alone, where that was measured."""
    format_peak_flops: dict[str, float] = field(default_factory=dict)
    """The same in each format that the chip multiplies."""
    read_rates: tuple[tuple[int, float], ...] = ()
    """Rising sizes in bytes, each with the bytes a second at which it is read again and again."""
    import_s: float = 0.0
    models: tuple[ProgramModel, ...] = ()
    """Only for a whole program."""


class TaskList(Struct, frozen=True, kw_only=True, tag="tasks"):
    """The fields of the first line that a run knows only once it has chosen its precision."""

    tasks: tuple[TaskInfo, ...]
    untuned_ops: dict[str, int]
    weight_bytes: int
    fixed_kernels: int
    load_s: float
    elapsed_s: float = 0.0

    def applied_to(self, run: Run) -> Run:
        fields = asdict(self)
        del fields["elapsed_s"]
        return replace(run, **fields)


class Trial(Struct, frozen=True, kw_only=True, tag="trial", omit_defaults=True, gc=False):
    """One candidate that was tried."""

    number: int = 0
    """Counts from 1 through the whole run."""
    task: str
    config: StoredConfig
    status: Status
    times_s: tuple[float, ...] = ()
    error: Failure | None = None
    default: bool = False
    """Whether this is the config that an untuned model uses."""
    corrected_s: float | None = None
    """The time with the machine's drift taken out, which is what ranks a task's trials."""
    predicted_s: float | None = None
    """The cost model's forecast of `corrected_s`."""
    work: float = 1.0
    """The share of the direct algorithm's arithmetic that it does, where it saves some."""
    checked: str | None = None
    """Where the output was checked: `native` or `emulator`."""
    worker: str | None = None
    search_s: float = 0.0
    build_s: float = 0.0
    run_s: float = 0.0
    """The trial's share of the wall clock, so that a run's trials add up to its profile."""
    elapsed_s: float = 0.0


class Finalist(Struct, frozen=True, kw_only=True, omit_defaults=True):
    config: StoredConfig
    times_s: tuple[float, ...] = ()
    """One sample a round, so that equal positions were timed next to each other."""
    default: bool = False
    error: Failure | None = None


class Final(Struct, frozen=True, kw_only=True, tag="final"):
    """A task's best configs and its default, timed again and interleaved."""

    task: str
    finalists: tuple[Finalist, ...]
    winner: int | None
    """An index into `finalists`, or None where every one failed."""
    worker: str | None = None
    run_s: float = 0.0
    elapsed_s: float = 0.0


class Reused(Struct, frozen=True, kw_only=True, tag="reused"):
    """A task that is skipped, with the library's entry for it."""

    task: str
    config: StoredConfig
    best_s: float
    default_s: float | None = None
    trials: int = 0
    """Those that the entry came from. They are not this run's."""
    retimed: bool = False
    effort: Effort = field(default_factory=Effort)
    work: float = 1.0
    elapsed_s: float = 0.0


class TaskEnd(Struct, frozen=True, kw_only=True, tag="task_end"):
    task: str
    ending: Ending
    rejections: dict[str, int] = field(default_factory=dict)
    """How many sampled configs were turned down for each reason, at no cost in trials."""
    elapsed_s: float = 0.0


class Fault(Struct, frozen=True, kw_only=True, tag="fault"):
    """An exception in the search that cost no trial. Its repeats are left out."""

    task: str | None = None
    config: StoredConfig | None = None
    error: Failure
    elapsed_s: float = 0.0


class Block(Struct, frozen=True, kw_only=True):
    """Some consecutive rounds of the whole model's timing, without what other processes added.

    Each figure is a sum over the kernels, of that kernel's time at the first decile.
    """

    default_s: float
    tuned_s: float
    yardstick_s: float
    doubtful: float = 0.0
    """The share of `tuned_s` that may still be waiting for a core."""


class TaskInModel(Struct, frozen=True, kw_only=True):
    """One call of a task between its neighbours: the median of each block."""

    default_times_s: tuple[float, ...]
    tuned_times_s: tuple[float, ...]


class SizeTiming(Struct, frozen=True, kw_only=True):
    """The medians of a model with open sizes at one call."""

    sizes: dict[str, int]
    share: float
    default_s: float
    tuned_s: float


class Peer(Struct, frozen=True, kw_only=True):
    """ONNX Runtime on the model as given, in turn with the tuned model: whole calls from Python."""

    version: str
    times_s: tuple[float, ...]
    tuned_times_s: tuple[float, ...]

    @property
    def speedup(self) -> float | None:
        """Above 1 where the tuned model is the faster."""
        timed = self.times_s and self.tuned_times_s and median(self.tuned_times_s) > 0
        return median(self.times_s) / median(self.tuned_times_s) if timed else None


class Overlap(Struct, frozen=True, kw_only=True):
    """The tuned model on a GPU, with and without programmatic dependent launch."""

    tasks: str = ""
    """A digest of the model's tasks. The choice holds for no others."""
    chosen: bool = False
    times_s: tuple[float, ...] = ()
    overlapped_times_s: tuple[float, ...] = ()
    error: str | None = None


class ModelTiming(Struct, frozen=True, kw_only=True, tag="model"):
    """The whole model, default against tuned, interleaved."""

    default_times_s: tuple[float, ...] = ()
    tuned_times_s: tuple[float, ...] = ()
    winners: dict[str, StoredConfig] = field(default_factory=dict)
    """By task, each finalist that beat the task's own winner inside the model."""
    rejected_times_s: tuple[float, ...] = ()
    """The model with the search's configs, where it was no faster and the defaults were kept."""
    blocks: tuple[Block, ...] = ()
    tasks: dict[str, TaskInModel] = field(default_factory=dict)
    by_size: tuple[SizeTiming, ...] = ()
    """With open sizes, every other time of the model is a mean over these calls."""
    peer: Peer | None = None
    """None where ONNX Runtime is not installed, refused the model, or ran out of time."""
    overlap: Overlap | None = None
    skipped: str | None = None
    """Why there are no times."""
    error: Failure | None = None
    run_s: float = 0.0
    elapsed_s: float = 0.0

    @property
    def tuned_was_slower(self) -> bool:
        """Only in a log of the first release, which kept configs that lost by less than noise."""
        timed = self.default_times_s and self.tuned_times_s
        return bool(timed) and median(self.tuned_times_s) > median(self.default_times_s)


class Resume(Struct, frozen=True, kw_only=True, tag="resume"):
    started: str = ""
    options: Options
    """From here on. The budgets are totals for the whole run."""
    import_s: float = 0.0
    elapsed_s: float = 0.0


class End(Struct, frozen=True, kw_only=True, tag="end"):
    """The last line of `tune` and of each `resume`, unless the process was killed."""

    status: Literal["complete", "interrupted"]
    reason: str = ""
    """What ended it: `trials`, `time`, `tasks` (none needs more), a signal's name or an error."""
    elapsed_s: float = 0.0


_SearchEvent: TypeAlias = Trial | Final | Reused | TaskEnd | Fault | ModelTiming
Event: TypeAlias = ProgramEvent | PrecisionEvent | TaskList | _SearchEvent | Resume | End
Record: TypeAlias = Run | Event


def faults_of(record: Record) -> list[Fault]:
    """Every failure that a line holds."""
    if isinstance(record, Fault):
        return [record]
    if isinstance(record, Trial) and record.error:
        return [Fault(task=record.task, config=record.config, error=record.error)]
    if isinstance(record, Final):
        failed = ((one.config, one.error) for one in record.finalists if one.error)
        return [Fault(task=record.task, config=config, error=error) for config, error in failed]
    if isinstance(record, ModelTiming) and record.error:
        return [Fault(error=record.error)]
    return []
