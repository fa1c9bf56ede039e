"""Tasks as plain data, for logs, libraries and workers."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tunecli.ops.attention import Attention
from tunecli.ops.blockwise import BlockwiseMatmul, RotatedGather, RotatedMatmul
from tunecli.ops.cache import Append
from tunecli.ops.concat_matmul import ConcatMatmul
from tunecli.ops.conv import Conv
from tunecli.ops.fused_matmul import FUSED_CLASSES
from tunecli.ops.generic import Generic
from tunecli.ops.grouped_matmul import GroupedMatmul
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.ops.narrow import NarrowConv, NarrowMatmul
from tunecli.ops.separable import Separable
from tunecli.ops.task import Task
from tunecli.ops.user_kernel import UserKernel
from tunecli.ops.varying_conv import VaryingConv

_CLASSES: tuple[type[Task], ...] = (
    Append,
    Attention,
    BatchMatmul,
    BlockwiseMatmul,
    ConcatMatmul,
    Conv,
    *FUSED_CLASSES.values(),
    Generic,
    GroupedMatmul,
    Matmul,
    NarrowConv,
    NarrowMatmul,
    RotatedGather,
    RotatedMatmul,
    Separable,
    UserKernel,
    VaryingConv,
)
_KINDS = {task_class.kind: task_class for task_class in _CLASSES}


def encode_task(task: Task) -> dict[str, Any]:
    return {"kind": task.kind, **msgspec.json.decode(msgspec.json.encode(task))}


def is_retired(data: Mapping[str, Any]) -> bool:
    """Whether a release stored it, and no model has such a task today."""
    return data.get("kind") == Attention.kind and bool(data.get("cache"))


def decode_task(data: Mapping[str, Any]) -> Task:
    """The task that `encode_task` wrote. Raises ValueError for anything else."""
    kind = data.get("kind")
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"unknown kind of task {kind!r}")
    # Decoding would drop the field, and give a task with another meaning.
    if is_retired(data):
        raise ValueError("attention no longer appends to a decoder's cache itself")
    try:
        return msgspec.convert(data, _KINDS[kind])
    except msgspec.ValidationError as error:
        raise ValueError(f"malformed {kind} task: {error}") from error
