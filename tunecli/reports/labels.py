"""What people are shown in place of tasks' names, which are keys and must spell out everything."""

from collections import Counter
from collections.abc import Iterable, Iterator

from tunecli.ops.attention import Attention
from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.codec import decode_task
from tunecli.ops.concat_matmul import ConcatMatmul
from tunecli.ops.conv import Conv
from tunecli.ops.fused_matmul import FusedMatmul
from tunecli.ops.generic import Generic
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.ops.separable import Separable
from tunecli.ops.task import Task, dimensions
from tunecli.records.types import TaskInfo


def task_labels(tasks: Iterable[TaskInfo]) -> dict[str, str]:
    """By name. Tasks that would look alike show what is fused into them, and then a number."""
    known = dict(_decoded(tasks))
    brief = {name: _label(task) for name, task in known.items()}
    alike, seen = Counter(brief.values()), Counter[str]()
    labels = {}
    for name, label in brief.items():
        full = label + _fused(known[name]) if alike[label] > 1 else label
        seen[full] += 1
        labels[name] = full if seen[full] == 1 else f"{full} ({seen[full]})"
    return labels


def _decoded(tasks: Iterable[TaskInfo]) -> Iterator[tuple[str, Task]]:
    for info in tasks:
        try:
            yield info.name, decode_task(info.definition)
        except ValueError:
            continue  # A task of another release keeps its name.


def _label(task: Task) -> str:
    if (shape := _shape(task)) is None:
        return task.name
    number_format = task.dtype if task.precision == "float32" else task.precision
    return shape if number_format == "float32" else f"{shape} {number_format}"


def _shape(task: Task) -> str | None:
    match task:
        case Conv():
            channels = f"{task.in_channels}->{task.out_channels}"
            kind = "grouped conv" if task.groups > 1 else "conv"
            if task.depthwise:
                kind, channels = "depthwise", str(task.in_channels)
            return f"{_window(task, kind)} {channels}"
        case Separable():
            first, last = task.expand or task.depthwise, task.project or task.depthwise
            channels = f"{first.in_channels}->{last.out_channels}"
            return f"{_window(task.depthwise, 'separable')} {channels}"
        case Matmul() | BlockwiseMatmul():
            return f"matmul {dimensions((task.m, task.k, task.n))}"
        case ConcatMatmul():
            return f"concat + matmul {dimensions((task.m, sum(task.widths), task.n))}"
        case FusedMatmul():
            gated = "gated " if len(task.products) > 1 else ""
            return f"{'norm + ' if task.norm else ''}{gated}{_shape(task.products[-1])}"
        case BatchMatmul():
            return f"batched matmul {dimensions((*task.batch, task.m, task.k, task.n))}"
        case Attention():
            sizes = task.batch, task.heads, task.queries, task.keys, task.key_depth
            return f"attention {dimensions(sizes)}"
        case Generic():
            sizes_text = task.name.removeprefix(f"{task.title}_").partition("_")[0]
            return f"{task.title} {sizes_text}"
    return None


def _window(conv: Conv, kind: str) -> str:
    """`3x3/2 conv 56x56`, where 2 is the stride."""
    strides = tuple(dict.fromkeys(axis.stride for axis in conv.axes))
    stride = "" if strides == (1,) else f"/{dimensions(strides)}"
    sizes = conv.sizes if conv.batch == 1 else (conv.batch, *conv.sizes)
    return f"{dimensions(conv.kernel)}{stride} {kind} {dimensions(sizes)}"


def _fused(task: Task) -> str:
    epilogue = getattr(
        task.products[-1] if isinstance(task, FusedMatmul) else task, "epilogue", None
    )
    if epilogue is None:
        return ""
    if epilogue.residual != "none":
        return " +mul" if epilogue.residual == "times" else " +add"
    return "" if epilogue.activation == "none" else f" +{epilogue.activation}"
