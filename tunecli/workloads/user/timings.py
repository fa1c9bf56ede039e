"""A recorded space as a workload, from a table or from T4 results."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any, TypeAlias

import msgspec

from tunecli.errors import UsageError
from tunecli.ops.user_kernel import UserKernel, Value
from tunecli.records.t4 import MILLISECONDS, STATUSES, Result, Results
from tunecli.records.user_workload import RecordedTrial, UserWorkload
from tunecli.workloads.user.compiled import contents_hash
from tunecli.workloads.user.parameters import parameters_of

Row: TypeAlias = tuple[tuple[Value, ...], RecordedTrial]

MOST_ROWS = 1_000_000
_HEADER = re.compile(r'(?i)([,;\t|]) *"? *time_ms *"?[,;\t| ]*$', re.M)
_NO_TIME = {"", "nan", "inf", "n/a", "#n/a", "na", "null", "none", "-"}
_SPOILT = re.compile("^#(?:N/A|[A-Z/0]+[!?]|#+)$|[\\udc80-\\udcff]")
"""A spreadsheet's error, or bytes of another encoding."""
_BOOLS = {"true": True, "false": False}
_FAILED = RecordedTrial("run_error")
_NUMBERS = {
    point: re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{group} \xa0\u202f']\d{{3}})+|\d*)"
        rf"([{point}]\d*)?([eE][-+]?\d+)?",
        re.ASCII,
    )
    for point, group in ((".", ","), (",", "."))
}
"""By the decimal mark."""


def table_workload(path: Path, text: str) -> UserWorkload:
    """Rows above the header, such as a title, and empty rows and columns are left out."""
    if (header := _HEADER.search(text)) is None:
        raise UsageError(
            f"{path} has no header that ends in time_ms; give a column for each parameter, and "
            "last time_ms"
        )
    start = text.rfind("\n", 0, header.start()) + 1
    (_, titles), *rows = _cells(path, text[start:], header[1], text.count("\n", 0, start))
    columns = [at for at, title in enumerate(titles) if title]
    names = [titles[at] for at in columns[:-1]]
    if len(set(names)) < len(names):
        raise UsageError(f"{path} has two columns of one name; rename one")
    distinct = {cell for _, cells in rows for cell in cells}
    point = _decimal_mark(path, distinct, header[1])
    spoilt = set(filter(_SPOILT.search, distinct))
    values = {cell: _value(cell, point) for cell in distinct}

    def recorded(number: int, cells: list[str]) -> Row:
        if any(cells[len(titles) :]):
            raise UsageError(
                f"line {number} of {path} has more cells than the header; quote a number that "
                "has a comma in it"
            )
        cells += [""] * (len(titles) - len(cells))
        *config, time = (cells[at] for at in columns)
        if spoilt.intersection(config):
            raise UsageError(
                f"line {number} of {path} has {min(spoilt.intersection(config))!r} for a value; "
                "correct the cell, and save the file as UTF-8"
            )
        if "" in config:
            raise UsageError(
                f"line {number} of {path} has no {names[config.index('')]}; fill it in"
            )
        if time.lower() in _NO_TIME:
            return tuple(map(values.__getitem__, config)), _FAILED
        if not _is_time(time_ms := values[time]):
            raise UsageError(
                f"line {number} of {path} has the time {time!r:.40}; give milliseconds above "
                "zero, or leave it empty for a config that failed"
            )
        return tuple(map(values.__getitem__, config)), RecordedTrial("ok", float(time_ms) / 1e3)

    return _workload(path, names, (recorded(*row) for row in rows if row[1] != titles))


def _cells(path: Path, text: str, delimiter: str, above: int) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line's number."""
    if text.count("\n") > MOST_ROWS + 1:
        raise UsageError(f"{path} has more than {MOST_ROWS:,} rows; replay a part of it")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]) and not cells[0].startswith("# "):
                yield above + reader.line_num, cells
    except csv.Error as error:
        raise UsageError(f"line {above + reader.line_num} of {path} is no CSV: {error}") from error


