"""Builds and measures a model's variants. This runs in a worker, which keeps it between calls."""

import math
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from tunecli.comparison.latency import Feed, Turn, step_times, time_turns, wall_time
from tunecli.compiler.compile import compile_program
from tunecli.compiler.kernels import KernelCache
from tunecli.errors import InputError
from tunecli.graph.precision.calibration import Calibration
from tunecli.graph.precision.layers import SWITCHES, Layers
from tunecli.graph.program import KernelStep, Program
from tunecli.ops.formats import FORMATS
from tunecli.ops.matmul import Matmul
from tunecli.ops.task import Array, Task
from tunecli.records.precision import Formats, LayerList
from tunecli.runtime.model import Model
from tunecli.targets.products import paying_formats
from tunecli.targets.target import Target
from tunecli.tuning.precision.choice import calibrate, decode_calibration
from tunecli.tuning.precision.divergence import Distribution, logits_of
from tunecli.tuning.precision.division import Division, divided
from tunecli.tuning.precision.error import Outputs, output_gaps, own_outputs
from tunecli.tuning.precision.measured_sizes import DeclaredAxes
from tunecli.tuning.precision.reach import unreached_outputs
from tunecli.tuning.precision.savings import layer_times, savings
from tunecli.workloads.samples.decoder import Decoder
from tunecli.workloads.samples.example_inputs import example_inputs
from tunecli.workloads.samples.sources import Sample

_SEEDED_SAMPLES = 12
_ERROR_S = 1.2
"""About how long the samples of one variant may run, which decides how many are used."""
_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 64
_ROUNDING_FROM = 24, 1024
"""With this many samples, some go to the rounding alone. An error in labels needs hundreds."""
_FEW_ROWS, _STREAMED_WEIGHTS = 8, 1 << 22
_TIMED_SAMPLES = 4
_BURST_S = 0.07
_FIRST_ROUNDS, _ROUNDS, _MOST_ROUNDS = 3, 8, 60
_MOST_WEIGHT_BYTES = 1 << 30


@dataclass(frozen=True)
class Job:
    loader: Callable[..., Program]
    """`load_program`, lacking its target."""
    target: Target
    samples: tuple[Sample, ...]
    """Empty for a workload with seeded weights, which gets seeded inputs."""
    samples_digest: str
    seed: int
    allowed: tuple[str, ...] | None
    whole_outputs: bool
    """Whether a sample's result is its outputs and the reference's, for a metric to judge."""
    earlier: LayerList | None
    """What the log already has."""
    kl: bool = False
    decoder: Decoder | None = None
    """Where the samples are contexts of text."""
    seconds: float = math.inf
    """That the whole choice should take."""


@dataclass(frozen=True)
class Timing:
    formats: Formats
    times_s: tuple[float, ...]
    float32_times_s: tuple[float, ...]
    savings_s: dict[str, float]


@dataclass(frozen=True)
class Measured:
    """A result for each sample, which is its gaps or its whole outputs, and the times."""

    results: list[Any]
    held_out_results: list[Any]
    timing: Timing
    names: list[str]
    """Of the samples in both lists, and then of those that are there to spare."""
    bits_per_weight: float


