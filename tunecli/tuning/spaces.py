"""Each task's space, over templates whose exceptions cannot end the run."""

from tunecli.configs.shared_packing import SharedPacking
from tunecli.ops.task import Task
from tunecli.ops.user_kernel import UserKernel
from tunecli.records.user_workload import UserWorkload
from tunecli.schedules.registry import templates
from tunecli.schedules.space import Space
from tunecli.schedules.template import Config
from tunecli.schedules.user.space import RecordedSpace, UserSpace
from tunecli.search.faults import FaultHandler, GuardedTemplate
from tunecli.targets.target import Target


class Spaces:
    def __init__(
        self, target: Target, on_fault: FaultHandler, kernel: UserWorkload | None = None
    ) -> None:
        self._target, self._kernel = target, kernel
        self._templates = [GuardedTemplate(template, on_fault) for template in templates()]
        self._spaces: dict[Task, Space] = {}

    def __call__(self, task: Task) -> Space:
        if task not in self._spaces:
            self._spaces[task] = self._make(task)
        return self._spaces[task]

    def sized(self, task: Task, default: Config | None) -> Space:
        """For an open task at one band's sizes. `default` is what the untuned model runs."""
        if task.symbols and default:
            return SharedPacking(task, self._target, self._templates, default)
        return self(task)

    def _make(self, task: Task) -> Space:
        if not isinstance(task, UserKernel):
            return Space(task, self._target, self._templates)
        if self._kernel and self._kernel.recorded and task == self._kernel.task:
            times_s = {row: trial.time_s for row, trial in self._kernel.recorded.items()}
            return RecordedSpace(task, self._target, times_s)
        return UserSpace(task, self._target)