def _decimal_mark(path: Path, cells: Iterable[str], delimiter: str) -> str:
    """`1,024` may be either, so the file's other numbers decide."""
    marked = sorted(cell for cell in cells if "," in cell or "." in cell)
    points, commas = (
        {cell for cell in marked if _NUMBERS[mark].fullmatch(cell) and re.search(r"\d", cell)}
        for mark in ".,"
    )
    if points - commas and commas - points:
        raise UsageError(
            f"{path} has both {min(points - commas)} and {min(commas - points)}; "
            "use one decimal mark throughout"
        )
    if commas - points:
        return ","
    if points - commas or delimiter == "," or not any("," in cell for cell in points):
        return "."
    if delimiter == ";":
        return ","
    raise UsageError(
        f"in {path}, {min(cell for cell in points if ',' in cell)} may have a decimal comma or a "
        "thousands separator; save it with decimal points and no separators"
    )


def _value(cell: str, point: str) -> Value:
    if not (_NUMBERS[point].fullmatch(cell) and re.match(r"[-+.,]*\d", cell)) or len(cell) > 40:
        return _BOOLS.get(cell.lower(), cell)
    digits = re.sub(rf"[^-+\deE{point}]", "", cell).replace(",", ".")
    if digits.lstrip("-+").isdecimal():
        return int(digits)
    # A spreadsheet shows 16 as 16.00 or 1.6E+01, and 16.0 as 16.
    return int(number) if (number := float(digits)).is_integer() and abs(number) < 2**53 else number


def _is_time(value: object) -> bool:
    return type(value) in (int, float) and 0 < value < 1e15  # type: ignore[operator]


def t4_workload(path: Path, document: Mapping[str, Any]) -> UserWorkload:
    try:
        file = msgspec.convert(document, Results)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is no valid T4 file: {error}; correct it") from error
    results = [result for result in file.results if result.invalidity != "constraints"]
    names = list(results[0].configuration) if results else []
    if any(result.configuration.keys() != set(names) for result in results):
        raise UsageError(f"the results in {path} have different parameters; keep one kernel's")
    unit = str(file.metadata.get("timeunit", "ms"))
    rows = (
        (tuple(result.configuration[name] for name in names), _t4_trial(path, result, unit))
        for result in results
    )
    return _workload(path, names, rows)


def _t4_trial(path: Path, result: Result, unit: str) -> RecordedTrial:
    if result.invalidity != "correct" or not result.correctness:
        return RecordedTrial(STATUSES.get(result.invalidity, "wrong_answer"))
    times = result.times.runtimes
    for measurement in result.measurements:
        if measurement.name.lower() == "time":
            value, unit = measurement.value, measurement.unit or unit
            times = value if isinstance(value, list) else [value]
    if unit.lower() not in MILLISECONDS:
        raise UsageError(f"{path} has times in {unit!r}; use one of s, ms, us and ns")
    if not times or not all(map(_is_time, times)):
        return _FAILED
    return RecordedTrial("ok", fmean(times) * MILLISECONDS[unit.lower()] / 1e3)


def _workload(path: Path, names: Sequence[str], rows: Iterable[Row]) -> UserWorkload:
    """The default is the first config that has a time. Repeats of a config give their median."""
    repeats = defaultdict(list)
    for config, trial in rows:
        repeats[config].append(trial)
    recorded = {config: _merged(trials) for config, trials in repeats.items()}
    if (default := next((row for row, trial in recorded.items() if trial.time_s), None)) is None:
        raise UsageError(f"{path} has no config with a time, so there is nothing to replay")
    columns = (dict.fromkeys(column) for column in zip(default, *recorded, strict=True))
    parameters = parameters_of(dict(zip(names, columns, strict=True)))
    times = [(row, float(f"{trial.time_s or math.nan:.9g}")) for row, trial in recorded.items()]
    # The task's name seeds the search, so it must not depend on the file's name or its spelling.
    task = UserKernel(function="replay", language="recorded", parameters=parameters)
    task = replace(task, contents=contents_hash([repr(times).encode()]))
    return UserWorkload(task, str(path), files_read=(path,), recorded=recorded)


def _merged(trials: Sequence[RecordedTrial]) -> RecordedTrial:
    times_s = [trial.time_s for trial in trials if trial.time_s]
    return RecordedTrial("ok", median(times_s)) if len(trials) > 1 and times_s else trials[0]
