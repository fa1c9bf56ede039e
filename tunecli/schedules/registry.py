"""The templates that this process knows: the built-in ones, then those of plugins."""

from functools import cache, lru_cache
from typing import Any

from tunecli.errors import InvalidScheduleError, PluginError
from tunecli.ops.task import Task
from tunecli.schedules.space import Space
from tunecli.schedules.template import Template, can_compute
from tunecli.targets.target import Target

_registered: dict[str, Template[Any, Any]] = {}


@cache
def built_in_templates() -> tuple[Template[Any, Any], ...]:
    # Imported here because templates may render through this module.
    from tunecli.schedules.cpu.templates import TEMPLATES as CPU_TEMPLATES
    from tunecli.schedules.cuda.templates import TEMPLATES as CUDA_TEMPLATES

    return CPU_TEMPLATES + CUDA_TEMPLATES


def register(template: Template[Any, Any]) -> None:
    """Add a plugin's template. It replaces an earlier plugin's of the same name."""
    if any(template.name == built_in.name for built_in in built_in_templates()):
        raise PluginError(f"a built-in template is named {template.name!r}; choose another name")
    _registered[template.name] = template


def unregister(name: str) -> None:
    _registered.pop(name, None)


def templates() -> tuple[Template[Any, Any], ...]:
    return (*built_in_templates(), *_registered.values())


def template_named(name: str) -> Template[Any, Any]:
    for template in templates():
        if template.name == name:
            return template
    raise InvalidScheduleError(f"no template is named {name!r}; pass its file with --plugin")


def has_template(task: Task, target: Target) -> bool:
    return any(can_compute(template, task, target) for template in templates())


def space_for(task: Task, target: Target) -> Space:
    return _space(task, target, templates())


@lru_cache(maxsize=512)
def _space(task: Task, target: Target, known: tuple[Template[Any, Any], ...]) -> Space:
    return Space(task, target, known)
