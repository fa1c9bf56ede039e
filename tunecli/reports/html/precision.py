"""The section on precision: error against latency for each choice, and the layers' formats."""

from markupsafe import Markup

from tunecli.records.precision import PrecisionSummary
from tunecli.reports.html.charts import Axis, Plot, legend
from tunecli.reports.html.markup import Content, row, section, table, tag
from tunecli.reports.precision import (
    LAYER_HEADERS,
    VARIANT_HEADERS,
    layer_cells,
    variant_cells,
)
from tunecli.reports.units import format_error, format_time

_LEAST_ERROR, _MOST_ERROR = 1e-6, 1e3
"""Those beyond sit on the plot's edges."""


def precision_section(precision: PrecisionSummary) -> Markup:
    layers = [
        row(tag("span", name, class_="name"), *cells) for name, cells in layer_cells(precision)
    ]
    note = (
        "A layer's error is the model's with only that layer lowered. Its saving is over float32, "
        "conversions included."
    )
    return section(
        "Precision",
        "Each choice of formats that was measured on the whole model.",
        _choices(precision),
        layers
        and (
            tag("p", note, class_="note"),
            table(("Layer", *map(str.capitalize, LAYER_HEADERS)), layers),
        ),
    )


def _choices(precision: PrecisionSummary) -> Content:
    variants, float32_s = precision.variants, precision.float32_s
    if not variants or not float32_s:
        return None
    errors = [precision.max_error, *(one.error for one in variants)]
    errors = [min(max(error, _LEAST_ERROR), _MOST_ERROR) for error in errors]
    slowest_s = max(float32_s, *(one.latency_s for one in variants))
    plot = Plot(
        Axis(min(errors) / 2, max(errors) * 2, format_error, logarithmic=True),
        Axis(0, 1.1 * slowest_s, format_time),
        "error on samples kept aside",
        520,
        320,
    )
    picture = plot.svg(
        "Error against latency for every choice that was measured",
        plot.level(float32_s),
        plot.line([(precision.max_error, 0), (precision.max_error, plot.y.high)], "limit"),
        plot.dots(((one.error, one.latency_s) for one in variants), "dots choices"),
        plot.dots(((one.error, one.latency_s) for one in variants if one.chosen), "dots chosen"),
    )
    keys = [("trial", "a choice"), ("speed", "chosen"), ("default", "float32")]
    figure = tag("figure", legend([*keys, ("failed", "--max-error")]), picture)
    rows = (row(name, *cells) for name, cells in variant_cells(precision))
    listed = table(("Layers", *map(str.capitalize, VARIANT_HEADERS)), rows)
    return tag("div", figure, tag("div", listed), class_="pair")
