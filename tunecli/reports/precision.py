"""What the terminal and the HTML page both say of a run's precision. None of it is escaped yet."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from tunecli.records.precision import PrecisionSummary, Variant, allowance_flag, sizes_text
from tunecli.reports.units import (
    ABSENT,
    counted,
    format_divergence,
    format_error,
    format_ratio,
    format_time,
)

LAYER_HEADERS = ("format", "error alone", "saving")


def error_format(precision: PrecisionSummary) -> Callable[[float | None], str]:
    return format_error if precision.kl is None else format_divergence


def precision_lines(precision: PrecisionSummary) -> Iterator[tuple[str, str]]:
    """Labelled sentences on the choice, its error, and where that was measured."""
    spell, kl = error_format(precision), precision.kl is not None
    allowed = spell(precision.max_error)
    if precision.reason:
        yield "Precision", f"float32, as {precision.reason} ({allowance_flag(kl)} {allowed})"
        return
    error = f"{spell(precision.error)} on {'text' if precision.by_token else 'samples'} kept aside"
    if precision.samples:
        error += f", and at most {spell(precision.limit)} with 95% confidence"
    yield "KL divergence" if kl else "Error", f"{error} ({allowed} allowed)"
    if (agreement := precision.top_token_agreement) is not None:
        yield "Same top token" if precision.by_token else "Same top class", f"{agreement:.1%}"
    if precision.samples:
        worst = f"{spell(precision.worst_error)} on {precision.worst_sample}"
        yield "Worst sample", f"{worst}, of {counted(precision.samples, 'sample')}"
    if precision.sizes:
        yield "Measured at", f"{sizes_text(precision.sizes)}; other sizes run in float32"
    chosen = f"{formats_text(precision.layers)}: {format_ratio(precision.speedup)} float32"
    if kl and precision.bits_per_weight:
        chosen += f", at {precision.bits_per_weight:.2f} bits a weight"
    yield "Precision", chosen if precision.finished else f"{chosen}; the best so far"


def variant_text(variant: Variant, kl: bool) -> str:
    lowered = formats_text(Counter(variant.formats.values()))
    if variant.speedup is None:
        return f"{lowered}: failed"
    if (error := variant.held_out_error) is None:
        measured = "no finite error"
    else:
        measured = f"KL {format_divergence(error)}" if kl else f"error {format_error(error)}"
    if variant.samples_needed:
        measured += f", which would take about {variant.samples_needed:,} samples to show"
    return f"{lowered}: {format_ratio(variant.speedup)} float32, {measured}"


def formats_text(layers: Mapping[str, int]) -> str:
    """`12 int8, 24 int16`."""
    return ", ".join(f"{count:,} {name}" for name, count in layers.items())


def layer_cells(precision: PrecisionSummary) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each layer, with its figures under `LAYER_HEADERS`."""
    for layer in precision.by_layer:
        saving_s = layer.saving_s
        saving = ABSENT if saving_s is None else "-" * (saving_s < 0) + format_time(abs(saving_s))
        yield layer.name, (layer.format, error_format(precision)(layer.error), saving)


def variant_headers(precision: PrecisionSummary) -> tuple[str, ...]:
    speed = "tokens/s" if precision.by_token else "latency"
    return "error" if precision.kl is None else "KL", "at most", speed, "speed-up", ""


def variant_cells(precision: PrecisionSummary) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each choice that was measured, by rising error, with its figures under `variant_headers`."""
    for variant in sorted(precision.variants, key=lambda variant: variant.error):
        errors, time_s = (
            map(error_format(precision), (variant.error, variant.limit)),
            variant.latency_s,
        )
        speed = f"{1 / time_s:,.1f}" if precision.by_token else format_time(time_s)
        times = speed, format_ratio(variant.speedup)
        yield formats_text(variant.layers), (*errors, *times, "chosen" if variant.chosen else "")
