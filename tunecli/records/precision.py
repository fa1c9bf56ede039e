"""The lines in which a run chooses its layers' precision, and what follows from them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct
from msgspec.structs import replace

from tunecli.records.noise import beats

FLOAT32 = "float32"

Formats: TypeAlias = dict[str, str]
"""The format of each layer that is not left in float32."""
_Error: TypeAlias = Annotated[float, Meta(ge=0, le=1e30)]
_Times: TypeAlias = tuple[Annotated[float, Meta(gt=1e-15, lt=1e9)], ...]


class MeasuredAxis(Struct, frozen=True):
    """The range of sizes over which the error was measured."""

    name: str
    input: str
    axis: int
    least: int
    most: int


def sizes_text(sizes: Iterable[MeasuredAxis]) -> str:
    """`height=128, length=4..160`."""
    return ", ".join(
        f"{axis.name}={axis.least}" + (f"..{axis.most}" if axis.least < axis.most else "")
        for axis in sizes
    )


def allowance_flag(kl: bool) -> str:
    return "--max-kl" if kl else "--max-error"


class LayerList(Struct, frozen=True, kw_only=True, tag="layers"):
    formats: dict[str, tuple[str, ...]]
    """Each layer in running order, with the formats that it may be given."""
    calibration: dict[str, Any]
    """The ranges of the tensors on the samples, so that `compile` needs no samples."""
    samples: int
    held_out: int
    """How many samples the choice is made on, and how many more it is checked on."""
    samples_digest: str
    sizes: tuple[MeasuredAxis, ...] | None = None
    """A call beyond any of these runs the model's own precision. None in a log of version 2."""
    by_score: bool = False
    """Whether a program's score makes the choice. Until it has, no variant may be used."""
    rounding: int = 0
    """How many further samples the weights' rounding is fitted to."""
    roles: dict[str, int] = {}
    """Layers that do the same work, such as every block's output projection, share a number."""
    kl: bool = False
    """Whether every error in the run is a KL divergence."""
    contexts: tuple[tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...], ...] = ()
    """For a decoder on text, the tokens that its rounding is fitted to. A time is a token's."""
    probe_s: Annotated[float, Meta(ge=0, lt=1e9)] | None = None
    """How long a probe runs on one sample, where that is not the call that is timed."""
    guesses: bool = False
    """Whether the decoder predicts the text hardly better than chance."""
    run_s: float = 0.0
    elapsed_s: float = 0.0


class Sensitivity(Struct, frozen=True, kw_only=True, tag="sensitivity"):
    """The model's error with one layer, or for want of time a few, in a format."""

    layers: tuple[str, ...]
    format: str
    error: _Error | None
    """None where it is not finite."""
    run_s: float = 0.0
    elapsed_s: float = 0.0


class Variant(Struct, frozen=True, kw_only=True, tag="variant"):
    """The whole model with a format for each layer, measured."""

    formats: Formats
    error: _Error | None = None
    """On the samples that the choice is made on. None where it failed or is not finite."""
    uncertainty: _Error = 0.0
    """How far above `error` the 95% confidence limit lies, over all the samples. In a log of
    version 2, one standard error."""
    held_out_error: _Error | None = None
    worst_error: _Error | None = None
    worst_sample: str | None = None
    samples: int | None = None
    samples_needed: int | None = None
    """Where the error looks small enough, how many samples would show that it is."""
    top_agreement: Annotated[float, Meta(ge=0, le=1)] | None = None
    """With a KL divergence: how often the top class is the same, on the samples kept aside."""
    bits_per_weight: Annotated[float, Meta(ge=0, lt=1e9)] | None = None
    """The compiled model's weights, scales and biases, over the number of its parameters."""
    times_s: _Times = ()
    float32_times_s: _Times = ()
    """Samples at equal positions were timed next to each other."""
    run_s: float = 0.0
    elapsed_s: float = 0.0

    @property
    def bound(self) -> float:
        """The least `--max-error` that it meets."""
        if self.error is None or self.held_out_error is None:
            return math.inf
        return max(self.error + self.uncertainty, self.held_out_error)

    @property
    def speedup(self) -> float | None:
        timed = self.times_s and self.float32_times_s
        return median(self.float32_times_s) / median(self.times_s) if timed else None


