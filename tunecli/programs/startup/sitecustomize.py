"""What Python runs first in every process of a command under `tunecli record` or `tunecli exec`.

This folder is on the command's PYTHONPATH. Most such processes never use ONNX Runtime, and some are
another Python than tunecli's, so nothing of tunecli is imported until `onnxruntime` is.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False  # Importing `typing` would add to every process's start.
if TYPE_CHECKING:
    from importlib.abc import Loader
    from types import ModuleType

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))


class _Finder:
    """Finds `onnxruntime` where the other finders do, and has it patched once it has run."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "onnxruntime" or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is None and "TUNECLI_RECORDING" not in os.environ:
            spec = ModuleSpec(name, None)
        if spec is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Loader | None) -> None:
        """`loader` is None where ONNX Runtime is not installed."""
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec) if self._loader else None

    def exec_module(self, module: ModuleType) -> None:
        if self._loader is not None:
            self._loader.exec_module(module)
        if _finder in sys.meta_path:
            sys.meta_path.remove(_finder)
        try:
            _import_tunecli()
            patching = importlib.import_module("tunecli.programs.patching")
            patching.patch_as_launched(module if self._loader else None)
        except Exception as error:
            if self._loader is None:
                raise
            print(
                f"tunecli: {sys.executable} runs ONNX Runtime unchanged, as it cannot load tunecli "
                f"({error}); install tunecli in that Python",
                file=sys.stderr,
            )


def _import_tunecli() -> None:
    """A Python that has none takes the one that started it."""
    from importlib.util import find_spec, module_from_spec, spec_from_file_location

    if "tunecli" not in sys.modules and find_spec("tunecli") is None:
        spec = spec_from_file_location("tunecli", os.path.join(_PACKAGE, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["tunecli"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["tunecli"])


def _run_hidden_sitecustomize() -> None:
    """The user's or the system's own, which this file is ahead of."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_finder = _Finder()
sys.meta_path.insert(0, _finder)
_run_hidden_sitecustomize()
