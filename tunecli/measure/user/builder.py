"""The worker that builds a user's kernel."""

import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path

from tunecli.measure.protocol import MeasureOptions
from tunecli.measure.stages import StageBoard
from tunecli.measure.user.scratch import ARCHIVE
from tunecli.ops.task import Task
from tunecli.records.user_workload import Archive
from tunecli.schedules.backend import Binary
from tunecli.schedules.template import Config
from tunecli.schedules.user.c_build import CBuilder
from tunecli.schedules.user.cuda_build import CudaBuilder
from tunecli.targets.target import CpuTarget, Target

BUILD_TIMEOUT_S = 60.0


class UserBuilder:
    """It builds from a copy of the sources, so an edit during the run changes no trial."""

    def __init__(
        self,
        board: StageBoard,
        target: Target,
        options: MeasureOptions,
        folder: Path,
        default: Config,
    ) -> None:
        self._board, self._limit_s = board, options.build_timeout_s or BUILD_TIMEOUT_S
        self._default, self._kept = default, folder / "default"
        self._build = _compiler(Archive(folder / ARCHIVE), target, folder)

    def build(self, task: Task, config: Config) -> Binary:
        """The default is built once for all workers, as every new runner needs it for a judge."""
        self._board.enter("compile", self._limit_s)
        if config != self._default:
            return self._build(config)
        if not self._kept.exists():
            draft = self._kept.with_suffix(f".{os.getpid()}")
            draft.write_bytes(pickle.dumps(self._build(config)))
            draft.replace(self._kept)
        binary: Binary = pickle.loads(self._kept.read_bytes())
        return binary


def _compiler(archive: Archive, target: Target, folder: Path) -> Callable[[Config], Binary]:
    task = archive.manifest.task
    if task.language == "python":
        return lambda config: Binary(b"", tuple(task.values_of(config).items()))
    source = archive.unpack_files(Path(tempfile.mkdtemp(dir=folder)))
    if isinstance(target, CpuTarget):
        return CBuilder(task, source, target).build
    scalars = {
        place: archive.array(f"arguments/{place}", argument)
        for place, argument in enumerate(task.arguments)
        if argument.kind == "scalar"
    }
    return CudaBuilder(task, source, target, scalars).build