class ComparedVariant(Struct, frozen=True, omit_defaults=True):
    formats: Formats
    times_s: _Times
    savings_s: dict[str, Annotated[float, Meta(gt=-1e9, lt=1e9)]] = {}
    """For a variant of one format: each layer's gain over float32, conversions included."""


class VariantTimes(Struct, frozen=True, kw_only=True, tag="variant_times"):
    """Several variants timed in turn with each other. These times replace their earlier ones."""

    variants: tuple[ComparedVariant, ...]
    float32_times_s: _Times
    final: bool
    """Whether they are the contenders for the choice."""
    run_s: float = 0.0
    elapsed_s: float = 0.0


class PrecisionChoice(Struct, frozen=True, kw_only=True, tag="precision"):
    formats: Formats
    elapsed_s: float = 0.0


PrecisionEvent: TypeAlias = LayerList | Sensitivity | Variant | VariantTimes | PrecisionChoice


@dataclass(frozen=True)
class LayerSummary:
    name: str
    format: str
    error: float | None
    """The model's, with only this layer in its format."""
    saving_s: float | None


@dataclass(frozen=True)
class VariantSummary:
    error: float
    """On the samples that were kept aside."""
    limit: float | None
    latency_s: float
    speedup: float
    layers: Mapping[str, int]
    chosen: bool
    top_token_agreement: float | None
    bits_per_weight: float | None


@dataclass(frozen=True)
class PrecisionSummary:
    max_error: float
    error: float
    """On the samples that were kept aside."""
    speedup: float
    """Of the whole model over float32, both with default kernels."""
    layers: Mapping[str, int]
    """How many have each format."""
    finished: bool
    reason: str | None
    """Why the model stays in float32."""
    float32_s: float | None
    limit: float
    """The error on inputs like the samples is at most this, with 95% confidence."""
    worst_error: float | None
    worst_sample: str | None
    samples: int | None
    """How many the error was measured on."""
    sizes: tuple[MeasuredAxis, ...]
    kl: float | None
    """Under `--max-kl`, which `max_error` then holds, it is `error`."""
    top_token_agreement: float | None
    bits_per_weight: float | None
    by_token: bool
    """Whether the times are those of a decoder's token."""
    by_layer: tuple[LayerSummary, ...] = field(repr=False)
    variants: tuple[VariantSummary, ...] = field(repr=False)


