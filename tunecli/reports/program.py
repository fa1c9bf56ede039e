"""What the terminal and the HTML page both say of a whole program. None of it is escaped yet."""

from collections.abc import Iterator

from tunecli.records.program import ProgramState, Scored
from tunecli.records.program_summary import ModelInProgram, ScoreSummary
from tunecli.records.summary import TuningSummary, ratio
from tunecli.reports import phrases
from tunecli.reports.precision import formats_text
from tunecli.reports.units import ABSENT, counted, format_error, format_ratio, format_share

MODEL_HEADERS = ("calls", "of the time", "precision", "error", "over ONNX Runtime")


def model_cells(summary: TuningSummary) -> Iterator[tuple[str, tuple[str, ...], list[str]]]:
    """Each model, with its figures under `MODEL_HEADERS`, and what else there is to say of it."""
    total_s = sum(model.seconds for model in summary.models)
    for model in summary.models:
        precision = model.summary and model.summary.precision
        lowered = precision if precision and not precision.reason else None
        cells = (
            f"{model.calls:,}" if model.calls else ABSENT,
            format_share(ratio(model.seconds, total_s)),
            formats_text(lowered.layers) if lowered else "as given",
            format_error(lowered.error if lowered else None),
            format_ratio(model.speedup),
        )
        yield model.name, cells, [*filter(None, [_remark(model)])]


def _remark(model: ModelInProgram) -> str:
    if model.declined is not None:
        return f"stays on ONNX Runtime: {model.declined}"
    if model.stays_on_onnxruntime:
        return "stays on ONNX Runtime, which is faster"
    if model.summary is None:
        return "not tuned yet"
    if model.speedup is None:
        skipped = model.summary.model and model.summary.model.skipped
        return "not timed beside ONNX Runtime" + (f": {skipped}" if skipped else "")
    precision = model.summary.precision
    return (
        f"its precision is not lowered, as {precision.reason}"
        if precision and precision.reason
        else ""
    )


def program_totals(summary: TuningSummary) -> Iterator[tuple[str, str]]:
    """Labelled sentences on the program as a whole."""
    if speedup := summary.program_speedup:
        yield "Speed-up", f"{format_ratio(speedup)} over ONNX Runtime, in the models' calls"
    if summary.score:
        yield "Score", _score_text(summary.score)
    yield "Trials", phrases.trials_text(summary)
    yield "Status", phrases.status_text(summary)


def _score_text(score: ScoreSummary) -> str:
    chosen = "no lower precision is taken" if score.chosen is None else f"{score.chosen:g} tuned"
    return (
        f"{score.as_given or 0:g} as given, {chosen} "
        f"(a drop of {score.max_drop or 0:g} allowed; {counted(score.runs, 'run')})"
    )


def scored_text(scored: Scored, state: ProgramState, max_drop: float | None) -> str:
    if scored.choices is None:
        return f"score {scored.score or 0:g} with the models as given"
    if scored.score is None:
        return "no score with a faster choice"
    verdict = "within the drop" if state.keeps(scored, max_drop) else "too low"
    return f"score {scored.score:g} with a faster choice: {verdict}"
