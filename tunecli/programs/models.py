"""The models of a program that is tuned, and the options of each one's own run."""

import logging
import math
import os
from pathlib import Path

from msgspec.structs import replace

from tunecli.configs.file_hash import file_hash
from tunecli.errors import LogError, UsageError
from tunecli.records.program import ProgramModel
from tunecli.records.types import Options
from tunecli.targets.cpu.cores import usable_cores
from tunecli.tuning.precision.options import FEWEST_SAMPLES, Given, check_precision_options
from tunecli.workloads.resolve import declared_inputs
from tunecli.workloads.samples.recording import is_recording, read_recording
from tunecli.workloads.samples.sizes import open_dims, sample_calls, sample_dims, sample_traffic
from tunecli.workloads.samples.sources import Samples

_logger = logging.getLogger(__name__)
_SCORED_ERROR = 0.02
"""Where only a score bounds the choice, the variants are measured around this error."""


def check_program_options(options: Options, given: Given) -> None:
    if (options.score is None) != (options.max_score_drop is None):
        raise UsageError(
            "--score and --max-score-drop go together: a command that prints a number last, and "
            "how far that number may fall"
        )
    if options.score is not None:
        if not options.score.strip():
            raise UsageError('--score is empty; give a command, as in --score "python evaluate.py"')
        if not 0 <= (options.max_score_drop or 0.0) < math.inf:
            raise UsageError("--max-score-drop is in the score's own units; give 0 or more")
    if not is_recording(options.workload):
        if not os.path.isfile(options.workload) or not options.samples:
            raise UsageError(
                "--score needs a program's recording from `tunecli record`, or else an ONNX file "
                "and --samples DIR"
            )
        check_precision_options(_bounded(options), given)
        return
    check_precision_options(replace(_bounded(options), workload=""), given)


def program_models(options: Options) -> tuple[ProgramModel, ...]:
    """Those that took the most time come first."""
    path = options.workload
    if not is_recording(path):
        name, sha256 = Path(path).stem, file_hash(path)
        return (ProgramModel(name=name, path=path, sha256=sha256, samples=options.samples),)
    called = [model for model in read_recording(Path(path)) if model.calls]
    if not called:
        raise UsageError(
            f"{path} holds no call of any model; record a program while it does its work, with "
            "`tunecli record --overwrite`"
        )
    for model in called:
        model.require_unchanged()
    names = [model.name for model in called]
    return tuple(
        ProgramModel(
            name=model.name if names.count(model.name) == 1 else model.folder.name,
            path=str(model.path),
            sha256=file_hash(str(model.path)),
            samples=str(model.folder),
            calls=model.count,
            seconds=round(model.seconds, 6),
            threads=min(max(model.file.threads, 0), usable_cores()) or None,
        )
        for model in called
    )


def require_unchanged(log: Path, model: ProgramModel) -> None:
    """For `resume`, of a model whose run has yet to begin."""
    if file_hash(model.path) != model.sha256 or not os.path.isdir(model.samples or ""):
        raise LogError(
            f"{log} has yet to tune {model.path}, but that file or its samples in {model.samples} "
            "have changed or gone; restore them, or record and tune again"
        )


def member_options(
    options: Options, model: ProgramModel, member: int, samples: Samples, is_scored: bool
) -> Options:
    """`options` are the program's. `is_scored` says whether the score command calls this model."""
    if not is_scored:
        options = replace(options, score=None, score_folder=None, max_score_drop=None)
    is_recorded = options.workload != model.path
    options = replace(_bounded(options), workload=model.path, samples=model.samples, member=member)
    if options.max_error is not None and len(samples.kept) < FEWEST_SAMPLES:
        _logger.warning(
            f"{model.name} keeps its own precision, as the recording has too few different inputs "
            "of it to measure an error on; record more with `tunecli record --append`"
        )
        options = replace(options, max_error=None, score=None)
    if options.max_error is None:
        options = replace(options, precision=None, metric=False)
    if not is_recorded:
        return options
    if options.threads is None and options.target.strip().lower() == "llvm":
        options = replace(options, threads=model.threads)
    inputs = declared_inputs(model.path)
    options = replace(options, dims=open_dims(sample_dims(inputs, sample_calls(inputs, samples))))
    return replace(options, traffic=sample_traffic(inputs, samples, options))


def _bounded(options: Options) -> Options:
    is_unbounded = options.score is not None and options.max_error is None
    return replace(options, max_error=_SCORED_ERROR) if is_unbounded else options
