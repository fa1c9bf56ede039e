"""Reading and checking the options that concern precision."""

import logging
import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from tunecli.errors import LogError, UsageError
from tunecli.ops.formats import CACHE_FORMATS, LAYER_FORMATS, formats_on
from tunecli.records.precision import allowance_flag
from tunecli.records.run_state import RunState
from tunecli.records.types import Options
from tunecli.suggestions import suggestion
from tunecli.tuning.precision.error import Metric
from tunecli.workloads.samples.sources import Samples

_logger = logging.getLogger(__name__)
FEWEST_SAMPLES, _ADVISED_SAMPLES = 2, 12


def parse_max_error(given: float | str | None) -> float | None:
    """`0.01` or `1%`."""
    if given is None:
        return None
    error = math.nan
    if isinstance(given, str):
        number = given.strip().removesuffix("%")
        with suppress(ValueError):
            error = float(number) / (100 if "%" in given else 1)
    elif isinstance(given, Real) and not isinstance(given, bool):
        error = float(given)
    if not 0 <= error < math.inf:
        raise UsageError(
            f"--max-error cannot be {str(given)[:40]!r}; give a number such as 0.01, or 1%"
        )
    return error


def parse_allowance(max_error: float | str | None, max_kl: float | str | None) -> float | None:
    """Whichever of the two is given."""
    if max_kl is None:
        return parse_max_error(max_error)
    if max_error is not None:
        raise UsageError("--max-error and --max-kl are two measures of one thing; give one of them")
    with suppress(TypeError, ValueError):
        if not isinstance(max_kl, bool) and 0 <= float(max_kl) < math.inf:
            return float(max_kl)
    raise UsageError(f"--max-kl cannot be {str(max_kl)[:40]!r}; give nats, such as 0.03")


def parse_formats(given: str | Iterable[str] | None, target: str) -> tuple[str, ...] | None:
    """`int8,int16`, or the names one by one."""
    if given is None:
        return None
    several = isinstance(given, Iterable) and not isinstance(given, str)
    words = given if several else str(given).split(",")
    names = tuple(dict.fromkeys(str(word).strip().lower() for word in words)) or ("",)
    on_cuda = target.strip().lower().startswith("cuda")
    known = ("float32", *(LAYER_FORMATS if on_cuda else formats_on("cpu")), *CACHE_FORMATS)
    for name in names:
        if name in LAYER_FORMATS and name not in known:
            raise UsageError(f"--precision {name} is for CUDA; a CPU takes {', '.join(known)}")
        if name not in known:
            raise UsageError(
                f"--precision has no format {name[:40]!r}.{suggestion(name, known)} "
                f"The formats are {', '.join(known)}."
            )
    return names


@dataclass(frozen=True)
class Given:
    """What a run is given that its log cannot hold."""

    samples: Samples | None = None
    metric: Metric | None = None


def check_precision_options(options: Options, given: Given) -> None:
    if options.max_error is None:
        if options.precision is not None or options.metric:
            flag = "metric" if options.metric else "--precision"
            wanted = "--max-kl too, such as 0.03" if options.text else "--max-error too, such as 1%"
            raise UsageError(f"{flag} is for choosing precision; give {wanted}")
        return
    flag = allowance_flag(options.kl)
    if options.kl and options.metric:
        raise UsageError("a metric takes the place of the error that max_error bounds, not max_kl")
    if options.text and not options.kl:
        raise UsageError("--text measures a KL divergence; give --max-kl in place of --max-error")
    if given.metric is not None and not callable(given.metric):
        raise UsageError("metric must be a function of the outputs and the reference's outputs")
    if not options.measure:
        raise UsageError(f"{flag} chooses by measured time; leave out --no-measure")
    if options.tasks is not None:
        raise UsageError(f"{flag} decides what the tasks are; leave out --tasks")
    if given.samples is None:
        if options.samples or os.path.isfile(options.workload):
            text = "--text FILE for a decoder, or else " if options.kl else ""
            raise UsageError(
                f"{flag} needs real inputs to measure the error on; give {text}--samples DIR, "
                "a folder of .npz files that each hold one call's arrays by input name"
            )
    elif (count := len(given.samples.kept)) < FEWEST_SAMPLES:
        raise UsageError(
            f"there are too few samples to keep some aside: {count} that differ, and {flag} "
            f"needs at least {FEWEST_SAMPLES}; give {_ADVISED_SAMPLES} or more"
        )
    elif count < _ADVISED_SAMPLES:
        _logger.warning(
            f"{count} samples say little of the error on other inputs; "
            f"give {_ADVISED_SAMPLES} or more"
        )


def given_again(log: Path, run_state: RunState, given_for: Callable[[Options], Given]) -> Given:
    """For `resume`. A choice that is not yet made goes on with what it began with."""
    options, state = run_state.options, run_state.precision
    if run_state.has_tasks:
        return Given()
    if run_state.run.model_sha256 and not os.path.isfile(options.workload):
        raise LogError(
            f"{log} has no tasks yet, and needs the model {options.workload}, which is gone; "
            "restore it, or tune again"
        )
    if state.choice is not None:
        return Given()
    given = given_for(options)
    if options.metric != (given.metric is not None):
        raise LogError(
            f"{log} began choosing its precision {'with' if options.metric else 'without'} a "
            "metric; resume it from Python with the same `metric=` as it was tuned with"
        )
    digest = given.samples.digest if given.samples else ""
    began = state.layers.samples_digest if state.layers else digest
    if digest != began and options.text:
        raise LogError(
            f"{log} has not finished choosing its precision, and {options.text} or its tokenizer "
            "has changed since it began; restore it, or tune again"
        )
    if digest != began or (run_state.run.model_sha256 and not digest):
        raise LogError(
            f"{log} has not finished choosing its precision, and needs the samples that it began "
            "with; give them with --samples, or tune again"
        )
    check_precision_options(options, given)
    return given
