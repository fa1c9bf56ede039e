"""Checking a run's options, and spelling them as a command."""

import math
import shlex
from collections.abc import Iterator

import msgspec

from tunecli.errors import UsageError
from tunecli.measure.protocol import MeasureOptions
from tunecli.records.precision import allowance_flag
from tunecli.records.types import Options
from tunecli.search.searcher import STRATEGIES
from tunecli.tuning.workload import parse_selection

_LARGEST = 2**63 - 1


def check_options(options: Options) -> None:
    counts = (
        ("--trials", options.trials, 0),
        ("--early-stopping", options.early_stopping, 1),
        ("--seed", options.seed, 0),
    )
    for flag, count, least in counts:
        if count is not None and not (type(count) is int and least <= count <= _LARGEST):
            raise UsageError(f"{flag} must be a whole number from {least} to 2^63, not {count!r}")
    durations = (
        ("--time-budget", options.time_budget_s),
        ("--build-timeout", options.build_timeout_s),
        ("--run-timeout", options.run_timeout_s),
    )
    for flag, seconds in durations:
        if seconds is not None and not 0 < seconds < math.inf:
            raise UsageError(f"{flag} must be a positive number of seconds, not {seconds!r}")
    if options.tuner not in STRATEGIES:
        raise UsageError(f"there is no tuner {options.tuner!r}; use {', '.join(STRATEGIES)}")
    if options.tasks is not None:
        parse_selection(options.tasks)
    try:
        # From Python anything can be passed, and the log's first line must read back.
        msgspec.convert(msgspec.structs.asdict(options), Options)
    except msgspec.ValidationError as error:
        raise UsageError(f"an option has the wrong type: {error}".replace("$.", "")) from error


def measure_options(options: Options) -> MeasureOptions:
    return MeasureOptions(
        timed=options.measure,
        build_timeout_s=options.build_timeout_s,
        run_timeout_s=options.run_timeout_s,
        seed=options.seed,
        plugins=options.plugins,
    )


def repeat_command(options: Options, target: str) -> str:
    """Without `-o`, so that running it starts a new log."""
    return shlex.join(["tunecli", "tune", options.workload, *_arguments(options, target)])


def _arguments(options: Options, target: str) -> Iterator[str]:
    valued = (
        ("--target", target),
        ("--trials", options.trials),
        ("--time-budget", _duration(options.time_budget_s)),
        ("--early-stopping", options.early_stopping),
        ("--seed", options.seed),
        ("--tuner", options.tuner),
        ("--tasks", options.tasks),
        ("--input-shapes", options.input_shapes),
        *(
            ("--dim", f"{name}={size}")
            for name, size in options.dims.items()
            if not ((options.samples or options.text) and str(size).startswith("any:"))
        ),
        ("--samples", options.samples),
        ("--text", options.text),
        ("--tokenizer", options.tokenizer),
        (allowance_flag(options.kl), options.max_error),
        ("--precision", options.precision and ",".join(options.precision)),
        ("--score", options.score),
        ("--max-score-drop", options.max_score_drop),
        ("--build-timeout", _duration(options.build_timeout_s)),
        ("--run-timeout", _duration(options.run_timeout_s)),
        ("--library", options.library),
        *(("--records", log) for log in options.records),
        *(("--plugin", plugin) for plugin in options.plugins),
        ("--cluster", options.cluster),
    )
    for flag, value in valued:
        if value is not None:
            yield from (flag, str(value))
    switches = (
        ("--no-measure", not options.measure),
        ("--no-library", options.library is None),
        ("--retune", options.retune),
    )
    yield from (flag for flag, given in switches if given)


def _duration(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:.6f}".rstrip("0").rstrip(".") + "s"
