"""Writes one process's calls of one model into a recording, at little cost to the program.

Each call draws a random number, which names its sample, and the folder keeps those with the least
numbers. That is an even sample of all processes' calls, with no lock between them.
"""

import atexit
import hashlib
import logging
import math
import os
import random
import re
import secrets
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tunecli.errors import TunecliError, UsageError
from tunecli.files import replacing
from tunecli.targets.forks import after_fork
from tunecli.workloads.samples import recording
from tunecli.workloads.samples.npz import write_arrays

MOST_MODELS = 100
MOST_SAMPLES, MOST_BYTES, MOST_SHAPES = 512, 512 << 20, 2000
"""For each model. Calls at further shapes are counted with the latest shapes that were listed."""

_logger = logging.getLogger(__name__)
_DRAW_DIGITS = 16
_SAYS_NOTHING = re.compile(r"model|onnx|snapshots|[0-9a-f]{32,}|tmp\w*")
_LARGEST, _SMALLEST = "largest", "smallest"
_TIME_SHARE, _FREE_S = 0.06, 0.02
"""Of the process's life, for all that is recorded."""
_LEAST_SAMPLING_SHARE = 0.02
"""Samples get this much even where hashing a large model has taken the rest."""
_SMALL_BYTES = 128 << 10
"""Samples up to this mean size wait in memory while there is no time to write them."""
_WRITTEN_BYTES_PER_S = 1e9
_SPREAD_CALLS = 64
_ALWAYS_SAMPLED = 2
_MOST_UNLISTED = 0.05
_ALWAYS_COUNTED = 64
"""A worker may be killed at any time, so the counts are written after each of the first calls."""
_COUNTING_SHARE = 0.005


class Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._begin()

    def add(self, arrays: dict[str, Any], seconds: float) -> None:
        """A recording that cannot be written stops, and the program goes on."""
        with self._writing():
            if not self._failed:
                self._count(arrays, seconds)
                self._sample(arrays)

    def finish(self) -> None:
        with self._writing():
            if self._calls and not self._failed:
                self._write_counts()
                self._write_extremes()
                self._write_waiting()
                self._drop_greatest_draws()

    def _begin(self) -> None:
        self._lock, self._failed = threading.RLock(), False
        self._counts_file = self._folder / recording.CALLS.format(secrets.token_hex(6))
        self._calls: dict[tuple[Any, ...], list[float]] = {}
        """The count and the seconds, by the inputs' names and shapes."""
        self._count_of_all, self._seconds_of_all, self._bytes_of_all = 0, 0.0, 0
        self._counts_due = 0.0
        self._random = random.Random()
        self._unlisted = 0.0
        """The share of the limits that was written since the folder was last held to them."""
        self._greatest_draw = 1 << 4 * _DRAW_DIGITS
        self._waiting: dict[int, dict[str, Any]] = {}
        """Samples that there was no time to write yet, by their draws."""
        self._extent: tuple[int, int] | None = None
        self._extremes: dict[str, tuple[int, dict[str, Any]]] = {}
        """Those that are still to be written."""

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception as error:  # Nothing that goes wrong here may break the program.
                self._failed = True
                _logger.warning(f"tunecli: {self._folder} records no more calls: {error}")

    def _count(self, arrays: Mapping[str, Any], seconds: float) -> None:
        shapes = tuple([(name, array.shape) for name, array in arrays.items()])
        if shapes not in self._calls and len(self._calls) >= MOST_SHAPES:
            shapes = next(reversed(self._calls))
        totals = self._calls.setdefault(shapes, [0, 0.0])
        totals[0] += 1
        totals[1] += seconds
        self._count_of_all += 1
        self._seconds_of_all += seconds
        if self._count_of_all == 1 and (workers := sys.modules.get("multiprocessing.util")):
            # A worker of `multiprocessing` leaves without running `atexit`'s functions.
            workers.Finalize(None, self.finish, exitpriority=0)
        if self._count_of_all <= _ALWAYS_COUNTED or time.monotonic() >= self._counts_due:
            self._write_counts()

    def _write_counts(self) -> None:
        started = time.monotonic()
        calls = [
            recording.Calls(dict(shapes), int(count), seconds)
            for shapes, (count, seconds) in self._calls.items()
        ]
        recording.write_calls(self._counts_file, calls)
        spent_s = time.monotonic() - started
        self._counts_due = started + spent_s / _COUNTING_SHARE
        _allowance.bookkeeping_s += spent_s

    def _sample(self, arrays: dict[str, Any]) -> None:
        waiting, started = self._waiting, time.monotonic()
        if (nbytes := _bytes_of(arrays)) >= MOST_BYTES // 2:
            return  # Two must fit, so that one can be kept aside.
        self._bytes_of_all += nbytes
        is_small = self._bytes_of_all <= _SMALL_BYTES * self._count_of_all
        is_early, left_s = self._count_of_all <= _ALWAYS_SAMPLED, _allowance.left_s()
        has_time = is_early or left_s > 0
        if is_small or has_time:
            self._follow_extremes(arrays, has_time)
        draw = self._random.getrandbits(4 * _DRAW_DIGITS)
        if draw < self._greatest_draw and (is_small or is_early or self._is_affordable(left_s)):
            waiting[draw] = _copy_of(arrays) if is_small else arrays
            if len(waiting) > MOST_SAMPLES:
                self._greatest_draw = max(waiting)
                del waiting[self._greatest_draw]
        if waiting and (has_time or not is_small):
            self._write_waiting()
        _allowance.sampling_s += time.monotonic() - started

    def _is_affordable(self, left_s: float) -> bool:
        """By chance, from the means of all calls.

        Taking a call whenever there is time would favour those that follow a slow one.
        """
        spare_s = _TIME_SHARE * self._seconds_of_all / self._count_of_all + left_s / _SPREAD_CALLS
        cost_s = self._bytes_of_all / self._count_of_all / _WRITTEN_BYTES_PER_S
        return self._random.random() * cost_s < spare_s

    def _write_waiting(self) -> None:
        while self._waiting:
            draw, arrays = self._waiting.popitem()
            self._write(f"{draw:0{_DRAW_DIGITS}x}", arrays)
            self._unlisted += 1 / MOST_SAMPLES + _bytes_of(arrays) / MOST_BYTES
        if self._unlisted >= _MOST_UNLISTED:
            self._drop_greatest_draws()

    def _drop_greatest_draws(self) -> None:
        total, self._unlisted = 0, 0.0
        for rank, path in enumerate(sorted(self._folder.glob("?" * _DRAW_DIGITS + ".npz"))):
            with suppress(FileNotFoundError, ValueError):  # Another process's doing, or the user's.
                draw, total = int(path.stem, 16), total + path.stat().st_size
                if rank >= MOST_SAMPLES or total > MOST_BYTES:
                    self._greatest_draw = min(self._greatest_draw, draw)
                    path.unlink()

    def _follow_extremes(self, arrays: dict[str, Any], has_time: bool) -> None:
        """A lowered precision serves only between the sizes that its error was measured at.

        A decoder's calls grow one after another, so an extreme is written once a call is none.
        """
        extent = sum([math.prod(array.shape[1:]) for array in arrays.values()])
        smallest, largest = self._extent or (extent, extent)
        self._extent = min(smallest, extent), max(largest, extent)
        if smallest <= extent <= largest and self._count_of_all > 1:
            if has_time:
                self._write_extremes()
        else:
            copy = _copy_of(arrays)
            for side, edge in zip((_SMALLEST, _LARGEST), self._extent, strict=True):
                if extent == edge:
                    self._extremes[side] = extent, copy

    def _write_extremes(self) -> None:
        if not self._extremes or self._extent is None or len(set(self._extent)) == 1:
            return
        for side, (extent, arrays) in self._extremes.items():
            self._write(f"{side}-{extent:020}", arrays)
            for beaten in sorted(self._folder.glob(f"{side}-*.npz"), reverse=side == _LARGEST)[1:]:
                beaten.unlink(missing_ok=True)
        self._extremes.clear()

    def _write(self, name: str, arrays: Mapping[str, Any]) -> None:
        write_arrays(self._folder / f"{name}.npz", arrays, durable=False)


