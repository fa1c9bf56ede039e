"""The call of a user's Python function."""

import copy
import json
import linecache
import pickle
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tunecli.measure.user.answers import data_in
from tunecli.measure.user.arguments import Arguments
from tunecli.measure.user.calls import Call, Outcome
from tunecli.ops.tensors import is_tensor, tensor_over
from tunecli.records.user_workload import Archive
from tunecli.schedules.backend import Binary

_CONTAINERS = (list, tuple, dict, set, bytearray, np.ndarray)
"""Copied for each call. Any other object may be a model or a session that is slow to warm up."""
_SPOILT_BLOCKS = 4


class PythonHost:
    """`ordinal` is that of the GPU which the function uses, if any."""

    def __init__(self, archive: Archive, ordinal: int | None) -> None:
        sys.path += [folder for folder in archive.manifest.module_path if folder not in sys.path]
        for name, lines in json.loads(archive.read("sources")).items():
            # An entry without a date is kept, whatever has become of the file.
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        self._ordinal = ordinal
        self._function, self._objects, self.returns = pickle.loads(archive.read("function"))
        self._memory: _Memory | None = None
        self._results: list[tuple[int, Any]] = []
        """The bytes and the PyTorch device of each array that the function last returned."""

    def bind(self, binary: Binary, arguments: Arguments) -> Call:
        if self._memory is None or self._memory.arguments is not arguments:
            self._memory = _Memory(arguments, self._objects, self._ordinal)
        return _PythonCall(self._function, dict(binary.launch), self._memory, self._results)


class _Memory:
    """The arguments as the function takes them. Tensors on a GPU have their guards there too."""

    def __init__(
        self, arguments: Arguments, objects: Mapping[int, object], ordinal: int | None
    ) -> None:
        self.arguments, self._objects = arguments, objects
        self.wait: Callable[[], None] = lambda: None
        self._mirrors: list[tuple[Any, Any]] = []
        self._clean: list[tuple[Any, Any]] = []
        on_gpu = any(argument.device == "cuda" for argument in arguments.task.arguments)
        if on_gpu or (ordinal is not None and "torch" in sys.modules):
            import torch

            torch.cuda.set_device(ordinal)
            self.wait = torch.cuda.synchronize
        arguments.restore()
        self._arrays = {place: self._array(place) for place in arguments.buffers}

    def fresh(self) -> list[Any]:
        self.arguments.restore()
        for tensor, clean in self._clean:
            tensor.copy_(clean)
        self.wait()
        given = {
            place: copy.deepcopy(value) if isinstance(value, _CONTAINERS) else value
            for place, value in self._objects.items()
        }
        given |= self._arrays
        return [given[self.arguments.owner(at)] for at in range(len(self.arguments.task.arguments))]

    def download(self) -> None:
        for host, mirror in self._mirrors:
            host.copy_(mirror)

    def _array(self, place: int) -> Any:
        argument, buffer = self.arguments.task.arguments[place], self.arguments.buffers[place]
        if not argument.device:
            return buffer.array.T if argument.column_major else buffer.array.view()
        import torch

        raw = torch.from_numpy(buffer.raw)
        if argument.device == "cuda":
            self._mirrors.append((raw, raw := raw.cuda()))
        own = raw[buffer.address - buffer.raw.ctypes.data :][: buffer.nbytes]
        if argument.device == "cuda" and place in self.arguments.written:
            self._clean.append((own, own.clone()))
        tensor = tensor_over(own, argument.dtype, argument.stored_shape)
        return tensor.permute(*range(tensor.ndim)[::-1]) if argument.column_major else tensor


class _PythonCall:
    def __init__(
        self,
        function: Callable[..., object],
        config: dict[str, object],
        memory: _Memory,
        results: list[tuple[int, Any]],
    ) -> None:
        self._function, self._config = function, config
        self._memory, self._results = memory, results

    def run(self) -> Outcome:
        given = self._memory.fresh()
        self._spoil_freed_memory()
        _, returned = self._call(given)
        self._memory.download()
        parts = returned if isinstance(returned, tuple | list) else [returned]
        device = next((part.device for part in parts if is_tensor(part)), None)
        self._results[:] = [(array.nbytes, device) for _, array in data_in(returned, "")][:16]
        described = enumerate(self._memory.arguments.task.arguments)
        objects = [at for at, argument in described if argument.kind == "object"]
        containers = ((at, given[at]) for at in objects if isinstance(given[at], _CONTAINERS))
        # The call may have compiled the kernel.
        return Outcome(None, returned, tuple(containers))

    def time(self) -> float:
        return self._call(self._memory.fresh())[0]

    def close(self) -> None:
        """It holds nothing of its own."""

    def _call(self, given: list[Any]) -> tuple[float, Any]:
        began = time.perf_counter()
        returned = self._function(*given, **self._config)
        self._memory.wait()
        return time.perf_counter() - began, returned

    def _spoil_freed_memory(self) -> None:
        """`empty` is likely to give a function the memory of the last result, still right."""
        blocks = []
        for size, device in self._results * _SPOILT_BLOCKS:
            if device is None:
                blocks.append(np.full(size, 0xFF, np.uint8))
            else:
                torch = sys.modules["torch"]
                blocks.append(torch.full((size,), 0xFF, dtype=torch.uint8, device=device))
