"""A build hook that puts the checkout's commit in the wheel, for `tunecli describe`."""

import subprocess
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class RecordCommit(BuildHookInterface):
    def initialize(self, version, build_data):
        self._folder = tempfile.TemporaryDirectory()
        if not (Path(self.root) / ".git").exists():
            return
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        try:
            commit = subprocess.run(command, cwd=self.root, capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            return
        path = Path(self._folder.name) / "commit"
        path.write_bytes(commit)
        build_data["extra_metadata"][str(path)] = "commit"

    def finalize(self, version, build_data, artifact_path):
        self._folder.cleanup()
