"""Applying a choice of formats to a program, be it a log's or the user's."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from tunecli.compiler.compile import compile_program
from tunecli.errors import InputError, LogError, UsageError
from tunecli.graph.precision.calibration import Calibration, Statistics
from tunecli.graph.precision.layers import Layers
from tunecli.graph.program import KernelStep, Program
from tunecli.ops.formats import FORMATS
from tunecli.records.precision import FLOAT32, Formats, PrecisionState, allowance_flag
from tunecli.records.run_state import RunState
from tunecli.records.target_keys import is_for
from tunecli.runtime.model import Model, StepTime
from tunecli.targets.parse import parse_target
from tunecli.targets.target import Target
from tunecli.tuning.precision.measured_sizes import DeclaredAxes, kept_to_sizes
from tunecli.tuning.precision.options import parse_allowance, parse_formats
from tunecli.tuning.workload import ProgramLoader
from tunecli.workloads.samples.decoder import Decoder
from tunecli.workloads.samples.sources import Sample, Samples
from tunecli.workloads.samples.text import Text, context_samples

_logger = logging.getLogger(__name__)
_ROTATED_SINCE = 3
"""The version of the log."""


def calibrate(
    layers: Layers,
    samples: Iterable[Sample],
    build: Callable[[Program], Model],
    covariances: bool = False,
) -> Calibration:
    observer, program = layers.observer(covariances), layers.observed()
    kernels = program.kernels()
    nested = len(kernels) > sum(isinstance(step, KernelStep) for step in program.steps)
    with build(program) as model:
        names = [output.name for output in model.get_outputs()]
        for sample in samples:
            try:
                outputs = model.run(None, sample.feed)
            except InputError as error:
                raise InputError(f"{sample.name}: {error}") from None
            unread = _unread(program, model.profile(sample.feed)) if nested else set()
            observer.add(dict(zip(names, outputs, strict=True)), sample.feed, unread)
    return observer.calibration()


def _unread(program: Program, profile: Sequence[StepTime]) -> set[str]:
    """The inputs and outputs that kernels read, if none of those kernels ran."""
    timed = (step for step in profile if step.task is not None)
    kernels = list(zip(program.kernels(), timed, strict=True))
    read = {name for kernel, step in kernels if step.runs for name in kernel.reads}
    idle = {name for kernel, _ in kernels for name in kernel.reads} - read
    return idle | {name for name, buffer in program.outputs.items() if buffer in idle}


def decode_calibration(stored: Mapping[str, Any]) -> Calibration:
    try:
        calibration = msgspec.convert(stored, dict[str, Statistics])
        for seen in calibration.values():
            if not (np.isfinite(np.stack(seen.arrays())).all() and seen.has_valid_directions):
                raise ValueError("a range is not finite")
    except ValueError as error:
        raise LogError(f"the log's calibration is damaged ({error}); tune again") from error
    return calibration


def chosen_loader(loader: ProgramLoader, state: PrecisionState, formats: Formats) -> ProgramLoader:
    """For tuning, which runs only the samples' sizes, and has no use for careful rounding."""
    if not formats:
        return loader
    plain = {name: replace(seen, directions=b"") for name, seen in _calibration(state).items()}
    return partial(_load_with, loader, formats, plain)


def _calibration(state: PrecisionState) -> Calibration:
    if state.layers is None:
        raise LogError("the log has lost its `layers` line, which its precision needs; tune again")
    return decode_calibration(state.layers.calibration)


def _load_with(
    loader: ProgramLoader, formats: Formats, calibration: Calibration, target: Target
) -> Program:
    return _lowered(loader(target), formats, calibration, target)


def _lowered(own: Program, formats: Formats, calibration: Calibration, target: Target) -> Program:
    layers = Layers(own, target, deferred=True)
    usable = {
        layer: name for layer, name in formats.items() if name in layers.formats.get(layer, ())
    }
    if lost := len(formats) - len(usable):
        _logger.warning(
            f"{lost} of the {len(formats)} layers that the log lowers stay in float32, as they "
            "differ at these sizes or on this target; tune for these to choose their precision"
        )
    return layers.program(usable, calibration)


