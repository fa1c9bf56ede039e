"""One operator as a workload, such as `matmul:m=128,k=384,n=1536`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tunecli.errors import UsageError
from tunecli.graph.limits import check_task_fits
from tunecli.graph.loading.inputs.flags import parse_count
from tunecli.graph.nodes import TASK_DTYPES, Graph
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.suggestions import suggestion
from tunecli.targets.target import Target
from tunecli.workloads.seeded_network import Network

_SPATIAL = {"conv1d": "w", "conv2d": "hw", "conv3d": "dhw"}
_CONV_DEFAULTS = {"stride": 1, "pad": 0, "dilation": 1, "groups": 1}
_EXAMPLES = {
    "matmul": "m=128,k=384,n=1536",
    "batch_matmul": "b=12,m=128,k=64,n=128",
    "conv1d": "w=3000,ci=80,co=384,k=3,pad=1",
    "conv2d": "h=56,w=56,ci=64,co=64,k=3,stride=1,pad=1",
    "conv3d": "d=8,h=28,w=28,ci=32,co=32,k=3,pad=1",
}
_DTYPE_SPELLINGS = {"fp32": "float32", "f32": "float32", "fp16": "float16", "f16": "float16"}


@dataclass(frozen=True)
class Spec:
    operator: str
    sizes: Mapping[str, int]
    """Every size that the operator has, with the defaults filled in."""
    dtype: str = "float32"

    def __str__(self) -> str:
        defaults = _fields(self.operator)
        parts = [f"{key}={size}" for key, size in self.sizes.items() if size != defaults[key]]
        parts += [f"dtype={self.dtype}"] * (self.dtype != "float32")
        return f"{self.operator}:{','.join(parts)}"

    @property
    def task(self) -> Matmul | BatchMatmul | Conv:
        sizes = self.sizes
        if self.operator == "matmul":
            return Matmul(sizes["m"], sizes["k"], sizes["n"], dtype=self.dtype)
        if self.operator == "batch_matmul":
            return BatchMatmul.dense((sizes["b"],), sizes["m"], sizes["k"], sizes["n"], self.dtype)
        stride, pad, dilation = sizes["stride"], sizes["pad"], sizes["dilation"]
        axes = tuple(
            Axis(sizes[axis], sizes[f"k{axis}"], stride, pad, pad, dilation)
            for axis in _SPATIAL[self.operator]
        )
        return Conv(sizes["n"], axes, sizes["ci"], sizes["co"], sizes["groups"], dtype=self.dtype)


def is_spec(text: str) -> bool:
    """Whether text was meant as an operator, even a misspelt or malformed one."""
    name, colon, rest = text.partition(":")
    if name.strip().lower() in _EXAMPLES:
        return True
    return bool(colon and "=" in rest and re.fullmatch(r"\s*[\w-]+\s*", name))


def parse_spec(text: str) -> Spec:
    operator, _, rest = (part.strip() for part in text.lower().partition(":"))
    if operator not in _EXAMPLES:
        raise UsageError(
            f"There is no operator {operator!r}.{suggestion(operator, _EXAMPLES)} "
            f"The operators are: {', '.join(_EXAMPLES)}."
        )
    example = f"Write it as in {operator}:{_EXAMPLES[operator]}."
    fields = _fields(operator)
    kernel = [f"k{axis}" for axis in _SPATIAL.get(operator, "")]
    given = _settings(rest, [*fields, *["k"] * bool(kernel), "dtype"], example)

    dtype = given.pop("dtype", "float32")
    dtype = _DTYPE_SPELLINGS.get(dtype, dtype)
    if dtype not in TASK_DTYPES:
        raise UsageError(f"The dtype of {operator} must be float32 or float16, not {dtype!r}.")
    sizes = {
        key: parse_count(value, f"In {operator}, {key}", int(key != "pad"))
        for key, value in given.items()
    }
    if kernel and "k" in sizes:
        if both := [key for key in kernel if key in sizes]:
            raise UsageError(f"k is short for {' and '.join(kernel)}. Give either k or {both[0]}.")
        sizes |= dict.fromkeys(kernel, sizes.pop("k"))
    if missing := [key for key, default in fields.items() if default is None and key not in sizes]:
        raise UsageError(f"{operator} also needs {', '.join(missing)}. {example}")
    spec = Spec(
        operator, {key: sizes.get(key, default or 0) for key, default in fields.items()}, dtype
    )
    if isinstance(task := spec.task, Conv):
        _check_convolution(task)
    return spec


def spec_graph(text: str, target: Target) -> Graph:
    spec = parse_spec(text)
    if spec.dtype == "float16" and not target.computes_float16:
        raise UsageError(
            "The llvm target has no float16 kernels. Leave out dtype=float16, or use --target cuda."
        )
    return spec_network(spec).graph()


def _fields(operator: str) -> dict[str, int | None]:
    """The operator's sizes, each with its default if it has one."""
    if operator not in _SPATIAL:
        return dict.fromkeys("mkn" if operator == "matmul" else "bmkn")
    axes = _SPATIAL[operator]
    required = dict.fromkeys((*axes, "ci", "co", *(f"k{axis}" for axis in axes)))
    return {"n": 1, **required, **_CONV_DEFAULTS}


def _settings(text: str, known: list[str], example: str) -> dict[str, str]:
    given: dict[str, str] = {}
    joined = "=".join(part.strip() for part in text.split("="))
    for item in joined.replace(",", " ").split():
        key, equals, value = item.partition("=")
        if not equals:
            raise UsageError(f"Cannot read {item!r}, which is not NAME=VALUE. {example}")
        if key not in known:
            raise UsageError(
                f"The operator has no setting {key!r}.{suggestion(key, known)} "
                f"Its settings are: {', '.join(known)}."
            )
        if key in given:
            raise UsageError(f"The setting {key} is given twice. Keep one.")
        given[key] = value
    return given


def _check_convolution(task: Conv) -> None:
    if task.in_channels % task.groups or task.out_channels % task.groups:
        raise UsageError(
            f"groups={task.groups} must divide ci={task.in_channels} and co={task.out_channels}."
        )
    for axis in task.axes:
        if axis.output < 1:
            raise UsageError(
                f"The kernel spans {axis.reach}, which is more than the padded input's "
                f"{axis.size + 2 * axis.pad_before}. Use a smaller k, or a larger pad or input."
            )


def spec_network(spec: Spec) -> Network:
    task = spec.task
    # Before the weights are made, which could themselves take all the memory.
    check_task_fits(task)
    network = Network(spec.operator, spec.dtype)
    if isinstance(task, BatchMatmul):
        network.node(
            "MatMul", "y", network.input("a", task.a_shape), network.input("b", task.b_shape)
        )
        network.output("y", task.outputs[0].shape)
        return network
    weight = network.weight("weight", task.inputs[1].shape, task.deviation(task.inputs[1]))
    if isinstance(task, Matmul):
        network.node("MatMul", "y", network.input("x", (task.m, task.k)), weight)
        network.output("y", (task.m, task.n))
        return network
    x = network.input("x", (task.batch, task.in_channels, *task.sizes))
    rank, sizes = len(task.axes), spec.sizes
    network.node(
        *("Conv", "y", x, weight),
        group=task.groups,
        strides=[sizes["stride"]] * rank,
        dilations=[sizes["dilation"]] * rank,
        pads=[sizes["pad"]] * 2 * rank,
    )
    network.output("y", (task.batch, task.out_channels, *(axis.output for axis in task.axes)))
    return network
