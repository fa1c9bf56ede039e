"""What every worker is told, and the two simple kinds of worker."""

import math
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunecli.measure.protocol import MeasureOptions
from tunecli.measure.stages import StageBoard, Timeouts
from tunecli.ops.task import Task
from tunecli.schedules.backend import Binary, backend_for
from tunecli.schedules.plugins import Plugin, install_plugins
from tunecli.schedules.template import Config
from tunecli.targets.cpu.compile import initialise_llvm
from tunecli.targets.target import Target


@dataclass(frozen=True)
class Setup:
    target: Target
    options: MeasureOptions
    plugins: tuple[Plugin, ...]

    @property
    def emulated(self) -> bool:
        return self.target.has_emulator and not self.options.timed

    def timeouts(self, task: Task) -> Timeouts:
        return Timeouts.of(task.typical, self.options, self.emulated)


class Builder:
    """Turns configs into binaries. It needs no device."""

    def __init__(self, board: StageBoard, setup: Setup) -> None:
        self._board, self._setup = board, setup
        self._backends = [backend_for(setup.target)]
        """The last one's code is run. That the PTX builds is part of an emulated check."""
        if setup.emulated:
            emulator = pkgutil.resolve_name("tunecli.schedules.cuda.backend:EmulatorBackend")
            self._backends.append(emulator(setup.target))
        install_plugins(setup.plugins)
        initialise_llvm()

    def build(self, task: Task, config: Config) -> Binary:
        self._board.enter("schedule", self._setup.timeouts(task).build_s)
        modules = {backend: backend.render(task, config) for backend in self._backends}
        self._board.move_on("compile")
        binaries = [
            Binary(backend.compile(module.text), module.launch)
            for backend, module in modules.items()
        ]
        return binaries[-1]


class Caller:
    """Runs a function of a higher layer where a crash or a hang cannot take the run with it."""

    held_bytes = sys.maxsize
    """What it keeps between calls is the function's own affair, and never a leak."""

    def __init__(self, board: StageBoard, setup: Setup) -> None:
        self._board = board
        install_plugins(setup.plugins)

    def call(self, function: str, arguments: Sequence[Any]) -> Any:
        self._board.enter("call", math.inf)
        return pkgutil.resolve_name(function)(*arguments)
