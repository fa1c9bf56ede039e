"""A C, C++ or CUDA kernel as a workload."""

import hashlib
import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from tunecli.errors import UsageError
from tunecli.ops.user_kernel import Language, UserKernel
from tunecli.records.user_workload import Manifest, UserWorkload, pack
from tunecli.workloads.user.arguments import PackedArguments
from tunecli.workloads.user.declarations import check_declarations, declared_names, require_function
from tunecli.workloads.user.definitions import Kernel, Tunable
from tunecli.workloads.user.parameters import (
    conditions_of,
    parameters_of,
    require_identifiers,
    sides_of,
    tolerance_of,
)
from tunecli.workloads.user.sources import Sources, read_sources

LANGUAGES: dict[str, Language] = {
    ".c": "c",
    **dict.fromkeys((".cpp", ".cc", ".cxx"), "c++"),
    ".cu": "cuda",
}


def kernel_workload(kernel: Kernel) -> UserWorkload:
    source = kernel.source
    text = os.fspath(source) if isinstance(source, os.PathLike) else str(source)
    if (language := LANGUAGES.get(Path(text).suffix.lower())) is None or "\n" in text:
        raise UsageError(f"a Kernel's source is a .c, .cpp or .cu file, not {text!r:.80}; name one")
    if not isinstance(kernel.flags, str | list | tuple):
        raise UsageError(f'flags is {kernel.flags!r:.80}; give a list, such as ["-fopenmp"]')
    if not isinstance(kernel.constants, Mapping):
        raise UsageError("constants must be a dictionary; give an array for each variable's name")
    task, sources = compiled_task(kernel, language, Path.cwd())
    packed = packed_arguments(kernel, declared_names(task.function, sources), compiled=True)
    if not isinstance(kernel.expected, list | tuple | None):
        raise UsageError("expected must be a list, with an array or None for each argument")
    for name, values in kernel.constants.items():
        packed.add(name, values, symbol=True, passed=False)
    return compiled_workload(task, sources, packed, has_expected=kernel.expected is not None)


def bare_task(given: Tunable, function: str, language: Language) -> UserKernel:
    parameters = parameters_of(given.parameters)
    require_identifiers(parameters)
    return UserKernel(
        function=function,
        language=language,
        parameters=parameters,
        conditions=conditions_of(given.conditions, parameters),
        rtol=tolerance_of("rtol", given.rtol),
        atol=tolerance_of("atol", given.atol),
    )


def compiled_task(kernel: Kernel, language: Language, base: Path) -> tuple[UserKernel, Sources]:
    """Without its arguments. Relative paths start from `base`."""
    path = base / kernel.source
    task = bare_task(kernel, str(kernel.name or path.stem), language)
    try:
        flags = shlex.split(kernel.flags) if isinstance(kernel.flags, str) else kernel.flags
    except ValueError as error:
        raise UsageError(f"cannot read the flags: {error}; give them as a list") from error
    words = (str(value) for parameter in task.parameters for value in parameter.values)
    sources = read_sources(path, [str(flag) for flag in flags], base, words)
    require_function(task.function, sources)
    task = replace(task, flags=sources.flags)
    if language != "cuda":
        if kernel.grid or kernel.block or kernel.shared_bytes or kernel.constants:
            raise UsageError("grid, block, shared_bytes and constants are for CUDA; leave them out")
        return task, sources
    if kernel.grid is None or kernel.block is None:
        raise UsageError(
            'a CUDA kernel needs its launch; give it as in grid="4096 / BLOCK", block="BLOCK"'
        )
    launched = replace(
        task,
        grid=sides_of("grid", kernel.grid, task.parameters),
        block=sides_of("block", kernel.block, task.parameters),
        shared_bytes=sides_of("shared_bytes", kernel.shared_bytes, task.parameters)[0],
    )
    return launched, sources


def packed_arguments(given: Tunable, names: list[str], compiled: bool) -> PackedArguments:
    if not isinstance(given.arguments, list | tuple):
        raise UsageError("arguments must be a list; give one item for each that the kernel takes")
    packed = PackedArguments(compiled)
    for place, value in enumerate(given.arguments):
        packed.add(names[place] if place < len(names) else f"argument {place}", value)
    packed.mark_scratch(given.scratch)
    if isinstance(given.expected, list | tuple):
        if len(given.expected) != len(given.arguments):
            raise UsageError(
                f"expected has {len(given.expected)} items for {len(given.arguments)} arguments; "
                "give one for each, with None where there is nothing to check"
            )
        for place, value in enumerate(given.expected):
            if value is not None:
                packed.expect(place, value)
    return packed


def compiled_workload(
    task: UserKernel, sources: Sources, packed: PackedArguments, has_expected: bool
) -> UserWorkload:
    scalars = (
        packed.members[f"arguments/{place}"]
        for place, argument in enumerate(packed.described)
        if argument.kind == "scalar"
    )
    # The same tensor on another device is the same argument to a compiled kernel.
    arguments = tuple(replace(argument, device="") for argument in packed.described)
    contents = contents_hash([*sources.files.values(), *scalars])
    task = replace(task, arguments=arguments, contents=contents)
    check_declarations(task, sources)
    manifest = Manifest(
        task=task, origin=str(sources.path), files=tuple(sources.files), has_expected=has_expected
    )
    files: Mapping[str, bytes | memoryview] = {
        f"files/{place}": content for place, content in enumerate(sources.files.values())
    }
    archive = pack(manifest, {**files, **packed.members})
    return UserWorkload(task, str(sources.path), archive, sources.paths)


def contents_hash(parts: Iterable[bytes | memoryview]) -> str:
    digests = b"".join(hashlib.sha256(part).digest() for part in parts)
    return hashlib.sha256(digests).hexdigest()
