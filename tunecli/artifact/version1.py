"""The header of a `.tcm` file of format version 1, as today's plan."""

from dataclasses import dataclass
from typing import Any

import msgspec

from tunecli.artifact.plan import Plan


@dataclass(frozen=True)
class Header:
    target: dict[str, Any]
    plan: dict[str, Any]
    code_bytes: tuple[int, ...]
    """The runtime's size, then each kernel's."""


@dataclass(frozen=True)
class _Stage:
    calls: tuple[dict[str, Any], ...]
    fallbacks: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class _Changed:
    """The fields that later versions spell differently."""

    stages: tuple[_Stage, ...]
    arena_bytes: int


def plan_of(header: Header) -> Plan:
    """Its weights are one section and its arena is one block, neither of which has a name."""
    old = msgspec.convert(header.plan, _Changed)
    stages = [
        {
            "steps": [{**call, "step": "call"} for call in stage.calls],
            "fallbacks": [{**one, "for_reference": True} for one in stage.fallbacks],
        }
        for stage in old.stages or [_Stage(())]
    ]
    arenas = [{"blocks": [{"name": "", "nbytes": old.arena_bytes}]}]
    return msgspec.convert({**header.plan, "stages": stages, "arenas": arenas}, Plan)
