"""The sections on the search: best-so-far curves and the cost model's ranking."""

import math
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from tunecli.records.summary import TaskSummary, TuningSummary, plausible_time
from tunecli.reports.html.charts import Axis, Plot, Point, legend
from tunecli.reports.html.markup import section, tag
from tunecli.reports.progress import Progress, TaskProgress
from tunecli.reports.units import counted, format_time

_MOST_CURVES = 60
_MOST_DOTS = 3000
_SLOWEST_SHOWN = 8
"""Times the best. Slower trials sit on the top edge, which leaves room for those that matter."""


def curves_section(
    summary: TuningSummary, tasks: Sequence[TaskSummary], progress: Progress
) -> Markup:
    curved = [task for task in tasks if task.trials > 1 and progress.tasks[task.name].improvements]
    if not curved:
        return section("Best so far", "No task has two trials and a time, so there is no curve.")
    explanation = (
        "The fastest time after each trial. These are first timings; the table above gives the "
        "finalists' second timing where there was one."
    )
    if len(curved) > _MOST_CURVES:
        explanation += f" The first {_MOST_CURVES} of {len(curved):,} tasks are shown."
    keys = [("tuned", "best so far"), ("trial", "a trial"), ("default", "where it started")]
    figures = (_curve(task, progress.tasks[task.name]) for task in curved[:_MOST_CURVES])
    return section(
        "Best so far",
        explanation,
        legend(keys + [("failed", "a failed trial")] * bool(summary.counts.failed)),
        _estimate_curve(summary, progress),
        tag("div", figures, class_="multiples"),
    )


def _estimate_curve(summary: TuningSummary, progress: Progress) -> Markup | None:
    points = [point for point in progress.estimates if plausible_time(point[1])]
    if summary.estimated_s is None or len(summary.tasks) < 2 or not points:
        return None
    first_s, last_s = points[0][1], points[-1][1]
    margin = max(0.1 * (first_s - last_s), 0.02 * last_s)
    times = Axis(max(0.0, last_s - margin), first_s + margin, format_time)
    plot = Plot(_trial_axis(summary.counts.total), times, "trials of the whole run", 1100, 240)
    caption = tag("figcaption", "All tasks, weighted and summed (an estimate)")
    picture = plot.svg("The estimate after each trial", plot.level(first_s), plot.steps(points))
    return tag("figure", caption, tag("div", picture, class_="scroll"), class_="whole")


def _curve(task: TaskSummary, progress: TaskProgress) -> Markup:
    first_s, best_s = progress.improvements[0][1], progress.improvements[-1][1]
    slowest_s = min(float(np.nanmax(progress.times_s)), _SLOWEST_SHOWN * best_s)
    times = Axis(best_s / 1.08, max(slowest_s, first_s) * 1.08, format_time, logarithmic=True)
    plot = Plot(_trial_axis(task.trials), times, "trials", 340, 190)
    stride = math.ceil(task.trials / _MOST_DOTS)
    trials = [(index + 1, progress.times_s[index]) for index in range(0, task.trials, stride)]
    picture = plot.svg(
        f"The best time after each trial of {task.name}",
        plot.level(first_s),
        plot.dots(point for point in trials if not math.isnan(point[1])),
        plot.dots(((x, times.high) for x, y in trials if math.isnan(y)), "dots failures"),
        plot.steps(progress.improvements),
    )
    return tag("figure", tag("figcaption", task.name, class_="name"), picture)


def _trial_axis(trials: int) -> Axis:
    return Axis(0, max(trials, 5), lambda count: f"{count:,.0f}")


def ranking_section(progress: Progress) -> Markup:
    ranking = progress.ranking()
    if ranking is None:
        return section(
            "Cost model",
            "No task has enough predictions to judge a ranking. The xgb tuner makes them once it "
            "has trials to learn from.",
        )
    correlation, trials = ranking
    points = _relative_forecasts(progress)
    low = min(0.9, max(0.2, min(x for x, _ in points)))
    high = min(float(_SLOWEST_SHOWN), max(1.5, *map(max, points)))
    axis = Axis(low, high, lambda value: f"{value:.3g}x", logarithmic=True)
    plot = Plot(axis, axis, "predicted time, over the task's best", 460, 340)
    picture = plot.svg(
        "Measured against predicted times",
        plot.line([(low, low), (high, high)], "reference"),
        plot.dots(points),
    )
    verdict = (
        tag("p", f"{correlation:.2f}", class_="figure"),
        tag("p", f"Spearman's rank correlation within tasks, over {counted(trials, 'trial')}."),
        tag(
            "p",
            "1 is a perfect order and 0 is chance. Each prediction was made before its trial. The "
            "search mostly tries configs that it expects to be fast, and those are the hardest "
            "to tell apart, so a good model can score well under 1 here.",
            class_="note",
        ),
    )
    figure = tag("figure", tag("figcaption", "Measured time, over the task's best"), picture)
    return section("Cost model", "", tag("div", figure, tag("div", verdict), class_="pair"))


def _relative_forecasts(progress: Progress) -> list[Point]:
    points = [
        np.column_stack(task.forecasts()) / task.improvements[-1][1]
        for task in progress.tasks.values()
        if task.improvements
    ]
    every = np.concatenate(points)
    return [(x, y) for x, y in every[:: math.ceil(len(every) / _MOST_DOTS)].tolist()]
