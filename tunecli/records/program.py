"""The lines of a run that tunes a whole program, and what follows from them.

Such a run has no tasks. Each of its models has a run of its own in the same log, a *member*.
"""

from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

_SLACK = 1e-9
"""A drop of exactly the allowed size must pass, however the subtraction rounds."""

_Index: TypeAlias = Annotated[int, Meta(ge=0)]
Choices: TypeAlias = tuple[_Index | None, ...]
"""For each model an index into its variants, or None for its own precision."""


class ProgramModel(Struct, frozen=True, kw_only=True):
    name: str
    path: str
    sha256: str | None
    samples: str | None
    calls: int = 0
    seconds: Annotated[float, Meta(ge=0, le=1e12)] = 0.0
    """Of all its recorded calls, on ONNX Runtime."""
    threads: int | None = None
    """Those that the program gave its session."""


class Scored(Struct, frozen=True, kw_only=True, tag="score"):
    """One run of the `--score` command."""

    choices: Choices | None
    """None for the models as given, on ONNX Runtime."""
    score: float | None
    """None where the command failed."""
    called: tuple[_Index, ...] = ()
    """For the models as given, those that the command calls."""
    run_s: float = 0.0
    elapsed_s: float = 0.0


class ModelEnd(Struct, frozen=True, kw_only=True, tag="model_end"):
    """A model has had its share of the budget."""

    model: _Index
    declined: str | None = None
    """Why tunecli cannot take it."""
    elapsed_s: float = 0.0


ProgramEvent: TypeAlias = Scored | ModelEnd


class ProgramState:
    """Follows one run's lines."""

    def __init__(self) -> None:
        self.as_given: Scored | None = None
        self.scores: dict[Choices, Scored] = {}
        self.declined: dict[int, str] = {}
        self.ended: set[int] = set()
        """The models that have had their share of the present budget."""

    def keeps(self, scored: Scored, max_drop: float | None) -> bool:
        own = self.as_given.score if self.as_given else None
        if scored.score is None or own is None:
            return False
        return own - scored.score <= (max_drop or 0.0) + _SLACK * abs(own)

    def add(self, event: object) -> None:
        if isinstance(event, Scored):
            if event.choices is None:
                self.as_given = event
            else:
                self.scores[event.choices] = event
        elif isinstance(event, ModelEnd):
            self.ended.add(event.model)
            if event.declined is not None:
                self.declined[event.model] = event.declined
