"""Running the user's `--score` command, and reading the number that it prints last."""

import math
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

from tunecli.errors import TunecliError, UsageError
from tunecli.programs import launch
from tunecli.records.precision import Formats, PrecisionChoice
from tunecli.records.program import ProgramModel, Scored
from tunecli.records.types import Options
from tunecli.records.writer import LogWriter
from tunecli.workloads.resolve import declared_inputs
from tunecli.workloads.samples.recording import (
    Calls,
    hash_of_files,
    read_recording,
    start_recording,
)
from tunecli.workloads.samples.sizes import any_within_samples
from tunecli.workloads.samples.sources import read_samples

_TAIL_BYTES = 4096
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LAST_NUMBER = re.compile(
    r"(?:^|[\s=:])([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?) ?%?$"
)


def score_as_given(options: Options, models: Sequence[ProgramModel], deadline: float) -> Scored:
    """On ONNX Runtime. It is recorded, as a score that ignores a model says nothing about it."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="tunecli-") as scratch:
        start_recording(folder := Path(scratch), overwrite=False, append=False)
        try:
            score = _score(options, launch.recording_environment(folder), deadline)
        except subprocess.TimeoutExpired:
            raise UsageError(
                "the time budget ended before the --score command did; raise --time-budget, or "
                "score fewer inputs"
            ) from None
        calls = {model.file.sha256: model.calls for model in read_recording(folder)}
    called = tuple(
        index
        for index, model in enumerate(models)
        if os.path.isfile(model.path)
        if _would_lower(model, calls.get(hash_of_files(Path(model.path))[0], ()))
    )
    if not called:
        raise UsageError(
            f"the --score command called no model of {options.workload} at its samples' sizes, so "
            "its score cannot judge them; give a Python program that runs them through "
            "onnxruntime, on inputs like the samples"
        )
    return Scored(choices=None, score=score, called=called, run_s=_since(started))


def _would_lower(model: ProgramModel, calls: Sequence[Calls]) -> bool:
    """A call at other sizes runs in the model's own precision, and would approve any choice."""
    if not calls or not model.samples:
        return False
    try:
        inputs = declared_inputs(model.path)
        samples = read_samples(model.samples, inputs)
    except TunecliError:
        return True  # The model's own run gives the cause.
    return any_within_samples(inputs, samples, (kind.shapes for kind in calls))


def score_with(
    options: Options, log: Path, choices: Mapping[int, Formats], scratch: Path, deadline: float
) -> float:
    """As `exec` would run the command, had these members made these choices.

    The builds are kept in `scratch`, so that they push nothing out of the user's cache.
    """
    candidate = Path(shutil.copyfile(log, scratch / "candidate.jsonl"))
    with closing(LogWriter(candidate, create=False)) as writer:
        for member, formats in choices.items():
            writer.for_member(member).append(PrecisionChoice(formats=formats))
    cache = {"TUNECLI_CACHE": str(scratch / "cache")}
    return _score(options, launch.serving_environment([candidate]) | cache, deadline)


def _score(options: Options, environment: dict[str, str], deadline: float) -> float:
    """Raises UsageError where the command gives no score, and TimeoutExpired at the deadline."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                options.score or "",
                shell=True,
                cwd=options.score_folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise UsageError(
                f"cannot start the --score command in {options.score_folder}: {error}"
            ) from error
        try:
            code = process.wait(deadline - time.monotonic() if deadline < math.inf else None)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        last, complaint = _last_line(output), _last_line(errors)
    if code:
        said = f" ({complaint[-200:]})" if complaint else ""
        raise UsageError(
            f"the --score command {launch.ending_text(code)}{said}; make it run by itself first"
        )
    found = _LAST_NUMBER.search(last)
    if not found or not math.isfinite(score := float(found[1])):
        printed = f"{last[-80:]!r} last, which is no number" if last else "nothing"
        raise UsageError(
            f"the --score command printed {printed}; make it end its standard output with one "
            "finite number, such as 0.93"
        )
    return score


def _last_line(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    text = _COLOUR.sub("", file.read().decode("utf-8-sig", "replace"))
    return (text.strip().splitlines() or [""])[-1].strip()


def _since(started: float) -> float:
    return round(time.monotonic() - started, 4)
