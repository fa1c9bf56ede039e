"""ONNX Runtime's execution providers, as tunecli's targets."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

from tunecli.errors import TunecliError, UsageError
from tunecli.targets.parse import parse_target
from tunecli.targets.target import Target

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

_logger = logging.getLogger(__name__)


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if _gpu() else [CPU]


def get_device() -> str:
    return "GPU" if _gpu() else "CPU"


def chosen_targets(
    providers: Providers | None, options: Sequence[Mapping[str, Any]] | None, threads: int
) -> dict[str, Target]:
    """By provider, in the order to try. As in ONNX Runtime, the CPU is always the last resort."""
    listed = [providers] if isinstance(providers, str) else list(providers or ())
    if options and len(options) != len(listed):
        raise UsageError("providers and provider_options differ in length; give options for each")
    targets: dict[str, Target] = {}
    for place, provider in enumerate(listed):
        name, own = (
            (provider, options and options[place]) if isinstance(provider, str) else provider
        )
        if name == CPU:
            break
        if name == CUDA and (gpu := _gpu()):
            if str((own or {}).get("device_id", 0)) != "0":
                raise UsageError(
                    "tunecli runs on the first GPU; choose another with CUDA_VISIBLE_DEVICES"
                )
            targets[CUDA] = gpu
        else:
            available = ", ".join(get_available_providers())
            _logger.warning(f"the provider {name} is passed over; tunecli has {available} here")
    return {**targets, CPU: parse_target("llvm", threads or None)}


@cache
def _gpu() -> Target | None:
    try:
        return parse_target("cuda")
    except TunecliError:
        return None
