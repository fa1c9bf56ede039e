"""The section on what mattered to a user's kernel."""

from collections.abc import Sequence

from markupsafe import Markup

from tunecli.reports.html.charts import bar
from tunecli.reports.html.markup import row, section, table, tag
from tunecli.reports.importance import EXPLANATION, Influence
from tunecli.reports.units import counted, format_ratio, format_share

_MOST_BARS = 24


def importance_section(influences: Sequence[Influence]) -> Markup:
    longest = max(influence.spread for influence in influences)
    rows = (
        row(
            tag("span", influence.parameter, class_="name"),
            bar(influence.importance, format_share(influence.importance), "share"),
            format_ratio(influence.spread),
        )
        for influence in influences
    )
    return section(
        "What mattered",
        EXPLANATION,
        table(("Parameter", "Importance", "Worst value over best"), rows),
        tag("div", (_effects(influence, longest) for influence in influences), class_="effects"),
    )


def _effects(influence: Influence, longest: float) -> Markup:
    """All parameters' bars have one scale. Of many values, the most tried are shown."""
    shown = sorted(influence.effects, key=lambda effect: -effect.trials)[:_MOST_BARS]
    rows = (
        row(
            str(effect.value),
            counted(effect.trials, "trial"),
            bar(
                effect.time_ratio / longest,
                format_ratio(effect.time_ratio),
                "tuned" if effect.time_ratio == 1 else "default",
            ),
        )
        for effect in influence.effects
        if effect in shown
    )
    return table((influence.parameter, "", "Effect on time"), rows)