class PrecisionState:
    """Follows one run's lines."""

    def __init__(self) -> None:
        self.layers: LayerList | None = None
        self.sensitivities: list[Sensitivity] = []
        self.variants: list[Variant] = []
        self.savings_s: dict[tuple[str, str], float] = {}
        """By layer and format."""
        self.has_final_times = False
        self.choice: PrecisionChoice | None = None

    @property
    def power(self) -> int:
        """The power of layers' errors that adds up: a norm's square, or a divergence itself."""
        return 1 if self.layers and self.layers.kl else 2

    def add(self, event: object) -> None:
        if isinstance(event, LayerList):
            self.layers = event
        elif isinstance(event, Sensitivity):
            self.sensitivities.append(event)
        elif isinstance(event, Variant):
            self.variants.append(event)
        elif isinstance(event, VariantTimes):
            self._add_times(event)
        elif isinstance(event, PrecisionChoice):
            self.choice = event

    def _add_times(self, event: VariantTimes) -> None:
        for timed in event.variants:
            times = {"times_s": timed.times_s, "float32_times_s": event.float32_times_s}
            self.variants = [
                replace(variant, **times) if variant.formats == timed.formats else variant
                for variant in self.variants
            ]
            for layer, saving_s in timed.savings_s.items():
                self.savings_s[layer, timed.formats.get(layer, FLOAT32)] = saving_s
        self.has_final_times |= event.final

    def variant(self, formats: Formats) -> Variant | None:
        return next((variant for variant in self.variants if variant.formats == formats), None)

    def fastest_within(self, max_error: float) -> Formats:
        """Float32, unless a variant is within the error and faster by more than the noise."""
        good = (
            variant
            for variant in self.variants
            if variant.bound <= max_error and beats(variant.times_s, variant.float32_times_s)
        )
        best = max(good, key=self._merit, default=None)
        return best.formats if best else {}

    def _merit(self, variant: Variant) -> float:
        """A decoder's variants differ by less than a machine drifts between their timings.

        Its layers' savings were all timed in turn with each other, so their sum ranks them better.
        """
        if self.layers and self.layers.contexts and self.savings_s:
            return sum(self.savings_s.get(pair, 0.0) for pair in variant.formats.items())
        return variant.speedup or 0.0

    def chosen(self, max_error: float) -> Formats:
        """For a run that was stopped before it chose, the best so far."""
        if self.choice:
            return self.choice.formats
        return {} if self.layers and self.layers.by_score else self.fastest_within(max_error)

    def layer_errors(self) -> dict[tuple[str, str], float]:
        """By layer and format. A group's is shared out evenly."""
        root = 1 / self.power
        return {
            (layer, probe.format): (
                math.inf if probe.error is None else probe.error / len(probe.layers) ** root
            )
            for probe in self.sensitivities
            for layer in probe.layers
        }

    def summary(self, max_error: float, kl: bool = False) -> PrecisionSummary:
        formats, errors = self.chosen(max_error), self.layer_errors()
        layers = self._every_layer(formats)
        times_s = [time_s for variant in self.variants for time_s in variant.float32_times_s]
        float32_s = median(times_s) if times_s else None
        chosen = self.variant(formats)
        error = (chosen and chosen.held_out_error) or 0.0
        return PrecisionSummary(
            max_error=max_error,
            error=error,
            speedup=(chosen and chosen.speedup) or 1.0,
            layers=_counted(layers),
            finished=self.choice is not None,
            reason=None if formats else self._why_float32(max_error),
            float32_s=float32_s,
            limit=chosen.bound if chosen and chosen.bound < math.inf else 0.0,
            worst_error=chosen.worst_error if chosen else None,
            worst_sample=chosen.worst_sample if chosen else None,
            samples=chosen.samples if chosen else None,
            sizes=(self.layers and self.layers.sizes) or (),
            kl=error if kl else None,
            top_token_agreement=chosen.top_agreement if chosen else (1.0 if kl else None),
            bits_per_weight=chosen.bits_per_weight if chosen else None,
            by_token=bool(self.layers and self.layers.contexts),
            by_layer=tuple(
                LayerSummary(*pair, errors.get(pair), self.savings_s.get(pair))
                for pair in layers.items()
            ),
            variants=tuple(
                # Each was timed beside float32, through which the machine's drift cancels.
                VariantSummary(
                    variant.held_out_error,
                    variant.bound if variant.bound < math.inf else None,
                    float32_s / variant.speedup,
                    variant.speedup,
                    _counted(self._every_layer(variant.formats)),
                    variant is chosen,
                    variant.top_agreement,
                    variant.bits_per_weight,
                )
                for variant in self.variants
                if variant.held_out_error is not None and variant.speedup and float32_s
            ),
        )

    def _every_layer(self, formats: Formats) -> Formats:
        return dict.fromkeys(self.layers.formats if self.layers else (), FLOAT32) | formats

    def _why_float32(self, max_error: float) -> str:
        if self.choice is None:
            return "the run ended before it had chosen"
        if not self.variants:
            return "no layer has a faster format on this target"
        if self.layers and self.layers.by_score and self.fastest_within(max_error):
            return "no faster choice was shown to keep the score"
        faster = (variant for variant in self.variants if (variant.speedup or 0.0) > 1)
        if needs := [
            (variant.samples_needed, variant.samples)
            for variant in faster
            if variant.samples_needed
        ]:
            needed, given = min(needs)
            return f"{given} samples cannot show so small an error, and about {needed} would"
        if any(variant.bound <= max_error for variant in self.variants):
            return "no choice within the error is faster"
        return "no choice is within the error"


def _counted(formats: Formats) -> dict[str, int]:
    return dict(Counter(formats.values()).most_common())
