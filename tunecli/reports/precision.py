"""What the terminal and the HTML page both say of a run's precision. None of it is escaped yet."""

from collections import Counter
from collections.abc import Iterator, Mapping

from tunecli.records.precision import PrecisionSummary, Variant
from tunecli.reports.units import ABSENT, format_error, format_ratio, format_time

LAYER_HEADERS = ("format", "error alone", "saving")
VARIANT_HEADERS = ("error", "latency", "speed-up", "")


def precision_text(precision: PrecisionSummary) -> str:
    allowed = format_error(precision.max_error)
    if precision.reason:
        return f"float32, as {precision.reason} (--max-error {allowed})"
    return (
        f"{formats_text(precision.layers)}: {format_ratio(precision.speedup)} float32, with an "
        f"error of {format_error(precision.error)} on samples kept aside ({allowed} allowed)"
        + ("" if precision.finished else "; the best so far")
    )


def variant_text(variant: Variant) -> str:
    lowered = formats_text(Counter(variant.formats.values()))
    if variant.speedup is None:
        return f"{lowered}: failed"
    error = variant.held_out_error
    measured = "no finite error" if error is None else f"error {format_error(error)}"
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
    for one in sorted(precision.variants, key=lambda one: one.error):
        figures = format_error(one.error), format_time(one.latency_s), format_ratio(one.speedup)
        yield formats_text(one.layers), (*figures, "chosen" * one.chosen)
