"""The built-in CPU templates."""

from typing import Any

from tunecli.schedules.template import Template

TEMPLATES: tuple[Template[Any, Any], ...] = ()
