"""The logs of TVM's three tuners, turned into records that a summary can be made from."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import msgspec
from msgspec import Struct

from tunecli.records.trials import TrialList
from tunecli.records.types import End, Failure, Options, Record, Run, TaskInfo, Trial

META_SCHEDULE_FILE = "database_tuning_record.json"
"""The log inside a MetaSchedule work folder."""

_FAILED_S = 1e9
"""TVM stores a time at least this long for a candidate that has none."""
_UNKNOWN = ("unknown_error", "unknown", "unknown error")
_ERRORS = {
    1: ("invalid_schedule", "schedule", "instantiation error"),
    2: ("build_error", "build", "host compile error"),
    3: ("build_error", "build", "device compile error"),
    4: ("run_error", "run", "device runtime error"),
    5: ("wrong_answer", "check", "wrong answer"),
    6: ("build_timeout", "build", "build timeout"),
    7: ("run_timeout", "run", "run timeout"),
}


class TvmRun(Run, frozen=True, kw_only=True, tag="run"):
    tool: str
    """`AutoTVM`, `auto_scheduler` or `MetaSchedule`."""


class TvmTrial(Trial, frozen=True, kw_only=True, tag="trial"):
    status: str  # type: ignore[assignment]
    """One of tunecli's, or `unknown_error` where TVM does not say in which stage it failed."""


class _Result(Struct, array_like=True):
    costs_s: list[float]
    error_number: int


@dataclass(frozen=True)
class Measurement:
    """One line of a TVM log."""

    tool: str
    target: str
    workload: str
    """Equal for the lines of one task."""
    name: str
    config: dict[str, Any]
    costs_s: Sequence[float]
    error_number: int = 0


def parse_measurement(text: bytes) -> Measurement | None:
    """None for a line that none of the three tuners wrote."""
    try:
        match msgspec.json.decode(text):
            case {"input": [target, str(name), arguments, *_], "config": config, "result": result}:
                return _autotvm(target, name, arguments, config["entity"], result)
            case {"i": [target, str(name), arguments, _, _, config], "r": result}:
                return _autotvm(target, name, arguments, config["e"], result)
            case {"i": [[str(key), target, *_], [_, steps]], "r": result}:
                return _auto_scheduler(target, key, steps, result)
            case [int(index), [[_, decisions], costs_s, target, arguments]]:
                return _meta_schedule(target, index, arguments, decisions, costs_s)
    except (ValueError, TypeError, LookupError, RecursionError, msgspec.MsgspecError):
        pass
    return None


def is_workload_table(text: bytes) -> bool:
    """Whether a line comes from the file that lies beside a MetaSchedule log."""
    try:
        return msgspec.json.decode(text, type=tuple[str, str])[0].lstrip("-").isdigit()
    except (ValueError, msgspec.MsgspecError):
        return False


def _autotvm(target: Any, name: str, arguments: Any, entity: Any, result: Any) -> Measurement:
    outcome = msgspec.convert(result, _Result)
    return Measurement(
        "AutoTVM",
        _target(target),
        repr((name, arguments)),
        " ".join([name, *map(_argument, arguments)]),
        {str(knob): value for knob, _, value in entity},
        outcome.costs_s,
        outcome.error_number,
    )


def _auto_scheduler(target: Any, key: str, steps: Any, result: Any) -> Measurement:
    outcome = msgspec.convert(result, _Result)
    function, *arguments = msgspec.json.decode(key)
    # A workload that was not registered by name is known by the hash of its compute graph.
    name = function[:8] if len(function) == 32 and function.isalnum() else function
    return Measurement(
        "auto_scheduler",
        _target(target),
        key,
        f"{name} {','.join(map(_argument, arguments))}".strip(),
        {"steps": steps},
        outcome.costs_s,
        outcome.error_number,
    )


def _meta_schedule(
    target: Any, index: int, arguments: Any, decisions: Any, costs_s: Any
) -> Measurement:
    return Measurement(
        "MetaSchedule",
        _target(target),
        str(index),
        " ".join([f"workload{index}", *(_argument(shape) for _, _, shape in arguments or ())]),
        {"decisions": decisions},
        msgspec.convert(costs_s or [], list[float]),
    )


def _argument(value: Any) -> str:
    match value:
        case ["TENSOR", shape, _]:
            return _argument(shape)
        case list():
            return "x".join(map(_argument, value))
    return str(value)


def _target(target: Any) -> str:
    if not isinstance(target, dict):
        return str(target)
    options = (
        f"-{key}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for key, value in target.items()
        if key not in ("kind", "keys", "host") and value
    )
    return " ".join([str(target.get("kind")), *options])


def tvm_records(measurements: Iterator[Measurement]) -> Iterator[Record]:
    """One run. TVM writes no header, so the tasks are known only once every line is read."""
    trials = TrialList(TvmTrial)
    firsts: dict[tuple[str, str], tuple[str, Measurement]] = {}
    for number, measurement in enumerate(measurements, 1):
        key = (measurement.target, measurement.workload)
        label, _ = firsts.setdefault(key, (str(len(firsts)), measurement))
        trials.append(_trial(number, label, measurement))
    tasks = [measurement for _, measurement in firsts.values()]
    names = _distinct_names(tasks)
    yield TvmRun(
        tool=", ".join(dict.fromkeys(task.tool for task in tasks)),
        format_version=0,
        options=Options(workload=""),
        target=", ".join(dict.fromkeys(task.target for task in tasks)),
        tasks=tuple(TaskInfo(name=name, weight=1, flops=0, definition={}) for name in names),
    )
    for trial in trials:
        yield msgspec.structs.replace(trial, task=names[int(trial.task)])
    yield End(status="complete")


def _distinct_names(tasks: Sequence[Measurement]) -> list[str]:
    several_targets = len({task.target for task in tasks}) > 1
    seen: Counter[str] = Counter()
    names = []
    for task in tasks:
        name = f"{task.name} on {task.target}" if several_targets else task.name
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return names


def _trial(number: int, task: str, measurement: Measurement) -> TvmTrial:
    costs_s = tuple(measurement.costs_s)
    common: dict[str, Any] = {"number": number, "task": task, "config": measurement.config}
    if measurement.error_number or not all(0 < cost_s < _FAILED_S for cost_s in costs_s):
        status, stage, cause = _ERRORS.get(measurement.error_number, _UNKNOWN)
        failure = Failure(stage, f"{cause} ({measurement.tool} does not keep the error's text)")
        return TvmTrial(**common, status=status, error=failure)
    if not costs_s:
        return TvmTrial(**common, status="unmeasured")
    # TVM ranks by the mean, so the best here is the one that TVM would apply.
    return TvmTrial(**common, status="ok", times_s=costs_s, corrected_s=fmean(costs_s))
