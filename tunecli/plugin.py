"""All that a `--plugin` file needs to define a CPU template. See docs/templates.md."""

import re
from typing import Any, TypeVar

from tunecli.errors import InvalidScheduleError, PluginError
from tunecli.ir.types import Type
from tunecli.ops.conv import Conv
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.schedules import registry
from tunecli.schedules.epilogue import apply_epilogue
from tunecli.schedules.template import Features, Template
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

__all__ = [
    "BatchMatmul",
    "Conv",
    "CpuKernel",
    "CpuTarget",
    "Features",
    "InvalidScheduleError",
    "Matmul",
    "Template",
    "Type",
    "apply_epilogue",
    "register",
]

_TemplateClass = TypeVar("_TemplateClass", bound=type[Template[Any, Any]])


def register(template_class: _TemplateClass) -> _TemplateClass:
    """A class decorator that adds a template to the search."""
    if not (isinstance(template_class, type) and issubclass(template_class, Template)):
        raise PluginError(f"register takes a subclass of Template, not {template_class!r}")
    name = getattr(template_class, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
        raise PluginError(
            f"give {template_class.__name__} a name of letters, digits and underscores, "
            'such as name = "my_matmul"'
        )
    registry.register(template_class())
    return template_class
