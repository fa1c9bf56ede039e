"""The one reader of logs. It streams, and a damaged line costs only that line."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, get_args

import msgspec

from tunecli.errors import LogError
from tunecli.files import refuse_lfs_pointer
from tunecli.records.lines import Line, LogSource, read_lines, source_name
from tunecli.records.tvm import (
    META_SCHEDULE_FILE,
    Measurement,
    is_workload_table,
    parse_measurement,
    tvm_records,
)
from tunecli.records.types import FORMAT_VERSION, Options, Record, Run, TaskList

_LOGGER = logging.getLogger(__name__)
_DECODER = msgspec.json.Decoder(Record)
_KNOWN_TYPES = frozenset(kind.__struct_config__.tag for kind in get_args(Record))
_RUN_START = re.compile(rb'\{\s*"type"\s*:\s*"run"')
_RECORD_START = re.compile(rb'\{\s*"type"\s*:')
_MEMBER, _MEMBER_BYTES = re.compile(rb'"member"\s*:\s*([0-9]{1,9})\s*\}\s*\Z'), 32
_MALFORMED = (ValueError, msgspec.MsgspecError)

_LINES_TO_RECOGNISE = 50
"""A file with no record among this many lines is no log, however long it is."""
_MOST_WARNINGS = 20
_LARGEST_COUNT = 1 << 80

UNKNOWN_RUN = Run(format_version=FORMAT_VERSION, options=Options(workload=""), target="")
"""Stands in, for a report, where a run's first line is lost."""


class _Envelope(msgspec.Struct):
    """What can be told of a line that is no record of today's."""

    type: str
    format_version: Any = None
    status: Any = None
    config: Any = None

    @property
    def is_later_event(self) -> bool:
        """Whether a later release added this type, as against damage having changed a known one."""
        like_a_trial = self.status is not None and self.config is not None
        named = re.fullmatch("[a-z][a-z0-9_]*", self.type) is not None
        return named and self.type not in _KNOWN_TYPES and not like_a_trial


def read_records(
    source: LogSource, purpose: str | None = None, warn: Callable[[str], None] = _LOGGER.warning
) -> Iterator[Record]:
    """A `Run` and then its events, for each run in a log. A program's is followed by its members.

    `purpose` names what will use the configs, such as `resume`. With one, a log that can only be
    reported on is refused: TVM's, or one that has lost the line which names its hardware.
    Raises LogError, also for a file that is no log or is of a newer format.
    """
    if os.path.isfile(inside := os.path.join(source, META_SCHEDULE_FILE)):
        source = inside
    name = source_name(source)
    lines = read_lines(source)
    skipped: list[Line] = []
    for line in islice(lines, _LINES_TO_RECOGNISE):
        damage = _Damage(name, warn)
        if _is_record(line.text):
            yield from _records(name, chain(skipped, [line], lines), purpose, damage)
        elif measurement := parse_measurement(line.text):
            if purpose:
                raise LogError(
                    f"{name} was written by TVM's {measurement.tool}, so {purpose} cannot use it: "
                    "it records no machine, and its configs are TVM's schedules, not tunecli's; "
                    "`tunecli report` summarises it, and `tunecli tune` makes a log to use here"
                )
            yield from tvm_records(_measurements(chain(skipped, [line], lines), damage))
        else:
            skipped.append(line._replace(text=line.text[: 1 << 20]))
            if line.fault:
                break
            continue
        damage.finish()
        return
    raise LogError(_why_no_log(name, skipped))


def is_log(source: LogSource) -> bool:
    """Whether tunecli wrote it, however damaged it is and of whatever version."""
    lines = islice(read_lines(source), _LINES_TO_RECOGNISE)
    return any(
        _is_record(line.text) or (not line.ended and _RUN_START.match(line.text)) for line in lines
    )


class _Damage:
    """Warns of the first damaged lines one by one, and of the others all at once."""

    def __init__(self, name: str, warn: Callable[[str], None]) -> None:
        self._name, self._warn = name, warn
        self._count = self._last = 0

    def skip(self, line: Line, detail: str = "") -> None:
        self._count, self._last = self._count + 1, line.number
        if self._count > _MOST_WARNINGS:
            return
        if line.fault:
            fault = line.fault
        elif line.ended and line.undecodable:
            fault = "holds bytes that are not UTF-8"
        elif line.ended:
            fault = f"is damaged ({detail[:100]})" if detail else "is damaged"
        else:
            fault = "is incomplete (the log was cut, or is still being written)"
        self._warn(f"{self._name}: skipped line {line.number}, which {fault}")

    def lose_header(self, line: Line) -> None:
        self._warn(
            f"{self._name}: no `run` line comes before line {line.number}, so the target, "
            "the tasks' weights and the machine are unknown"
        )

    def finish(self) -> None:
        if (more := self._count - _MOST_WARNINGS) > 0:
            self._warn(f"{self._name}: skipped {more:,} more, the last of them line {self._last}")


