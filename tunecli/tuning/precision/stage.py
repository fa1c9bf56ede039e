"""The first stage of a run with `--max-error`, which decides what the run's tasks are."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from tunecli.errors import TunecliError
from tunecli.measure.protocol import Measurer
from tunecli.records.limits import DECODER_SECONDS, Limits
from tunecli.records.precision import (
    ComparedVariant,
    Formats,
    LayerList,
    PrecisionChoice,
    PrecisionState,
    Sensitivity,
    Variant,
    VariantTimes,
)
from tunecli.records.types import Failure, Fault, Options
from tunecli.records.writer import resume_command
from tunecli.tuning.loop import significant
from tunecli.tuning.precision import bench, bench_worker
from tunecli.tuning.precision.choice import chosen_loader
from tunecli.tuning.precision.chooser import Chooser
from tunecli.tuning.precision.confidence import ErrorEstimate
from tunecli.tuning.precision.divergence import top_agreement
from tunecli.tuning.precision.error import Gap, metric_gaps
from tunecli.tuning.precision.options import Given
from tunecli.tuning.recorder import Clock, Recorder
from tunecli.tuning.workload import ProgramLoader
from tunecli.workloads.samples.text import Text

_logger = logging.getLogger(__name__)
_AIMED_SHARE, _LARGEST_SHARE = 0.55, 0.88
"""Of the time that is left. Precision gains far more than trials do, so it may take most."""
_DECODER_SHARE = 0.65
"""A decoder has few tasks, and its tokens wait for memory under any config."""
_UNLIMITED_AIM_S = 90.0
_LONGEST_CALL_S = 1800.0
_LARGEST_ERROR = 1e30


class _OutOfTimeError(Exception):
    """Or a signal came."""


def precision_stage(
    options: Options,
    given: Given,
    loader: ProgramLoader,
    measurer: Measurer,
    clock: Clock,
    state: PrecisionState,
) -> Callable[[Recorder, threading.Event], ProgramLoader | None] | None:
    """None for a run without `--max-error`. Raises if the model refuses a sample."""
    if options.max_error is None:
        return None
    stage = _Stage(options, given, loader, measurer, clock, state.layers)
    if state.choice is None and state.layers is None:
        stage.list_layers()
    return stage.run


class _Stage:
    def __init__(
        self,
        options: Options,
        given: Given,
        loader: ProgramLoader,
        measurer: Measurer,
        clock: Clock,
        earlier: LayerList | None,
    ) -> None:
        assert options.max_error is not None
        self._max_error, self._metric = options.max_error, given.metric
        self._loader, self._measurer = loader, measurer
        self._by_score = options.score is not None
        decoder = given.samples.decoder if isinstance(given.samples, Text) else None
        now, total_s = time.monotonic(), Limits.of(options).seconds
        left_s = math.inf if total_s is None else clock.deadline(total_s) - now
        if decoder:
            aim_s = _DECODER_SHARE * (DECODER_SECONDS if total_s is None else left_s)
        else:
            aim_s = _UNLIMITED_AIM_S if total_s is None else _AIMED_SHARE * left_s
        self._aim, self._deadline = now + aim_s, now + _LARGEST_SHARE * left_s
        self._job = bench.Job(
            loader=loader,
            target=measurer.target,
            samples=given.samples.kept if given.samples else (),
            samples_digest=given.samples.digest if given.samples else "",
            seed=options.seed,
            allowed=options.precision,
            whole_outputs=options.metric,
            earlier=earlier,
            kl=options.kl,
            decoder=decoder,
            seconds=aim_s,
        )
        self._recorder: Recorder

    def list_layers(self) -> None:
        started = time.monotonic()
        try:
            layers = self._call("layers")
        except _OutOfTimeError:
            return
        if isinstance(layers, TunecliError):
            raise layers
        if isinstance(layers, Failure):
            raise RuntimeError(f"running the samples failed: {layers.message}\n{layers.traceback}")
        if layers.guesses:
            _logger.warning(
                "the model predicts this text hardly better than chance; "
                "if it is a trained one, check that the tokenizer is its own"
            )
        layers = structs.replace(layers, by_score=self._by_score, run_s=_since(started))
        self._job = replace(self._job, earlier=layers)

    def run(self, recorder: Recorder, stop: threading.Event) -> ProgramLoader | None:
        """The model with the chosen formats, or None where the run ends before it has chosen."""
        self._recorder, state = recorder, recorder.run_state.precision
        if state.choice is None:
            finished = self._search(state)
            formats = state.fastest_within(self._max_error)
            if stop.is_set() or self._by_score:
                return None
            if not finished and not formats:
                _logger.warning(
                    "the time budget ended before a precision was chosen; to go on, run: "
                    f"{resume_command(recorder.path)} --time-budget 2m"
                )
                return None
            recorder.record(PrecisionChoice(formats=formats))
        return chosen_loader(self._loader, state, state.chosen(self._max_error))

    def _search(self, state: PrecisionState) -> bool:
        if self._job.earlier is None:
            return False
        if state.layers is None:
            self._recorder.record(self._job.earlier)
        try:
            Chooser(state, self, self._max_error, self._aim).search()
        except _OutOfTimeError:
            return False
        return True

    def measure(self, formats: Formats) -> Variant:
        started = time.monotonic()
        variant = Variant(formats=formats)
        if measured := self._attempt("measure", formats):
            variant = self._judged(formats, measured)
        self._recorder.record(structs.replace(variant, run_s=_since(started)))
        return variant

    def _judged(self, formats: Formats, measured: bench.Measured) -> Variant:
        chosen_on, held_out = self._gaps(measured.results), self._gaps(measured.held_out_results)
        first_spare = len(chosen_on) + len(held_out)
        # A decoder is fitted to other text than its error is measured on.
        fitted = 0 if self._job.decoder else len(chosen_on)
        while True:
            count = len(chosen_on) + len(held_out)
            estimate = ErrorEstimate(chosen_on + held_out, fitted)
            needed = estimate.samples_needed(self._max_error)
            if needed is None or not count < needed <= len(measured.names):
                break
            start, end = count - first_spare, max(needed, 2 * count) - first_spare
            if not (more := self._attempt("measure_spare", formats, start, end)):
                break
            held_out += self._gaps(more)
        error, worst = ErrorEstimate(chosen_on).observed, int(estimate.by_sample.argmax())
        return Variant(
            formats=formats,
            error=_stored(error) if estimate.limit < _LARGEST_ERROR else None,
            uncertainty=_stored(max(estimate.limit - error, 0.0)) or 0.0,
            held_out_error=_stored(ErrorEstimate(held_out).observed),
            worst_error=_stored(float(estimate.by_sample[worst])),
            worst_sample=os.path.basename(measured.names[worst]),
            samples=count,
            samples_needed=needed
            and needed + (self._job.earlier.rounding if self._job.earlier else 0),
            top_agreement=top_agreement(held_out) if self._job.kl else None,
            bits_per_weight=significant(measured.bits_per_weight),
            times_s=_stored_times(measured.timing.times_s),
            float32_times_s=_stored_times(measured.timing.float32_times_s),
        )

    def compare(self, variants: Sequence[Formats], by_layer: bool, seconds: float = 0.0) -> None:
        started = time.monotonic()
        if timings := self._attempt("compare", variants, by_layer, seconds):
            entries = (
                ComparedVariant(
                    timing.formats,
                    _stored_times(timing.times_s),
                    {name: significant(one) for name, one in timing.savings_s.items()},
                )
                for timing in timings
            )
            self._recorder.record(
                VariantTimes(
                    variants=tuple(entries),
                    float32_times_s=_stored_times(timings[0].float32_times_s),
                    final=not by_layer,
                    run_s=_since(started),
                )
            )

    def probe(self, name: str, layers: Sequence[str], samples: int) -> bool:
        started = time.monotonic()
        if results := self._attempt("probe", name, layers, samples):
            error = _stored(ErrorEstimate(self._gaps(results)).expected)
            probe = Sensitivity(
                layers=tuple(layers), format=name, error=error, run_s=_since(started)
            )
            self._recorder.record(probe)
        return bool(results)

    def _gaps(self, results: list[Any]) -> list[list[Gap]]:
        metric = self._metric
        return [metric_gaps(metric, *pair) for pair in results] if metric else results

    def _attempt(self, method: str, *arguments: Any) -> Any:
        """None for a failure, which is logged and costs only that variant."""
        result = self._call(method, *arguments)
        if isinstance(result, TunecliError):
            result = Failure("precision", str(result))
        if isinstance(result, Failure):
            _logger.warning("measuring a precision failed: %s", result.message)
            self._recorder.record(Fault(error=result))
            return None
        return result

    def _call(self, method: str, *arguments: Any) -> Any:
        function = f"{bench_worker.__name__}:{bench_worker.serve.__name__}"
        deadline = min(self._deadline, time.monotonic() + _LONGEST_CALL_S)
        for job in (None, self._job):
            result = self._measurer.call(function, (job, method, *arguments), deadline, keep=True)
            if result is None:
                raise _OutOfTimeError
            if result is not NotImplemented:
                break
        return result


def _stored(error: float) -> float | None:
    return significant(error) if error < _LARGEST_ERROR else None


def _stored_times(times_s: Sequence[float]) -> tuple[float, ...]:
    # A model that does next to nothing may read as zero on a coarse clock.
    return tuple(significant(max(time_s, 1e-9)) for time_s in times_s)


def _since(started: float) -> float:
    return round(time.monotonic() - started, 4)
