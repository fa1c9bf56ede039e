"""The rules for ONNX's operators, one module a family. Importing a module registers its rules."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