def _records(
    name: str, lines: Iterator[Line], purpose: str | None, damage: _Damage
) -> Iterator[Record]:
    headed = False
    for line in _by_run(lines):
        if line is None:
            headed = False
            continue
        try:
            records: list[Record | None] = [_decode(name, line.text)]
        except _MALFORMED as error:
            records = _salvage(name, line, error, damage)
        for record in records:
            if record is None or isinstance(record, Run):
                headed = record is not None
            elif not headed:
                if purpose:
                    raise LogError(
                        f"{name}: the `run` line before line {line.number} is missing or damaged, "
                        f"so {purpose} cannot tell what the trials were measured on; restore that "
                        "line or tune again (`tunecli report` still reads the log)"
                    )
                damage.lose_header(line)
                yield UNKNOWN_RUN
                headed = True
            if record is not None:
                yield record


def _by_run(lines: Iterator[Line]) -> Iterator[Line | None]:
    """A program's members take turns, so their lines wait for its end. None precedes each one's."""
    members: dict[int, list[Line]] = {}

    def waiting() -> Iterator[Line | None]:
        for member in sorted(members):
            yield None
            yield from members.pop(member)

    for line in lines:
        if marked := _MEMBER.search(line.text[-_MEMBER_BYTES:]):
            members.setdefault(int(marked[1]), []).append(line)
            continue
        if members and _RUN_START.search(line.text):
            yield from waiting()
        yield line
    yield from waiting()


def _decode(name: str, text: bytes) -> Record:
    record = _DECODER.decode(text)
    if isinstance(record, Run):
        _require_known_version(name, record.format_version)
    if isinstance(record, Run | TaskList):
        for task in record.tasks:
            if not (0 <= task.weight < _LARGEST_COUNT and 0 <= task.flops < _LARGEST_COUNT):
                raise ValueError("a task's weight or FLOPs are out of range")
    return record


def _salvage(name: str, line: Line, error: Exception, damage: _Damage) -> list[Record | None]:
    """The records in a line that is not just one. None marks a `run` line that was lost."""
    if (envelope := _envelope(line.text)) and envelope.is_later_event:
        return []
    # Concatenating a log that was cut leaves the next one's first line glued to its last.
    starts = [found.start() for found in islice(_RUN_START.finditer(line.text, 1), 4)]
    records: list[Record | None] = []
    whole = True
    for start, end in zip([0, *starts], [*starts, None], strict=True):
        piece = line.text[start:end].removesuffix(b"\xef\xbb\xbf")
        try:
            records.append(_decode(name, piece))
        except _MALFORMED:
            whole = False
            if (envelope := _envelope(piece)) and envelope.type == "run":
                _require_known_version(name, envelope.format_version)
                records.append(None)
            elif _RUN_START.match(piece):
                records.append(None)
    if not whole:
        damage.skip(line, str(error))
    return records


def _envelope(text: bytes) -> _Envelope | None:
    try:
        return msgspec.json.decode(text, type=_Envelope)
    except _MALFORMED:
        return None


def _is_record(text: bytes) -> bool:
    envelope = _envelope(text)
    if envelope is None or envelope.type not in _KNOWN_TYPES:
        return False
    if isinstance(envelope.format_version, int) and envelope.format_version > FORMAT_VERSION:
        return envelope.type == "run"
    try:
        _decode("", text)
    except _MALFORMED:
        return False
    return True


def _require_known_version(name: str, version: object) -> None:
    if isinstance(version, int | float) and version > FORMAT_VERSION:
        raise LogError(
            f"{name} has log format version {str(version)[:20]}, and this tunecli reads up to "
            f"version {FORMAT_VERSION}; upgrade tunecli to read it"
        )


def _measurements(lines: Iterator[Line], damage: _Damage) -> Iterator[Measurement]:
    for line in lines:
        if measurement := parse_measurement(line.text):
            yield measurement
        else:
            damage.skip(line)


def _why_no_log(name: str, lines: list[Line]) -> str:
    remedy = "give a log that `tunecli tune` wrote"
    if not lines:
        return f"{name} is empty; {remedy}"
    first, last = lines[0], lines[-1]
    if last.fault:
        return f"{name} cannot be read as a log: line {last.number} {last.fault}; {remedy}"
    if is_workload_table(first.text):
        return (
            f"{name} lists the workloads of a TVM MetaSchedule run and holds no trials; "
            f"`tunecli report` reads the {META_SCHEDULE_FILE} beside it"
        )
    refuse_lfs_pointer(first.text, name, LogError)
    if first.text in (b"{", b"["):
        return (
            f"{name} is not a log, which has one JSON object a line; {remedy} "
            "(`jq -c` restores one that was reformatted)"
        )
    if _RECORD_START.match(first.text):
        try:
            _decode(name, first.text)
        except _MALFORMED as error:
            return (
                f"{name} holds no whole record: line {first.number} is cut or damaged "
                f"({str(error)[:100]}); restore the log, or tune again"
            )
    if first.undecodable or b"\0" in first.text:
        return (
            f"{name} is not a tuning log, which is text in UTF-8, or in UTF-16 with a byte order "
            f"mark; convert it, or {remedy}"
        )
    return f"{name} is not a tuning log of tunecli or of TVM; {remedy}"
