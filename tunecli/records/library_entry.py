"""A library entry: one task's best config on one target, and how thoroughly it was sought."""

from collections.abc import Collection
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from tunecli.records.effort import Effort
from tunecli.records.types import StoredConfig

LIBRARY_VERSION = 1


class Entry(Struct, frozen=True, kw_only=True):
    """The fields are in the order that makes a sorted file readable."""

    format_version: int = LIBRARY_VERSION
    task: str
    templates: dict[str, int] = field(default_factory=dict)
    """The version of each template that was searched."""
    config: StoredConfig
    best_s: float
    default_s: float | None = None
    retimed: bool = False
    trials: int = 0
    effort: Effort = field(default_factory=Effort)
    sizes: dict[str, int] = field(default_factory=dict)
    """The named axes as they were when it was timed, by which an open task can find it."""
    target: str
    hardware: dict[str, Any]
    definition: dict[str, Any]

    @property
    def slot(self) -> tuple[str, tuple[tuple[str, int], ...]]:
        """A target has one entry a slot.

        Searches of different templates stay apart, so a plugin's winner never displaces the
        entry that a run without the plugin needs.
        """
        return self.task, tuple(sorted(self.templates.items()))

    def beats(self, other: "Entry") -> bool:
        if self.retimed != other.retimed:
            return self.retimed
        # Two runs met the machine in different moods, and each one's default shows which.
        if self.default_s and other.default_s:
            mine, theirs = self.best_s / self.default_s, other.best_s / other.default_s
            if mine != theirs:
                return mine < theirs
        return self.best_s < other.best_s

    def merged(self, new: "Entry", outranked: Collection[StoredConfig] = ()) -> "Entry":
        """The better config with the greater effort. `new` has beaten `outranked` side by side."""
        if new.config == self.config:
            best = new if new.retimed and not self.retimed else self
        else:
            best = new if self.config in outranked or new.beats(self) else self
        return replace(
            best,
            sizes=best.sizes or new.sizes,
            trials=max(self.trials, new.trials),
            effort=self.effort.merged(new.effort),
        )
