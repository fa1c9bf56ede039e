"""What a whole program's run achieved: its members' summaries, and its score."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING, Any

from msgspec import structs

from tunecli.records.program import ProgramState
from tunecli.records.trials import TrialList

if TYPE_CHECKING:
    from tunecli.records.summary import TuningSummary


@dataclass(frozen=True)
class ModelInProgram:
    name: str
    path: str
    calls: int
    seconds: float
    """Of all its recorded calls, on ONNX Runtime."""
    summary: TuningSummary | None
    """None where its run never began."""
    declined: str | None
    """Why tunecli cannot take it."""

    @property
    def speedup(self) -> float | None:
        """Over ONNX Runtime, measured."""
        model = self.summary and self.summary.model
        return model.onnxruntime_speedup if model else None

    @property
    def stays_on_onnxruntime(self) -> bool:
        return self.declined is not None or (self.speedup or 1.0) < 1

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "summary": self.summary and self.summary.to_json(),
            "speedup": self.speedup,
            "stays_on_onnxruntime": self.stays_on_onnxruntime,
        }


@dataclass(frozen=True)
class ScoreSummary:
    as_given: float | None
    """On ONNX Runtime."""
    chosen: float | None
    """None where no model's precision is lowered."""
    max_drop: float | None
    runs: int


def speedup_of(models: Sequence[ModelInProgram]) -> float | None:
    """Of the time in the models' calls, under `exec`. None unless each was timed or declined."""
    if not models or any(model.speedup is None and model.declined is None for model in models):
        return None
    before_s = [model.seconds or 1e-9 for model in models]
    pairs = zip(before_s, models, strict=True)
    return sum(before_s) / sum(time_s / max(model.speedup or 1.0, 1.0) for time_s, model in pairs)


def joined(
    program: TuningSummary, state: ProgramState, members: Sequence[TuningSummary]
) -> TuningSummary:
    """The program's own summary, with all its members' tasks and trials."""
    by_place = {member.run.options.member: member for member in members}
    models = tuple(
        ModelInProgram(
            model.name,
            model.path,
            model.calls,
            model.seconds,
            by_place.get(place),
            state.declined.get(place),
        )
        for place, model in enumerate(program.run.models)
    )
    trials, errors = TrialList(), TrialList()
    failures, profile_s = Counter[str](), Counter[str]()
    for member in members:
        earlier = len(trials)
        for own, whole in ((member.trials, trials), (member.errors, errors)):
            for trial in own:
                whole.append(structs.replace(trial, number=earlier + trial.number))
        failures.update(member.failures)
        profile_s.update(member.profile_s)
    counts = zip(*(astuple(summary.counts) for summary in (program, *members)), strict=True)
    only = members[0] if len(members) == len(models) == 1 else None
    return replace(
        program,
        elapsed_s=max(program.elapsed_s or 0.0, sum(member.elapsed_s or 0.0 for member in members)),
        counts=type(program.counts)(*map(sum, counts)),
        failures=dict(failures.most_common()),
        tasks=tuple(task for member in members for task in member.tasks),
        model=only.model if only else None,
        precision=only.precision if only else None,
        profile_s=dict(profile_s),
        trials=trials,
        errors=errors,
        other_errors=tuple(fault for member in members for fault in member.other_errors),
        run=structs.replace(
            program.run, tasks=tuple(task for member in members for task in member.run.tasks)
        ),
        models=models,
        score=_score(state, program.run.options.max_score_drop, models),
    )


def _score(
    state: ProgramState, max_drop: float | None, models: Sequence[ModelInProgram]
) -> ScoreSummary | None:
    if state.as_given is None:
        return None
    kept = [scored for scored in state.scores.values() if state.keeps(scored, max_drop)]
    precisions = (model.summary and model.summary.precision for model in models)
    is_lowered = any(precision and not precision.reason for precision in precisions)
    # The walk goes on only to faster choices, so its last success is the one that it took.
    chosen = kept[-1].score if kept and is_lowered else None
    return ScoreSummary(state.as_given.score, chosen, max_drop, 1 + len(state.scores))