class Bench:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._built: KernelCache = {}
        self._program = job.loader(job.target, scores=True)
        self._layers = Layers(self._program, job.target)
        self._labelled = self._layers.program({}, labelled=True)
        self._float32 = self._compile(self._labelled)
        self._switched: dict[str, Model] = {}
        self._axes = DeclaredAxes(self._program)
        self._rounding, self._samples, self._held_out, self._spare = self._divided_samples()
        self._references = {
            sample.name: self._reference(sample) for sample in self._samples + self._held_out
        }
        self._ran = {sample.name: self._layers_run(sample) for sample in self._samples}
        self._listed = job.earlier or self._list_layers()

    @cached_property
    def _calibration(self) -> Calibration:
        return decode_calibration(self._listed.calibration)

    def layers(self) -> LayerList:
        return self._listed

    def measure(self, formats: Formats) -> Measured:
        with self._variant(formats, self._calibration) as model:
            results, held_out = (
                self._results(model, samples, formats)
                for samples in (self._samples, self._held_out)
            )
            old, new = map(_totals, self._in_turn(_call_time, [model], _FIRST_ROUNDS))
            bits = 8 * model.artifact.weights.size / max(self._layers.parameters, 1)
        names = [sample.name for sample in (*self._samples, *self._held_out, *self._spare)]
        return Measured(results, held_out, Timing(formats, new, old, {}), names, bits)

    def measure_spare(self, formats: Formats, start: int, end: int) -> list[Any]:
        """The results of more samples, which are not run unless the error is a rare event."""
        with self._variant(formats, self._calibration) as model:
            return self._results(model, self._spare[start:end], formats)

    def compare(self, variants: Sequence[Formats], by_layer: bool, seconds: float) -> list[Timing]:
        """Time them in turn for at least that long: the first ones, as far as memory allows."""
        self._close_switched()
        with ExitStack() as stack:
            models: list[Model] = []
            for formats in variants:
                held = sum(model.artifact.weights.size for model in models)
                if len(models) < 2 or held < _MOST_WEIGHT_BYTES:
                    models.append(stack.enter_context(self._variant(formats, self._calibration)))
            stopwatch: Any = step_times if by_layer else _call_time
            old, *news = self._in_turn(stopwatch, models, _ROUNDS, seconds)
            old_s = self._layer_times(self._float32, old) if by_layer else {}
            timings = []
            for formats, model, new in zip(variants, models, news, strict=False):
                tasks = {layer: self._layers.task(layer) for layer in formats}
                saved_s = savings(tasks, old_s, self._layer_times(model, new)) if by_layer else {}
                timings.append(Timing(formats, _totals(new), _totals(old), saved_s))
        return timings

    def _close_switched(self) -> None:
        while self._switched:
            self._switched.popitem()[1].close()

    def _prepare_probes(self, name: str) -> None:
        """One build serves every probe of a format: an input switches each layer to it."""
        if name in self._switched:
            return
        self._close_switched()
        self._switched[name] = self._compile(self._layers.switched(name, self._calibration))

    def probe(self, name: str, layers: Sequence[str], samples: int) -> list[Any]:
        """The results of a few samples that run these layers, with only them in a format."""
        self._prepare_probes(name)
        switches = {SWITCHES: np.array([layer in layers for layer in self._layers.steps])}
        running = (
            sample
            for sample in self._samples[::-1]
            if not self._ran[sample.name].isdisjoint(layers)
        )
        probes = [
            replace(sample, feed=sample.feed | switches)
            for sample in map(self._shortened, islice(running, samples))
        ]
        return self._results(self._switched[name], probes, layers)

    def _shortened(self, sample: Sample) -> Sample:
        """As much of it as a probe needs."""
        return sample

    def _compile(self, program: Program) -> Model:
        return compile_program(program, self._job.target, built=self._built)

    def _variant(self, formats: Formats, calibration: Calibration) -> Model:
        return self._compile(self._layers.program(formats, calibration, labelled=True))

    def _divided_samples(self) -> Division:
        """A slow model is run on fewer."""
        rng, plan = np.random.default_rng(self._job.seed), self._float32.artifact.plan
        samples = self._job.samples or [
            Sample(f"seeded sample {index}", dict(example_inputs(plan, rng)))
            for index in range(_SEEDED_SAMPLES)
        ]
        chosen_on, held_out = divided(samples, rng)
        if earlier := self._job.earlier:
            count, aside, apart = earlier.samples, earlier.held_out, earlier.rounding
        else:
            typical = _typical(chosen_on)
            # The first call opens the model, and is where a sample may be refused.
            passes_s = [
                sum(wall_time(run_sample, self._float32, sample) for sample in typical)
                for _ in range(2)
            ]
            affordable = int(_ERROR_S * len(typical) / min(passes_s))
            count = min(max(affordable, _FEWEST_SAMPLES), _MOST_SAMPLES)
            aside = max(count // 2, _FEWEST_SAMPLES)
            apart = min(len(samples) // 4, count) if self._compensates(len(samples)) else 0
        chosen_on, rounding = (
            chosen_on[: len(chosen_on) - apart],
            chosen_on[len(chosen_on) - apart :],
        )
        spare = held_out[aside:] + chosen_on[count:]
        return Division(rounding, chosen_on[:count], held_out[:aside], spare)

    def _compensates(self, samples: int) -> bool:
        """Whether better rounding of matmuls is worth samples, which then cannot show the error."""
        tasks = list(map(self._layers.task, self._layers.steps))
        matmuls = sum(task.typical.flops for task in tasks if isinstance(task, Matmul))
        outputs = (self._program.buffers[name] for name in self._program.outputs.values())
        labels = self._job.whole_outputs or any("float" not in output.dtype for output in outputs)
        return (
            samples >= _ROUNDING_FROM[labels]
            and 2 * matmuls > sum(task.typical.flops for task in tasks)
            and any(FORMATS[name].bits <= 8 for name in self._allowed())
        )

    def _allowed(self) -> Sequence[str]:
        tasks = [self._layers.task(name).typical for name in self._layers.steps]
        streamed = sum(
            task.k * task.n for task in tasks if isinstance(task, Matmul) and task.m <= _FEW_ROWS
        )
        streams = streamed > max(self._layers.parameters / 2, _STREAMED_WEIGHTS)
        return self._job.allowed or paying_formats(self._job.target, streams)

    def _layers_run(self, sample: Sample) -> set[str]:
        if all(isinstance(step, KernelStep) for step in self._program.steps):
            return set(self._layers.formats)
        return {step.label for step in self._float32.profile(sample.feed) if step.runs}

    def _list_layers(self) -> LayerList:
        allowed = self._allowed()
        # Nothing is known of the error of a layer in a branch that no sample takes.
        ran = set[str]().union(*self._ran.values())
        formats = {
            layer: tuple(name for name in names if name in allowed and layer in ran)
            for layer, names in self._layers.formats.items()
        }
        roles: dict[Task, int] = {}
        return LayerList(
            formats=formats,
            calibration=self._stored_calibration() if any(formats.values()) else {},
            samples=len(self._samples),
            held_out=len(self._held_out),
            samples_digest=self._job.samples_digest,
            sizes=self._axes.measured([sample.shapes for sample in self._samples + self._held_out]),
            rounding=len(self._rounding),
            roles={name: roles.setdefault(self._layers.task(name), len(roles)) for name in formats},
            kl=self._job.kl,
        )

    def _stored_calibration(self) -> dict[str, Any]:
        calibration = dict(calibrate(self._layers, self._samples, self._compile))
        if self._rounding:
            for name, seen in calibrate(self._layers, self._rounding, self._compile, True).items():
                if name in calibration and (covariance := seen.covariance()):
                    calibration[name] = replace(
                        calibration[name], directions=covariance.directions()
                    )
        return msgspec.to_builtins(calibration)

    def _reference(self, sample: Sample) -> Any:
        outputs = run_sample(self._float32, sample)
        return Distribution.of(self._logits(outputs)) if self._job.kl else outputs

    def _logits(self, outputs: Outputs) -> Array:
        """Those that the divergence is measured on."""
        return logits_of(outputs)

    def _results(
        self, model: Model, samples: Sequence[Sample], lowered: Container[str]
    ) -> list[Any]:
        unreached = set() if self._job.kl else unreached_outputs(self._labelled, lowered)

        def result(sample: Sample) -> Any:
            outputs = run_sample(model, sample)
            references = self._references.get(sample.name) or self._reference(sample)
            if self._job.kl:
                return [references.gap(self._logits(outputs))]
            if self._job.whole_outputs:
                return [list(own_outputs(named).values()) for named in (outputs, references)]
            return output_gaps(outputs, references, self._axes.rows(sample.shapes), unreached)

        return list(map(result, samples))

    def _timed_feeds(self, model: Model) -> list[Feed]:
        return [sample.feed for sample in _typical(self._samples)]

    def _in_turn(
        self,
        stopwatch: Callable[[Model, Feed], Any],
        models: Sequence[Model],
        rounds: int,
        seconds: float = 0.0,
    ) -> list[Array]:
        """The mean over the timed samples, by round: of float32, and then of each model."""

        def mean(model: Model, feeds: Sequence[Feed]) -> Any:
            return sum(stopwatch(model, feed) for feed in feeds) / len(feeds)

        # A call that outlasts the burst gains little from warm caches.
        turns = [
            Turn(partial(mean, model, self._timed_feeds(model)), _BURST_S, _BURST_S)
            for model in (self._float32, *models)
        ]
        return [latency.by_round for latency in time_turns(turns, seconds, rounds, _MOST_ROUNDS)]

    def _layer_times(self, model: Model, steps_s: Array) -> dict[str, float]:
        labels = [step.label for step in model.profile(self._timed_feeds(model)[0])]
        return layer_times(labels, np.median(steps_s, axis=0).tolist(), list(self._layers.formats))


def _call_time(model: Model, feed: Feed) -> float:
    return wall_time(model.run, None, feed)


def _totals(times_s: Array) -> tuple[float, ...]:
    """Of each round."""
    return tuple(times_s.reshape(len(times_s), -1).sum(axis=1).tolist())


def run_sample(model: Model, sample: Sample) -> Outputs:
    try:
        return dict(zip(model.artifact.plan.outputs, model.run(None, sample.feed), strict=True))
    except InputError as error:
        raise InputError(f"{sample.name}: {error}") from None


def _typical(samples: Sequence[Sample]) -> list[Sample]:
    """The samples to time: one where all have one size, or else a few that span the sizes."""
    sizes = [sum(array.size for array in sample.feed.values()) for sample in samples]
    order = np.argsort(sizes, kind="stable")
    count = min(len(set(sizes)), _TIMED_SAMPLES)
    return [samples[order[int((part + 0.5) * len(order) / count)]] for part in range(count)]
