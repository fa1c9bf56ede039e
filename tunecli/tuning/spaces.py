"""Each task's space, over templates whose exceptions cannot end the run."""

from tunecli.configs.shared_packing import SharedPacking
from tunecli.ops.task import Task
from tunecli.schedules.registry import templates
from tunecli.schedules.space import Space
from tunecli.schedules.template import Config
from tunecli.search.faults import FaultHandler, GuardedTemplate
from tunecli.targets.target import Target


class Spaces:
    def __init__(self, target: Target, on_fault: FaultHandler) -> None:
        self._target = target
        self._templates = [GuardedTemplate(template, on_fault) for template in templates()]
        self._spaces: dict[Task, Space] = {}

    def __call__(self, task: Task) -> Space:
        if task not in self._spaces:
            self._spaces[task] = Space(task, self._target, self._templates)
        return self._spaces[task]

    def sized(self, task: Task, default: Config | None) -> Space:
        """For an open task at one band's sizes. `default` is what the untuned model runs."""
        if task.symbols and default:
            return SharedPacking(task, self._target, self._templates, default)
        return self(task)
