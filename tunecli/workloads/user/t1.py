"""A kernel in the T1 format, as KTT and Kernel Tuner read it."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from tunecli.errors import UsageError
from tunecli.ops.task import Array
from tunecli.ops.user_kernel import Language, Parameter, UserKernel
from tunecli.records.user_workload import UserWorkload
from tunecli.schedules.user.expressions import Expression
from tunecli.schedules.user.space import UserSpace
from tunecli.targets.cpu.cores import memory_bytes
from tunecli.targets.cpu.host import host_target
from tunecli.workloads.user.arguments import PackedArguments
from tunecli.workloads.user.compiled import compiled_task, compiled_workload
from tunecli.workloads.user.definitions import Kernel
from tunecli.workloads.user.parameters import MOST_PARAMETERS, MOST_VALUES

_LANGUAGES: dict[str, Language] = {"cuda": "cuda", "c": "c", "c++": "c++", "cpp": "c++"}
_TYPE = re.compile(r"(bool|u?int(?:8|16|32|64))|(half|float|double)(2|4|8|16)?")
_FLOATS = {"half": "float16", "float": "float32", "double": "float64"}
_VALUE_TYPES = {"int": int, "uint": int, "float": float, "bool": bool, "string": str}
_BOOLS = {"true": True, "false": False}
_COPIES = 8
"""About how often the arguments are in memory at once, over the driver and its workers."""


class _Part(msgspec.Struct, rename="pascal"):
    """Fields that tunecli has no use for are left out, and ignored."""


class _Parameter(_Part):
    name: str
    type: Literal["int", "uint", "float", "bool", "string"]
    values: str | list[Any]
    default: Any = None


class _Condition(_Part):
    expression: str


class _Space(_Part):
    tuning_parameters: list[_Parameter]
    conditions: list[_Condition] = []


class _Sides(_Part):
    x: str | int
    y: str | int = 1
    z: str | int = 1


class _Fill(_Part, kw_only=True):
    name: str = ""
    fill_type: str = "Constant"
    fill_value: int | float = 0
    data_source: str = ""
    random_seed: int | None = None


class _Argument(_Fill, kw_only=True):
    type: str
    memory_type: Literal["Scalar", "Vector", "Symbol"]
    size: int | str = 1
    type_size: int = 1
    mem_type: str = ""


class _Reference(_Fill, kw_only=True):
    target_name: str
    validation_method: str = "SideBySideComparison"
    validation_threshold: float | None = None


class _Kernel(_Part):
    language: str
    kernel_name: str
    kernel_file: str
    compiler_options: list[str] = []
    global_size: _Sides | None = None
    local_size: _Sides | None = None
    global_size_type: str = "CUDA"
    problem_size: int | list[int] = []
    grid_div_x: list[str | int] = []
    grid_div_y: list[str | int] = []
    grid_div_z: list[str | int] = []
    shared_memory: int | str = 0
    arguments: list[_Argument] = []
    reference_arguments: list[_Reference] = []

    @property
    def problem(self) -> list[int]:
        return self.problem_size if isinstance(self.problem_size, list) else [self.problem_size]


class _Budget(_Part):
    type: Literal["TuningDuration", "ConfigurationCount", "ConfigurationFraction"]
    budget_value: float


class _File(_Part):
    configuration_space: _Space
    kernel_specification: _Kernel
    budget: list[_Budget] = []


def t1_workload(path: Path, document: Mapping[str, Any], seed: int) -> UserWorkload:
    try:
        file = msgspec.convert(document, _File, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is no valid T1 file: {error}; correct it") from error
    spec, space = file.kernel_specification, file.configuration_space
    if (language := _LANGUAGES.get(spec.language.lower())) is None:
        raise UsageError(f"{path} is in {spec.language}; tunecli builds CUDA, C and C++")
    if len(space.tuning_parameters) > MOST_PARAMETERS:
        raise UsageError(f"{path} has too many parameters; give at most {MOST_PARAMETERS}")
    values = {parameter.name: _values(parameter) for parameter in space.tuning_parameters}
    if len(values) < len(space.tuning_parameters):
        raise UsageError(f"{path} has two parameters of one name; rename one")
    kernel = Kernel(
        _kernel_file(path, spec.kernel_file),
        name=spec.kernel_name,
        parameters=values,
        conditions=[_with_problem(condition.expression, spec) for condition in space.conditions],
        # Kernel Tuner's sources define their parameters themselves unless they see this macro.
        flags=[*spec.compiler_options, *(["-Dkernel_tuner=1"] if spec.problem else [])],
        **_tolerances(spec.reference_arguments),
        **(_launch(path, spec) if language == "cuda" else {}),
    )
    task, sources = compiled_task(kernel, language, path.parent)
    packed = _arguments(path, spec, task.parameters, seed)
    workload = compiled_workload(task, sources, packed, bool(spec.reference_arguments))
    fills = (*spec.arguments, *spec.reference_arguments)
    data = [path.parent / fill.data_source for fill in fills if fill.fill_type == "BinaryRaw"]
    read = (path, *workload.files_read, *data)
    return replace(workload, name=str(path), files_read=read, **_budget(file.budget, task))


def _values(parameter: _Parameter) -> list[Any]:
    """With the default first."""
    values, what = parameter.values, f"the values of {parameter.name}"
    if isinstance(values, str):
        values = _evaluated(values, _BOOLS, what, steps=20 * MOST_VALUES)
    if not isinstance(values, list | tuple):
        raise UsageError(f"{what} are {values!r:.80}; give a list, such as [1, 2, 4]")
    kind = _VALUE_TYPES[parameter.type]
    if kind in (int, float, bool):
        if wrong := [value for value in values if not _fits(value, kind)]:
            raise UsageError(
                f"{what} hold {wrong[0]!r:.80}, which is no {parameter.type}; correct it"
            )
        values = [kind(value) for value in values]
    defaults = [value for value in values if parameter.default in (value, str(value))]
    return [*defaults[:1], *values]


def _fits(value: object, kind: type) -> bool:
    return (
        isinstance(value, int | float)
        and abs(value) < 2**63
        and (kind is float or kind(value) == value)
    )


def _evaluated(text: str, names: Mapping[str, Any], what: str, steps: int) -> Any:
    expression = Expression(text, names, what, steps)
    try:
        return expression.value(names)
    except ZeroDivisionError as error:
        raise expression.refusal("it divides by zero") from error


def _kernel_file(path: Path, name: str) -> Path:
    """Kernel Tuner also looks in the folder above, and in the working folder."""
    places = [folder / name for folder in (path.parent, path.parent.parent, Path.cwd())]
    return next((place for place in places if "\0" not in name and place.is_file()), places[0])


def _with_problem(text: str | int, spec: _Kernel) -> str:
    return re.sub(r"\bProblemSize\b", str(spec.problem), str(text)) if spec.problem else str(text)


def _launch(path: Path, spec: _Kernel) -> dict[str, Any]:
    """Kernel Tuner goes by ProblemSize, and its files' GlobalSize is often not true."""
    if spec.local_size is None or not (spec.global_size or spec.problem):
        raise UsageError(
            f"{path} does not say how to launch its kernel; add GlobalSize and LocalSize"
        )
    block = msgspec.structs.astuple(spec.local_size)
    if spec.problem or spec.global_size is None:
        named = (spec.grid_div_x, spec.grid_div_y, spec.grid_div_z)
        divisors = (texts or [side] for texts, side in zip(named, block, strict=True))
        products = (" * ".join(f"({text})" for text in texts) for texts in divisors)
        grid = [f"{size} / ({text})" for size, text in zip(spec.problem, products, strict=False)]
    else:
        grid = list(msgspec.structs.astuple(spec.global_size))
        if spec.global_size_type == "OpenCL":
            grid = [f"({threads}) / ({side})" for threads, side in zip(grid, block, strict=True)]
    return {
        "grid": [_with_problem(side, spec) for side in grid],
        "block": [_with_problem(side, spec) for side in block],
        "shared_bytes": spec.shared_memory,
    }


