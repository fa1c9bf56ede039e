"""A Python callable as a workload."""

import inspect
import io
import json
import linecache
import marshal
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from tunecli.errors import UsageError
from tunecli.ops.tensors import is_tensor, to_array
from tunecli.records.user_workload import Manifest, UserWorkload, pack
from tunecli.workloads.user.compiled import bare_task, contents_hash, packed_arguments
from tunecli.workloads.user.definitions import Function


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}
        """The lines of each file whose code was pickled. Tracebacks and Triton read them."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.sources[value.co_filename] = linecache.getlines(value.co_filename)
            # cloudpickle's own way drops the name of the file.
            return marshal.loads, (marshal.dumps(value),)
        # A Triton kernel holds locks and compiled code, so it is made anew from its function.
        triton = sys.modules.get("triton")
        if triton and isinstance(value, triton.runtime.JITFunction):
            return partial(triton.jit, do_not_specialize=value.do_not_specialize), (value.fn,)
        return super().reducer_override(value)


def function_workload(given: Function) -> UserWorkload:
    if not callable(given.function):
        raise UsageError(f"a Function needs a callable, not a {type(given.function).__name__}")
    plain = _plain(given.function)
    name = str(given.name or getattr(plain, "__name__", type(plain).__name__)).strip("<>")
    task = bare_task(given, name, "python")
    packed = packed_arguments(given, list(_positional_names(given.function)), compiled=False)
    returns = None if isinstance(given.expected, list | tuple) else given.expected
    returns = to_array(returns) if is_tensor(returns) else returns
    module = inspect.getmodule(plain)
    pickled = _pickled((given.function, packed.objects, returns), module)
    numbers = [repr(value) for value in packed.objects.values() if isinstance(value, int | float)]
    contents = contents_hash(text.encode() for text in (_source(plain), *numbers))
    task = replace(task, arguments=tuple(packed.described), contents=contents)
    manifest = Manifest(
        task=task,
        origin=f"{getattr(module, '__name__', '__main__')}.{name}",
        bytecode=sys.implementation.cache_tag,
        has_expected=given.expected is not None,
        module_path=tuple(os.path.abspath(folder) for folder in sys.path if _is_own(folder)),
    )
    archive = pack(manifest, {**pickled, **packed.members})
    script = getattr(module, "__file__", None)
    return UserWorkload(task, manifest.origin, archive, (Path(script),) if script else ())


def _plain(function: Any) -> Any:
    """What a partial or a decorator such as Numba's wraps."""
    while isinstance(function, partial):
        function = function.func
    return inspect.unwrap(function)


def _positional_names(function: Callable[..., object]) -> Iterator[str]:
    with suppress(TypeError, ValueError):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                yield parameter.name


def _source(function: Any) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(function)
    return ""


def _pickled(value: object, module: ModuleType | None) -> dict[str, bytes]:
    """The user's own module travels whole, so that a worker need not be able to import it."""
    pickler = _Pickler(pickled := io.BytesIO())
    with ExitStack() as registered:
        own = _is_own(script) if (script := getattr(module, "__file__", None)) else False
        if module and own and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            registered.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickler.dump(value)
        except Exception as error:  # An object's own reducer may raise anything.
            raise UsageError(
                f"the function and its arguments cannot be sent to a worker: {error}; "
                "make such objects inside the function, or import them there from a module"
            ) from error
    return {"function": pickled.getvalue(), "sources": json.dumps(pickler.sources).encode()}


def _is_own(path: str) -> bool:
    """Whether it lies outside Python's installation and its packages."""
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return not os.path.abspath(path).startswith(installed)
