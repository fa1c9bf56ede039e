"""The configs of an open task that read one packing of its weights."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tunecli.ops.task import Task
from tunecli.schedules.space import Family, Space
from tunecli.schedules.template import Config, Template
from tunecli.targets.target import Target


class SharedPacking(Space):
    """A model holds its weights once, so the kernels for every size must read the same packing."""

    def __init__(
        self, task: Task, target: Target, templates: Sequence[Template[Any, Any]], default: Config
    ) -> None:
        super().__init__(task, target, templates)
        self._own = Space(task, target, templates)
        self._default = default
        family = self.families.get(default["template"])
        if family and default.keys() > family.knobs.keys():
            # It was chosen for other sizes, whose knobs may have other choices.
            knobs = {
                name: choices if default[name] in choices else [*choices, default[name]]
                for name, choices in family.knobs.items()
            }
            self.families[default["template"]] = Family(family.template, knobs)
            self.size = sum(one.size for one in self.families.values())
        self._packers = self._packers_of(default) if default in self else None

    def rejects(self, config: Config) -> str | None:
        if config == self._default:
            return None
        if config not in self._own:
            return "it mixes in a choice that is meant for other sizes"
        if reason := super().rejects(config):
            return reason
        if self._packers is not None and self._packers_of(config) != self._packers:
            return "it packs the weights unlike the kernels for other sizes"
        return None

    @cached_property
    def defaults(self) -> tuple[Config, ...]:
        others = [one for one in super().defaults if one != self._default]
        return (self._default, *others) if self._default in self else tuple(others)

    @cached_property
    def _large(self) -> None:
        """Its sizes are no guess, and other calls get other kernels."""

    def _packers_of(self, config: Config) -> object:
        return self.template(config).packers(self.task, config, self.target)