class _Allowance:
    """The time that all models' samples may take together."""

    def __init__(self) -> None:
        self._began = time.monotonic() - time.process_time()
        self.sampling_s, self.bookkeeping_s = 0.0, 0.0

    def left_s(self) -> float:
        life_s = time.monotonic() - self._began
        share_s = max(_TIME_SHARE * life_s - self.bookkeeping_s, _LEAST_SAMPLING_SHARE * life_s)
        return _FREE_S + share_s - self.sampling_s


def recorder_for(root: Path, model: Any, threads: int) -> Recorder | None:
    """`model` is a path or bytes. None, after a warning, where the recording cannot take it."""
    started = time.monotonic()
    try:
        folder = _model_folder(root, model, threads)
    except (OSError, TunecliError) as error:
        _logger.warning(f"tunecli: a model is not recorded: {error}")
        return None
    _allowance.bookkeeping_s += time.monotonic() - started
    return _recorders.setdefault(folder, Recorder(folder))


def _model_folder(root: Path, model: Any, threads: int) -> Path:
    """Equal models share one, wherever their files are."""
    path = None if isinstance(model, bytes) else Path(os.path.abspath(model))
    sha256, data_files = (
        recording.hash_of_files(path) if path else (hashlib.sha256(model).hexdigest(), [])
    )
    known = sorted(root.glob(f"*/{recording.MODEL}"))
    digits = sha256[: recording.HASH_DIGITS]
    if same := [file for file in known if file.parent.name.endswith(digits)]:
        return same[0].parent
    if len(known) >= MOST_MODELS:
        raise UsageError(f"{root} has {MOST_MODELS} models, which is the most that it takes")
    folder, place = root / f"{_label(path)}-{digits}", str(path)
    if path is None:
        place = os.path.join(recording.COPY, "model.onnx")
        with replacing(folder / place, durable=False) as copy:
            copy.write(model)
    elif _is_temporary(path, root):
        place = os.path.join(recording.COPY, path.name)
        for name in (path.name, *data_files):
            with (
                (path.parent / name).open("rb") as source,
                replacing(folder / recording.COPY / name, durable=False) as copy,
            ):
                shutil.copyfileobj(source, copy)
    recording.write_json(folder / recording.MODEL, recording.ModelFile(place, sha256, threads))
    return folder


def _label(path: Path | None) -> str:
    """Many files are called `model.onnx`, and only a folder above them says what they are."""
    parts = (path.stem, *(folder.name for folder in path.parents)) if path else ()
    name = next((part for part in parts if not _SAYS_NOTHING.fullmatch(part)), "")
    return re.sub(r"[^\w.-]+", "_", name.rpartition("--")[2]).lstrip(".-")[:60] or "model"


def _is_temporary(path: Path, root: Path) -> bool:
    """Libraries export a model into a temporary folder, which they remove when they end."""
    is_new = path.stat().st_mtime_ns > (root / recording.INDEX).stat().st_mtime_ns
    return is_new and path.resolve().is_relative_to(Path(tempfile.gettempdir()).resolve())


def _bytes_of(arrays: Mapping[str, Any]) -> int:
    return sum([array.nbytes for array in arrays.values()])


def _copy_of(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: array.copy() for name, array in arrays.items()}


def _finish() -> None:
    for recorder in list(_recorders.values()):
        recorder.finish()


def _after_fork() -> None:
    global _allowance
    _allowance = _Allowance()
    for recorder in _recorders.values():
        recorder._begin()


_recorders: dict[Path, Recorder] = {}
_allowance = _Allowance()
after_fork(_after_fork)
atexit.register(_finish)
