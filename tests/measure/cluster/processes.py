"""A real Dask scheduler and workers, which listen on 127.0.0.1 only."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.measure.faults import eventually

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder, protocol="tcp", environment=None):
        self.folder, self.protocol, self.processes = folder, protocol, {}
        self._environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **(environment or {})}

    def __enter__(self):
        file = self.folder / "scheduler.json"
        self._start("scheduler", "scheduler", "--port", "0", "--scheduler-file", str(file))
        try:
            eventually(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        except BaseException:
            self.__exit__()
            raise
        self.address = json.loads(file.read_text())["address"]
        return self

    def __exit__(self, *error):
        for name in list(self.processes):
            self.kill(name)

    def add_workers(self, *names, environment=None):
        for name in names:
            options = ["--name", name, "--no-nanny", "--local-directory", str(self.folder)]
            self._start(name, "worker", self.address, *options, environment=environment)
        for name in names:
            eventually(lambda name=name: "Registered to" in (self.folder / name).read_text())

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def children(self, name):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.processes[name].pid).children()
        return []

    def listening_hosts(self):
        processes = [psutil.Process(process.pid) for process in self.processes.values()]
        return {one.laddr.ip for process in processes for one in process.net_connections()}

    def _start(self, name, *arguments, environment=None):
        with open(self.folder / name, "w") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments, *LOOPBACK, "--protocol", self.protocol],
                env={**self._environment, **(environment or {})},
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
