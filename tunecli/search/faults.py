"""Keeping an exception in a template, a strategy or a fit from ending the run."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tunecli.ops.task import Task
from tunecli.records.types import Failure
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.target import Target

FaultHandler: TypeAlias = Callable[[Failure, Task | None, Config | None], None]
SURVIVED = (Exception, SystemExit)
"""A plugin may even call `sys.exit`."""


def failure_from(stage: str, error: BaseException) -> Failure:
    message = f"{type(error).__name__}: {error}"
    return Failure(stage, message, "".join(traceback.format_exception(error)))


class GuardedTemplate(Template[Any, Any]):
    """A template whose exceptions are reported and then stand for "no" or "unknown"."""

    def __init__(self, template: Template[Any, Any], on_fault: FaultHandler) -> None:
        self.template = template
        self._on_fault = on_fault
        declared = Template.__annotations__
        vars(self).update({name: getattr(template, name) for name in declared})

    def supports(self, task: Task, target: Target) -> bool:
        try:
            if not self.template.supports(task, target):
                return False
            _check_knobs(self.knobs(task.typical, target))
        except SURVIVED as error:
            self._on_fault(failure_from("sample", error), task, None)
            return False
        return True

    def knobs(self, task: Task, target: Target) -> Knobs:
        return self.template.knobs(task, target)

    def emit(self, k: Any, task: Task, config: Config, target: Target) -> None:
        self.template.emit(k, task, config, target)

    def packers(self, task: Task, config: Config, target: Target) -> Mapping[str, Packer]:
        try:
            return self.template.packers(task, config, target)
        except SURVIVED as error:
            self._on_fault(failure_from("sample", error), task, config)
            return {}

    def rejects(self, task: Task, config: Config, target: Target) -> str | None:
        try:
            reason = self.template.rejects(task, config, target)
        except SURVIVED as error:
            failure = failure_from("sample", error)
            self._on_fault(failure, task, config)
            return f"{self.name} raised {type(error).__name__}"
        return None if reason is None else str(reason)

    def features(self, task: Task, config: Config, target: Target) -> Features:
        try:
            features = self.template.features(task, config, target)
            return Features(*map(float, vars(features).values()))
        except SURVIVED as error:
            self._on_fault(failure_from("features", error), task, config)
            return Features()

    def migrate(self, config: Config) -> Config | None:
        try:
            return self.template.migrate(config)
        except SURVIVED as error:
            self._on_fault(failure_from("migrate", error), None, config)
            return None


def _check_knobs(knobs: Knobs) -> None:
    """A config has to come back from the log as it went in."""
    for name, choices in knobs.items():
        if name in ("template", "version"):
            raise ValueError(f"a knob cannot be named {name!r}")
        for choice in choices:
            if type(choice) not in (bool, int, str):
                raise TypeError(f"knob {name!r} has {choice!r}; choices are bool, int or str")
