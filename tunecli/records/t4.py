"""The T4 format for tuning results, which Kernel Tuner and KTT write."""

from typing import Any

from msgspec import Struct, field

from tunecli.records.types import Status

MILLISECONDS = {
    spelling: factor
    for spellings, factor in (
        ("s seconds", 1e3),
        # The public benchmark hub's files have the last spelling.
        ("ms milliseconds miliseconds", 1.0),
        ("us microseconds", 1e-3),
        ("ns nanoseconds", 1e-6),
    )
    for spelling in spellings.split()
}
"""In each unit."""
STATUSES: dict[str, Status] = {
    "compile": "build_error",
    "runtime": "run_error",
    "timeout": "run_timeout",
    "correctness": "wrong_answer",
}
"""By T4's reason for a failure."""
INVALIDITIES: dict[Status, str] = {
    **{status: reason for reason, status in STATUSES.items()},
    "ok": "correct",
    "unmeasured": "correct",
    "invalid_schedule": "constraints",
    "build_timeout": "timeout",
    "device_error": "runtime",
}


class Times(Struct, frozen=True, kw_only=True):
    compilation_time: float = 0.0
    search_algorithm: float = 0.0
    runtimes: list[Any] = field(default_factory=list)


class Measurement(Struct, frozen=True):
    name: str = ""
    value: Any = None
    unit: str = ""


class Result(Struct, frozen=True, kw_only=True):
    timestamp: str = ""
    configuration: dict[str, bool | int | float | str]
    times: Times = field(default_factory=Times)
    invalidity: str = "correct"
    correctness: int | float = 1
    objectives: list[Any] = field(default_factory=lambda: ["time"])
    measurements: list[Measurement] = field(default_factory=list)


class Results(Struct, frozen=True, kw_only=True):
    schema_version: str = "1.0.0"
    metadata: dict[str, Any] = field(default_factory=dict)
    results: list[Result]
