"""What the terminal and the HTML page both say of a run's precision. None of it is escaped yet."""

from collections import Counter
from collections.abc import Iterator, Mapping

from tunecli.records.precision import PrecisionSummary, Variant, sizes_text
from tunecli.reports.units import ABSENT, counted, format_error, format_ratio, format_time

LAYER_HEADERS = ("format", "error alone", "saving")
VARIANT_HEADERS = ("error", "at most", "latency", "speed-up", "")


def precision_lines(precision: PrecisionSummary) -> Iterator[tuple[str, str]]:
    """Labelled sentences on the choice, its error, and where that was measured."""
    allowed = format_error(precision.max_error)
    if precision.reason:
        yield "Precision", f"float32, as {precision.reason} (--max-error {allowed})"
        return
    error = f"{format_error(precision.error)} on samples kept aside"
    if precision.samples:
        error += f", and at most {format_error(precision.limit)} with 95% confidence"
    yield "Error", f"{error} ({allowed} allowed)"
    if precision.samples:
        worst = f"{format_error(precision.worst_error)} on {precision.worst_sample}"
        yield "Worst sample", f"{worst}, of {counted(precision.samples, 'sample')}"
    if precision.sizes:
        yield "Measured at", f"{sizes_text(precision.sizes)}; other sizes run in float32"
    chosen = f"{formats_text(precision.layers)}: {format_ratio(precision.speedup)} float32"
    yield "Precision", chosen if precision.finished else f"{chosen}; the best so far"


def variant_text(variant: Variant) -> str:
    lowered = formats_text(Counter(variant.formats.values()))
    if variant.speedup is None:
        return f"{lowered}: failed"
    error = variant.held_out_error
    measured = "no finite error" if error is None else f"error {format_error(error)}"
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
        yield layer.name, (layer.format, format_error(layer.error), saving)


def variant_cells(precision: PrecisionSummary) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each choice that was measured, by rising error, with its figures under `VARIANT_HEADERS`."""
    for variant in sorted(precision.variants, key=lambda variant: variant.error):
        errors = format_error(variant.error), format_error(variant.limit)
        times = format_time(variant.latency_s), format_ratio(variant.speedup)
        yield formats_text(variant.layers), (*errors, *times, "chosen" if variant.chosen else "")