def _tolerances(references: list[_Reference]) -> dict[str, Any]:
    """The strictest of each kind. A limit on the summed difference is held for each element."""
    limits: dict[str, float] = {}
    for reference in references:
        if (limit := reference.validation_threshold) is not None:
            name = "rtol" if "Relative" in reference.validation_method else "atol"
            limits[name] = min(limit, limits.get(name, limit))
    return {"rtol": 0.0, "atol": 0.0, **limits} if limits else {}


def _arguments(
    path: Path, spec: _Kernel, parameters: tuple[Parameter, ...], seed: int
) -> PackedArguments:
    names = {"ProblemSize": spec.problem, **{each.name: list(each.values) for each in parameters}}
    layouts = [_layout(argument, names) for argument in spec.arguments]
    if (total := sum(dtype.itemsize * size for dtype, size in layouts)) > memory_bytes() / _COPIES:
        raise UsageError(
            f"the arguments of {path} take {total >> 20:,} MiB, and this machine has room for "
            f"{memory_bytes() // _COPIES >> 20:,}; make the problem smaller"
        )
    packed, places = PackedArguments(compiled=True), {}
    for place, (argument, (dtype, size)) in enumerate(zip(spec.arguments, layouts, strict=True)):
        name = argument.name or f"argument {place}"
        values, places[name] = _filled(path, argument, dtype, size, [seed, place]), place
        if argument.memory_type == "Scalar" and size != 1:
            raise UsageError(f"{name} is a Scalar of several values; pass it as a Vector")
        is_symbol = argument.memory_type == "Symbol"
        packed.add(
            name,
            values[0] if argument.memory_type == "Scalar" else values,
            symbol=is_symbol or argument.mem_type == "Constant",
            passed=not is_symbol,
        )
    for reference in spec.reference_arguments:
        if (target := places.get(reference.target_name)) is None:
            raise UsageError(
                f"{path} has no argument {reference.target_name!r}; correct TargetName"
            )
        packed.expect(target, _filled(path, reference, *layouts[target], [seed, target]))
    return packed


