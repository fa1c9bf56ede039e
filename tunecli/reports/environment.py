"""The machine of today or of a log, and how two of them differ."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tunecli.errors import TunecliError, UsageError
from tunecli.records.command import with_budgets
from tunecli.records.lines import LogSource
from tunecli.records.reader import read_records
from tunecli.records.types import Resume, Run
from tunecli.reports.units import format_bytes
from tunecli.targets.compilers import COMPILED_LANGUAGES

_UNSET = "none"
_DECIDES_SPEED = ("cpu.model", "cpu.name", "cpu.features", "cpu.caches", "cuda.gpus")
_SECTIONS = {
    "python": "Python",
    "os": "OS",
    "llvm": "LLVM",
    "compilers": "Compiler",
    "dependencies": "Dependencies",
    "target": "Default target",
    "cpu": "CPU",
    "memory_bytes": "Memory",
    "cuda": "CUDA",
    "environment_variables": "Variables",
}


@dataclass(frozen=True)
class Difference:
    name: str
    """A dotted path into the description, such as `cpu.model`."""
    recorded: Any
    current: Any

    def texts(self) -> tuple[str, str]:
        """Both values. Of two lists of names, only what the other lacks."""
        if _is_names(self.recorded) and _is_names(self.current):
            return (
                " ".join(f"+{one}" for one in self.recorded if one not in self.current) or _UNSET,
                " ".join(f"+{one}" for one in self.current if one not in self.recorded) or _UNSET,
            )
        return _text(self.name, self.recorded), _text(self.name, self.current)


def describe(log: LogSource | None = None, *, diff: bool = False) -> dict[str, Any]:
    """This machine, or the one that a log records, with that run's own facts under `run`.

    With `diff`, `differences` lists what is otherwise today. A log of several runs gives `runs`.
    """
    if log is None:
        if diff:
            raise UsageError("--diff compares a log with this machine; name the log")
        return _this_machine(COMPILED_LANGUAGES)
    descriptions = [describe_run(run, diff=diff) for run in recorded_runs(log)]
    return descriptions[0] if len(descriptions) == 1 else {"runs": descriptions}


def recorded_runs(log: LogSource) -> list[Run]:
    """A program's run stands for its members."""
    runs: list[Run] = []
    for record in read_records(log, "describe"):
        if isinstance(record, Run | Resume) and record.options.member is not None:
            continue
        if isinstance(record, Run):
            runs.append(record)
        elif isinstance(record, Resume):
            runs[-1] = with_budgets(runs[-1], record.options)
    return runs


def describe_run(run: Run, *, diff: bool) -> dict[str, Any]:
    facts = {
        "workload": run.options.workload,
        "model_sha256": run.model_sha256,
        "target": run.target,
        "seed": run.seed,
        "started": run.started,
        "command": run.command,
        "format_version": run.format_version,
        "options": msgspec.json.decode(msgspec.json.encode(run.options)),
    }
    if run.models:
        facts["models"] = msgspec.to_builtins(run.models)
    description = {**run.environment, "run": facts}
    if diff:
        description["differences"] = [vars(one) for one in differences_today(run)]
    return description


def differences_today(run: Run) -> list[Difference]:
    compilers = run.environment.get("compilers")
    used = [
        name for name in COMPILED_LANGUAGES if isinstance(compilers, dict) and name in compilers
    ]
    found = list(_differences("", run.environment, _this_machine(used)))
    if run.model_sha256 and (current := _hash_today(run.options.workload)) != run.model_sha256:
        found.append(Difference("model_sha256", run.model_sha256, current))
    for model in run.models:
        if (current := _hash_today(model.path)) != model.sha256:
            found.append(Difference(f"models.{model.name}.sha256", model.sha256, current))
    return found


def machine_differences(first: Run, second: Run) -> list[str]:
    """What makes two runs' times incomparable. Software versions do not: CI tests those."""
    found = [Difference("target", first.target, second.target)] * (first.target != second.target)
    found += [
        difference
        for difference in _differences("", first.environment, second.environment)
        if difference.name.startswith(_DECIDES_SPEED) and first.environment and second.environment
    ]
    return [f"{one.name}: {' against '.join(one.texts())}" for one in found]


def run_facts(run: Run) -> list[tuple[str, str]]:
    """Labelled text on what was run."""
    return [
        ("Workload", run.options.workload),
        ("Model SHA-256", run.model_sha256 or ""),
        *((f"Model {model.name}", f"{model.path}, SHA-256 {model.sha256}") for model in run.models),
        ("Target", run.target),
        ("Seed", str(run.seed)),
        ("Started", run.started),
    ]


def machine_facts(machine: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A description as labelled text. Its keys depend on the release that recorded it."""
    for key, value in machine.items():
        label = _SECTIONS.get(key, key)
        if key in ("cpu", "cuda", "compilers") and isinstance(value, dict):
            for name, one in value.items():
                yield f"{label} {_words(name)}", _text(name, one)
        elif key == "environment_variables" and isinstance(value, dict):
            yield label, " ".join(f"{name}={one}" for name, one in value.items()) or _UNSET
        else:
            yield label, _text(key, value)


def _this_machine(languages: Sequence[str]) -> dict[str, Any]:
    # Imported here because it loads LLVM, which a report on a log has no use for.
    from tunecli.targets.machine import describe_machine

    return describe_machine(languages)


def _hash_today(workload: str) -> str | None:
    from tunecli.graph.loading.onnx_file import model_hash

    try:
        return model_hash(workload) if os.path.isfile(workload) else None
    except TunecliError:
        return None


def _differences(path: str, recorded: Any, current: Any) -> Iterator[Difference]:
    if isinstance(recorded, dict) and isinstance(current, dict):
        for key in {**recorded, **current}:
            inner = f"{path}.{key}" if path else key
            yield from _differences(inner, recorded.get(key), current.get(key))
    elif recorded != current:
        yield Difference(path, recorded, current)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(one, str) for one in value)


def _words(key: str) -> str:
    return key.removesuffix("_bytes").replace("_", " ")


def _text(key: str, value: Any) -> str:
    if isinstance(value, dict):
        text = ", ".join(f"{_words(name)} {_text(name, one)}" for name, one in value.items())
    elif isinstance(value, list):
        text = (" " if _is_names(value) else "; ").join(_text(key, one) for one in value)
    elif key.endswith("_bytes") and isinstance(value, int) and value.bit_length() < 64:
        text = format_bytes(value)
    else:
        text = "" if value is None else str(value)
    return text or _UNSET