@dataclass(frozen=True)
class Request:
    """What `compile` was told about precision."""

    max_error: float | None
    format: str | None
    samples: Sequence[Sample]
    kl: bool = False
    """Whether the error is a KL divergence."""
    of_text: bool = False
    """Whether the samples are contexts, which need not have the sizes that are built for."""
    _from_text: dict[object, Calibration] = field(default_factory=dict)
    """By the log's contexts. It serves every target."""

    @classmethod
    def of(
        cls,
        max_error: Any,
        precision: Any,
        target: str,
        samples: Samples | None,
        max_kl: Any = None,
    ) -> "Request":
        formats, allowed = parse_formats(precision, target), parse_allowance(max_error, max_kl)
        flag = allowance_flag(max_kl is not None)
        if formats and len(formats) > 1:
            raise UsageError("compile --precision takes one format; `tune` chooses among several")
        if formats and allowed is not None:
            raise UsageError(f"--precision promises no error, and {flag} does; give one of them")
        only = formats[0] if formats else None
        kept = samples.kept if samples else ()
        return cls(allowed, only, kept, max_kl is not None, isinstance(samples, Text))

    def applied(self, loader: ProgramLoader, runs: Sequence[RunState], target: Target) -> Program:
        """`runs` are this model's. The last that chose a precision counts, this target's first.

        A call beyond the sizes at which its error was measured runs the model's own precision.
        """
        choosing = [run for run in runs if run.options.max_error is not None]
        if self.max_error is not None:
            choosing = [run for run in choosing if run.options.kl == self.kl]
        choosing += [run for run in choosing if is_for(run.run, target)]
        run = choosing[-1] if choosing else None
        if self.format == FLOAT32:
            return loader(target)
        if self.format:
            return self._uniform(self.format, loader, run, target)
        if run is None:
            if self.max_error is None:
                return loader(target)
            given = "--text FILE --max-kl K" if self.kl else "--samples DIR --max-error E"
            raise UsageError(
                f"{allowance_flag(self.kl)} picks from what a run has measured; name with "
                f"--records a log of this model from `tunecli tune {given}`"
            )
        state = run.precision
        if self.max_error is None:
            formats = state.chosen(run.options.max_error or 0.0)
        elif not (formats := state.fastest_within(self.max_error)):
            error = f"an error of {100 * self.max_error:g}%"
            within = f"a KL divergence of {self.max_error:g}" if self.kl else error
            _logger.warning(
                f"the log has no faster choice within {within}, so the model stays in float32"
            )
        if run.run.format_version < _ROTATED_SINCE and "int4" in formats.values():
            formats = {layer: name for layer, name in formats.items() if name != "int4"}
            _logger.warning(
                "the log measured its error with an earlier form of int4, so those layers stay in "
                "float32; tune again to lower them"
            )
        if not formats:
            return loader(target)
        calibration, own = self._logged_calibration(state, loader), loader(target)
        if state.layers and state.layers.contexts:
            # A decoder's calls are of every length, and it must not hold its weights twice.
            return _lowered(own, formats, calibration, target)
        sizes = state.layers.sizes if state.layers else None
        if sizes is None:
            sizes = DeclaredAxes(own).tuned(run.options)
        return kept_to_sizes(own, sizes, partial(_lowered, own, formats, calibration, target))

    def _uniform(
        self, name: str, loader: Callable[..., Program], run: RunState | None, target: Target
    ) -> Program:
        layers = Layers(loader(target), target, deferred=True)
        formats = {layer: name for layer, offered in layers.formats.items() if name in offered}
        if not formats:
            _logger.warning(f"no layer of this model has {name} on this target; nothing changes")
        if self.samples and formats:
            # The ranges are those of float32, so this machine can find them for any other.
            host = parse_target("llvm")
            is_same = host == target and not self.of_text
            own = layers if is_same else Layers(loader(host, any_sizes=self.of_text), host)
            build = partial(compile_program, target=host)
            calibration = calibrate(own, self.samples, build, FORMATS[name].bits <= 8)
        else:
            logged = run is not None and run.precision.layers is not None
            calibration = self._logged_calibration(run.precision, loader) if run and logged else {}
        return layers.program(formats, calibration)

    def _logged_calibration(
        self, state: PrecisionState, loader: Callable[..., Program]
    ) -> Calibration:
        """A decoder's is measured again, on the tokens that its run measured it on."""
        if state.layers is None or not (contexts := state.layers.contexts):
            return _calibration(state)
        if contexts not in self._from_text:
            host = parse_target("llvm")
            program = loader(host, any_sizes=True)
            samples = context_samples(Decoder.of(program), contexts)
            build = partial(compile_program, target=host)
            self._from_text[contexts] = calibrate(Layers(program, host), samples, build, True)
        return self._from_text[contexts]
