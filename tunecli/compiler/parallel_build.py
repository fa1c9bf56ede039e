"""Compiles a model's kernels on all cores.

llvmlite lets one thread at a time into LLVM, so the other cores are used through child processes.
They only save time: whatever one fails to do is done in this process.
"""

import pickle
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from tunecli.targets.child_python import python_command, python_environment
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.cores import usable_cores
from tunecli.targets.target import CpuTarget

_MOST_CHILDREN = 7
_WORTH_CHILDREN = 400_000
"""Characters of IR. LLVM gets through these in about the time that a child takes to start."""


class ParallelBuild:
    """Add modules as they are rendered, then collect their objects. Close it afterwards."""

    def __init__(self, target: CpuTarget) -> None:
        self._target = target
        self._objects: list[bytes] = []
        self._waiting: list[tuple[str, Future[bytes | None] | None]] = []
        self._characters = 0
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        children = min(usable_cores() - 1, _MOST_CHILDREN)
        self._threads = ThreadPoolExecutor(children) if children else None

    def add(self, text: str) -> None:
        self._characters += len(text)
        future = None
        if self._threads is not None and self._characters > _WORTH_CHILDREN:
            future = self._threads.submit(self._compile_in_child, text)
        self._waiting.append((text, future))

    def objects(self) -> tuple[bytes, ...]:
        """One for every module so far, in order."""
        done: dict[int, bytes] = {}
        # The children work from the front of the queue, and this process from its back.
        for at, (text, future) in reversed(list(enumerate(self._waiting))):
            if future is None or future.cancel():
                done[at] = compile_object(self._target, text)
        for at, (text, future) in enumerate(self._waiting):
            code = done.get(at) or (future and future.result())
            self._objects.append(code or compile_object(self._target, text))
        self._waiting.clear()
        return tuple(self._objects)

    def close(self) -> None:
        threads, self._threads = self._threads, None
        if threads is not None:
            threads.shutdown(cancel_futures=True)
        for child in self._children.values():
            child.kill()
            with suppress(OSError), child:  # Closes the pipes and reaps it.
                pass
        self._children.clear()

    def _compile_in_child(self, text: str) -> bytes | None:
        thread = threading.get_ident()
        try:
            if thread not in self._children:
                self._children[thread] = subprocess.Popen(
                    python_command(__name__),
                    env=python_environment(),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
            child = self._children[thread]
            assert child.stdin is not None and child.stdout is not None
            child.stdin.write(pickle.dumps((self._target, text)))
            child.stdin.flush()
            return pickle.load(child.stdout)
        except Exception:  # Unpickling stray output can raise anything.
            # Its next answer could be taken for another module's.
            if thread in self._children:
                self._children[thread].kill()
                self._children[thread].wait()
            return None


def _serve() -> None:
    """A child's life, which ends when its parent's end of the pipe closes."""
    with suppress(EOFError):
        while True:
            target, text = pickle.load(sys.stdin.buffer)
            pickle.dump(compile_object(target, text), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
