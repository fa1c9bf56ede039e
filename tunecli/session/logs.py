"""What the logs that a session was given say of its model."""

import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import msgspec

from tunecli.errors import UsageError
from tunecli.records.reader import read_records
from tunecli.records.run_state import RunState, run_states

LogPaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def checked_logs(records: LogPaths | None) -> tuple[Path, ...]:
    """Their absolute paths. Raises for one that is no log."""
    if records is None:
        return ()
    given = [*records] if isinstance(records, Iterable) and type(records) is not str else [records]
    if not all(isinstance(log, str | os.PathLike) for log in given):
        raise UsageError(
            "records is the path of a log from `tunecli tune`, or a list of such paths"
        )
    logs = tuple(Path(log).absolute() for log in given)
    for log in logs:
        runs_in(log)
    return logs


def runs_in(log: Path) -> list[RunState]:
    if not log.is_file():
        raise UsageError(f"there is no log {log}; name a file that `tunecli tune` wrote")
    status = log.stat()
    return _runs_in(log, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=8)
def _runs_in(log: Path, size: int, modified: int) -> list[RunState]:
    """A program's sessions all read the same log."""
    return run_states(read_records(log, "--records"))


def precision_identity(runs: Sequence[RunState]) -> bytes:
    """All of a model's runs that decides its program, as against the configs of its tasks."""
    return msgspec.json.encode(
        [
            (run.run.options, run.precision.layers, run.precision.choice or run.precision.variants)
            for run in runs
        ]
    )
