"""Which workers may measure, and which cores or GPUs each of them gets."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tunecli.records.target_keys import chip_key, target_key
from tunecli.targets.codec import decode_target
from tunecli.targets.parse import target_text
from tunecli.targets.target import Target

Survey: TypeAlias = Mapping[str, Any]
"""As `Bench.survey` gives it."""
Resource: TypeAlias = tuple[str, str]
"""A host, and one of its cores or GPUs."""


@dataclass(frozen=True)
class Share:
    """What a worker times on. Workers whose resources overlap take turns."""

    resources: frozenset[Resource] = frozenset()
    cpus: tuple[int, ...] = ()
    gpus: tuple[int, ...] | None = None


def unfitness(survey: Survey, version: Mapping[str, Any], timed: bool) -> str | None:
    """Why a worker is of no use whatever the others are."""
    theirs = survey["machine"]["tunecli"]
    if theirs["version"] != version["version"]:
        return f"it has tunecli {theirs['version']}, not {version['version']}"
    if theirs["commit"] and version["commit"] and theirs["commit"] != version["commit"]:
        return f"it has tunecli's commit {theirs['commit']}, not {version['commit']}"
    return survey.get("refusal") or _shortage(survey, decode_target(survey["target"]), timed)


def choose_model(surveys: Sequence[Survey]) -> Survey:
    """The worker that the others must match: of the commonest kind, or the first among equals.

    A newer chip can run code for a named older one, but the chip of that name comes first.
    """

    def kind(survey: Survey) -> tuple[str, str]:
        return target_key(decode_target(survey["target"])), _chip(survey)

    def is_named_chip(survey: Survey) -> bool:
        return survey["target"].get("cpu") == survey["machine"]["cpu"]["name"]

    counts = Counter(map(kind, surveys))
    return max(surveys, key=lambda survey: (is_named_chip(survey), counts[kind(survey)]))


def mismatch(survey: Survey, model: Survey, timed: bool) -> str | None:
    """Why a worker's timings would not be the model's."""
    theirs, target = decode_target(survey["target"]), decode_target(model["target"])
    for language, wanted in model["machine"].get("compilers", {}).items():
        if (compiler := survey["machine"]["compilers"][language]) != wanted:
            return f"its compiler is {compiler}, not {wanted}"
    if not timed:
        return None
    if _chip(survey) != _chip(model):
        return f"its hardware is {_chip(survey)}, not {_chip(model)}"
    if chip_key(theirs) != chip_key(target):
        return f"its target is '{target_text(theirs)}', not '{target_text(target)}'"
    return _shortage(survey, target, timed)


def allot(survey: Survey, target: Target, timed: bool, taken: Collection[Resource]) -> Share:
    """Cores or GPUs that no other worker has, as far as there are any."""
    host = survey["host"]
    if not timed:
        return Share()
    if target.host_threads:
        cores = survey["cores"]
        chosen = sorted(cores, key=lambda core: ((host, core) in taken, cores[core]))
        cpus = {core: cores[core] for core in chosen[: target.host_threads]}
        return Share(frozenset((host, core) for core in cpus), cpus=tuple(cpus.values()))
    gpus = {name: at for name, at in survey["gpus"].items() if (host, name) not in taken}
    gpus = gpus or survey["gpus"]
    return Share(frozenset((host, name) for name in gpus), gpus=tuple(gpus.values()))


def _shortage(survey: Survey, target: Target, timed: bool) -> str | None:
    cores = survey["machine"]["cpu"]["usable_cores"]
    if timed and cores < target.host_threads:
        return f"it can use only {cores} of the {target.host_threads} cores needed (see --threads)"
    return None


def _chip(survey: Survey) -> str:
    cpu = survey["machine"]["cpu"]
    return survey["target"].get("device") or f"{cpu['model']} ({cpu['name']})"
