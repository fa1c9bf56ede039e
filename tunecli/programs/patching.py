"""Putting tunecli's classes into the `onnxruntime` package, which otherwise stays as it is."""

import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType

from tunecli.programs.launch import RECORDING, RECORDS, serving_environment

_CLASSES = ("InferenceSession", "IOBinding")
_ORIGINALS = "onnxruntime.capi.onnxruntime_inference_collection"

_launched_with_logs = False


def patch_as_launched(onnxruntime: ModuleType | None) -> None:
    """For `startup/sitecustomize.py`. The module is None where it is not installed."""
    global _launched_with_logs
    if RECORDING in os.environ:
        _replace_classes(import_module("tunecli.programs.recorded_session"))
    elif RECORDS in os.environ:
        logs = [Path(log) for log in json.loads(os.environ[RECORDS])]
        _launched_with_logs = bool(logs)
        _serve(onnxruntime, logs)


def patch_from_inside(logs: Sequence[Path]) -> None:
    """What a launcher asked for goes first, so a program that patches itself can be tuned too."""
    try:
        onnxruntime = import_module("onnxruntime")
    except ModuleNotFoundError as error:
        if error.name != "onnxruntime":
            raise
        onnxruntime = None
    if RECORDING not in os.environ and not _launched_with_logs:
        _serve(onnxruntime, logs)
        os.environ.update(serving_environment(logs))


def _serve(onnxruntime: ModuleType | None, logs: Sequence[Path]) -> None:
    package = sys.modules["tunecli"]
    if onnxruntime is None or onnxruntime is package:
        package.InferenceSession.default_records = logs
        sys.modules["onnxruntime"] = package
    else:
        served = import_module("tunecli.programs.served_session")
        served.logs[:] = logs
        _replace_classes(served)


def _replace_classes(ours: ModuleType) -> None:
    """Also in the modules that have imported them already, and in their subclasses."""
    originals = sys.modules[_ORIGINALS]
    for name in _CLASSES:
        original, replacement = getattr(originals, name), getattr(ours, name)
        for module in list(sys.modules.values()):
            # Not `getattr`, which would make a lazy module import all that it has.
            names = vars(module) if type(module) is ModuleType else {}
            if names.get(name) is original and module is not originals:
                names[name] = replacement
        for subclass in original.__subclasses__():
            if not subclass.__module__.startswith("tunecli."):
                bases = (replacement if base is original else base for base in subclass.__bases__)
                subclass.__bases__ = tuple(bases)
