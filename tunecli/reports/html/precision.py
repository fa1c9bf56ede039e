"""The section on precision: error against speed for each choice, and the layers' formats."""

from markupsafe import Markup

from tunecli.records.precision import PrecisionSummary, allowance_flag
from tunecli.reports.html.charts import Axis, Plot, legend
from tunecli.reports.html.markup import Content, row, section, table, tag
from tunecli.reports.precision import (
    LAYER_HEADERS,
    error_format,
    layer_cells,
    variant_cells,
    variant_headers,
)
from tunecli.reports.units import format_time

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
    kl, by_token = precision.kl is not None, precision.by_token

    def height(time_s: float) -> float:
        return 1 / time_s if by_token else time_s

    points = [(variant.error, height(variant.latency_s)) for variant in variants]
    chosen = [point for point, variant in zip(points, variants, strict=True) if variant.chosen]
    highest = max(height(float32_s), *(y for _, y in points))
    measure, speed = (
        "KL divergence" if kl else "Error",
        "tokens a second" if by_token else "latency",
    )
    plot = Plot(
        Axis(min(errors) / 2, max(errors) * 2, error_format(precision), logarithmic=True),
        Axis(0, 1.1 * highest, "{:,g}/s".format if by_token else format_time),
        f"{measure} on {'text' if by_token else 'samples'} kept aside",
        520,
        320,
    )
    picture = plot.svg(
        f"{measure} against {speed} for every choice that was measured",
        plot.level(height(float32_s)),
        plot.line([(precision.max_error, 0), (precision.max_error, plot.y.high)], "limit"),
        plot.dots(points, "dots choices"),
        plot.dots(chosen, "dots chosen"),
    )
    keys = [("trial", f"a choice's {speed}"), ("speed", "chosen"), ("default", "float32")]
    figure = tag("figure", legend([*keys, ("failed", allowance_flag(kl))]), picture)
    rows = (row(name, *cells) for name, cells in variant_cells(precision))
    headers = (header[:1].upper() + header[1:] for header in variant_headers(precision))
    return tag("div", figure, tag("div", table(("Layers", *headers), rows)), class_="pair")
