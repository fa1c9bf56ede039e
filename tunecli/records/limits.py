"""The limits that a run's options set."""

from dataclasses import dataclass

from tunecli.records.effort import Effort
from tunecli.records.types import Options

DEFAULT_SECONDS, DECODER_SECONDS = 180.0, 480.0
DEFAULT_PATIENCE = 64


@dataclass(frozen=True)
class Limits:
    """Totals for the whole run. None is no limit."""

    trials: int | None
    seconds: float | None
    patience: int | None

    @classmethod
    def of(cls, options: Options) -> "Limits":
        if options.trials is None and options.time_budget_s is None:
            seconds = DECODER_SECONDS if options.text and options.kl else DEFAULT_SECONDS
            return cls(None, seconds, options.early_stopping or DEFAULT_PATIENCE)
        return cls(options.trials, options.time_budget_s, options.early_stopping)

    def per_task(self, tasks: int) -> Effort:
        return Effort(
            trials_per_task=None if self.trials is None else self.trials / tasks,
            seconds_per_task=None if self.seconds is None else self.seconds / tasks,
            patience=self.patience,
        )
