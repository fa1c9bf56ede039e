"""A target as plain data, and the key that keeps one target's results from another's."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from tunecli.errors import LogError
from tunecli.records.types import Run
from tunecli.targets.target import CpuTarget, CudaTarget, Target


def encode_target(target: Target) -> dict[str, Any]:
    return {"kind": target.kind, **msgspec.json.decode(msgspec.json.encode(target))}


def decode_target(data: Mapping[str, Any]) -> Target:
    """The target that `encode_target` wrote. Raises ValueError for anything else."""
    try:
        if data.get("kind") == CpuTarget.kind:
            return msgspec.convert(data, CpuTarget)
        if data.get("kind") == CudaTarget.kind:
            return msgspec.convert(data, CudaTarget)
    except msgspec.ValidationError as error:
        raise ValueError(f"malformed target: {error}") from error
    raise ValueError(f"unknown kind of target {data.get('kind')!r}")


def run_target(run: Run) -> Target:
    try:
        return decode_target(run.hardware)
    except ValueError as error:
        raise LogError(
            f"the log of {run.options.workload} does not say what it was measured on ({error}); "
            "restore its first line, or tune again"
        ) from error


def chip_key(target: Target) -> str:
    """Equal for the same chip with the same instruction sets, and safe in a file's name."""
    if isinstance(target, CpuTarget):
        features = hashlib.sha256(",".join(sorted(target.features)).encode()).hexdigest()[:8]
        words = f"{target.kind} {target.architecture} {target.cpu} {features}"
    else:
        words = f"{target.kind} sm_{target.capability} {target.device}"
    return "-".join(re.findall(r"[a-z0-9_]+", words.lower()))


def target_key(target: Target) -> str:
    """Equal where one target's timings hold for the other."""
    threads = f"-{target.threads}t" if isinstance(target, CpuTarget) else ""
    return chip_key(target) + threads


def is_for(run: Run, target: Target) -> bool:
    return target_key(run_target(run)) == target_key(target)
