"""The one CPU generator for generic tasks."""

from tunecli.schedules.cpu.generic.template import GenericTemplate

TEMPLATES = (GenericTemplate(),)