def _layout(argument: _Argument, names: Mapping[str, Any]) -> tuple[np.dtype[Any], int]:
    """An element's type, and how many there are. A float4 is four floats."""
    size: Any = 1 if argument.memory_type == "Scalar" else argument.size
    if isinstance(size, str):
        size = _evaluated(size, names, f"the size of {argument.name}", steps=20 * MOST_VALUES)
    if not _fits(size, int) or size < 1:
        raise UsageError(
            f"the size of {argument.name} is {size!r:.80}; give a positive whole number"
        )
    if argument.type == "custom":
        return np.dtype(np.uint8), int(size) * max(argument.type_size, 1)
    if (spelt := _TYPE.fullmatch(argument.type)) is None:
        raise UsageError(
            f"{argument.name} has the type {argument.type!r}; use one such as float or int32"
        )
    return np.dtype(spelt[1] or _FLOATS[spelt[2]]), int(size) * int(spelt[3] or 1)


def _filled(path: Path, fill: _Fill, dtype: np.dtype[Any], size: int, seed: list[int]) -> Array:
    if fill.fill_type == "Constant":
        try:
            return np.full(size, dtype.type(fill.fill_value))
        except OverflowError as error:
            raise UsageError(f"the FillValue of {fill.name} is no {dtype}; correct it") from error
    if fill.fill_type == "Random":
        rng = np.random.default_rng(seed if fill.random_seed is None else abs(fill.random_seed))
        if dtype.kind == "f":
            return rng.standard_normal(size, np.promote_types(dtype, "f4")).astype(
                dtype, copy=False
            )
        most = 1 if dtype.kind == "b" else min(np.iinfo(dtype).max, size - 1)
        return rng.integers(0, most, size, dtype, endpoint=True)
    if fill.fill_type != "BinaryRaw":
        raise UsageError(
            f"{fill.name} has the FillType {fill.fill_type}; use Constant, Random or BinaryRaw"
        )
    source = path.parent / fill.data_source
    if (
        "\0" in fill.data_source
        or not source.is_file()
        or source.stat().st_size != size * dtype.itemsize
    ):
        raise UsageError(
            f"{fill.name} needs a file of {size * dtype.itemsize:,} bytes, and {source} is none; "
            "correct its DataSource or its Size"
        )
    return np.fromfile(source, dtype)


def _budget(budgets: list[_Budget], task: UserKernel) -> dict[str, Any]:
    limits: dict[str, Any] = {}
    for budget in budgets:
        if not 0 < (value := budget.budget_value) < 2**53:
            raise UsageError(f"the budget {budget.type} is {value}; give a positive number")
        if budget.type == "TuningDuration":
            limits["time_budget_s"] = value
            continue
        if budget.type == "ConfigurationFraction":
            value = min(value, 1) * min(UserSpace(task, host_target()).size, 2**53)
        limits["trials"] = min(math.ceil(value), limits.get("trials", math.inf))
    return limits
