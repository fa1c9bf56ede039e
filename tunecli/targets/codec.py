"""A target as plain data, for logs and compiled models."""

from collections.abc import Mapping
from typing import Any

import msgspec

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
