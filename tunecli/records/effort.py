"""How thoroughly a task was searched."""

from msgspec import Struct


class Effort(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a search spent on one task, or, for a run that is starting, what it is allowed."""

    trials_per_task: float | None = None
    seconds_per_task: float | None = None
    """A finished run's budget over its tasks. Both are None for an unfinished one."""
    patience: int | None = None
    """The trials without a gain after which the task converged."""
    exhausted: bool = False

    def covers(self, asked: "Effort") -> bool:
        """Whether a run with the asked limits would stop no later than this search did."""
        converged = self.patience is not None and self.patience >= (asked.patience or 0)
        return (
            self.exhausted
            or converged
            or _reaches(self.trials_per_task, asked.trials_per_task)
            or _reaches(self.seconds_per_task, asked.seconds_per_task)
        )

    def merged(self, other: "Effort") -> "Effort":
        return Effort(
            trials_per_task=max(self.trials_per_task or 0, other.trials_per_task or 0) or None,
            seconds_per_task=max(self.seconds_per_task or 0, other.seconds_per_task or 0) or None,
            patience=max(self.patience or 0, other.patience or 0) or None,
            exhausted=self.exhausted or other.exhausted,
        )


def _reaches(spent: float | None, limit: float | None) -> bool:
    return spent is not None and limit is not None and spent >= limit
