"""The templates that this process knows: the built-in ones, then those of plugins."""

import pkgutil
from functools import cache, lru_cache
from itertools import chain
from typing import Any

from tunecli.errors import InvalidScheduleError, PluginError
from tunecli.ops.task import Task
from tunecli.schedules.space import Space
from tunecli.schedules.template import Template, can_compute
from tunecli.targets.target import Target

# Imported on demand, since templates may render through this module and a CPU needs none of CUDA's.
_BUILT_IN = {
    "llvm": "tunecli.schedules.cpu.templates:TEMPLATES",
    "cuda": "tunecli.schedules.cuda.templates:TEMPLATES",
}
_registered: dict[str, Template[Any, Any]] = {}


@cache
def built_in_templates(*kinds: str) -> tuple[Template[Any, Any], ...]:
    """For these kinds of target, or for all."""
    lists = (pkgutil.resolve_name(_BUILT_IN[kind]) for kind in kinds or _BUILT_IN)
    return tuple(chain.from_iterable(lists))


def register(template: Template[Any, Any]) -> None:
    """Add a plugin's template. It replaces an earlier plugin's of the same name."""
    if any(template.name == built_in.name for built_in in built_in_templates()):
        raise PluginError(f"a built-in template is named {template.name!r}; choose another name")
    _registered[template.name] = template


def unregister(name: str) -> None:
    _registered.pop(name, None)


def plugin_templates() -> tuple[Template[Any, Any], ...]:
    return tuple(_registered.values())


def templates(*kinds: str) -> tuple[Template[Any, Any], ...]:
    """The built-in ones for these kinds of target, or for all, and then every plugin's."""
    return (*built_in_templates(*kinds), *plugin_templates())


def template_named(name: str) -> Template[Any, Any]:
    for template in chain.from_iterable(map(templates, _BUILT_IN)):
        if template.name == name:
            return template
    raise InvalidScheduleError(f"no template is named {name!r}; pass its file with --plugin")


def has_template(task: Task, target: Target) -> bool:
    return any(can_compute(template, task, target) for template in templates(target.kind))


def space_for(task: Task, target: Target) -> Space:
    return _space(task, target, templates(target.kind))


@lru_cache(maxsize=512)
def _space(task: Task, target: Target, known: tuple[Template[Any, Any], ...]) -> Space:
    return Space(task, target, known)
