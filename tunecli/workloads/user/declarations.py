"""Mistakes that a compiler would let through, or would explain badly, found in the source's text.

Text is not C, so only what is beyond doubt is refused.
"""

import logging
import re
from collections.abc import Sequence

from tunecli.errors import UsageError
from tunecli.ops.task import numpy_type
from tunecli.ops.user_kernel import Argument, UserKernel
from tunecli.suggestions import suggestion
from tunecli.workloads.user.sources import Sources

_logger = logging.getLogger(__name__)

_NAME = re.compile(r"(?:\w+::)*([A-Za-z_]\w*)(?:<[\w\s,:<>*]*>)?", re.ASCII)
_DEFINITION = re.compile(r"\b(\w+)\s*\(([^(){};]*)\)\s*\{")
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#[ \t]*(if|endif|define[ \t]+(\w+))")
_POINTER = re.compile(r"\s*(?:const\s+)?(\w+)\s*(?:const\s*)?\*\s*(?:\w+\s*)*")
_KEYWORDS = {"if", "for", "while", "switch", "catch"}
_ELEMENTS = {
    "float": ("float32", "complex64"),
    "double": ("float64", "complex128"),
    **dict.fromkeys(("int", "unsigned", "int32_t", "uint32_t"), ("int32", "uint32")),
    **dict.fromkeys(("short", "int16_t", "uint16_t"), ("int16", "uint16", "float16", "bfloat16")),
    **dict.fromkeys(("long", "size_t", "int64_t", "uint64_t"), ("int64", "uint64")),
}
"""The dtypes that a pointer to each C type may be given, the usual one first."""


def declared_names(function: str, sources: Sources) -> list[str]:
    """Those of the function's parameters, where its text is plain enough to tell."""
    declared = (re.findall(r"\w+", text.partition("[")[0]) for text in _declared(function, sources))
    return [words[-1] for words in declared if words]


def require_function(function: str, sources: Sources) -> None:
    name = _NAME.fullmatch(function)
    code = "\n".join([*sources.texts, *sources.flags])
    # Pasted tokens can make any name.
    if name and (re.search(rf"\b{name[1]}\b", code) or "##" in sources.texts[0]):
        return
    defined = [found[1] for found in _DEFINITION.finditer(sources.texts[0])]
    known = [name for name in dict.fromkeys(defined) if name not in _KEYWORDS]
    hint = suggestion(function, known) or (f" It has {', '.join(known[:8])}." if known else "")
    raise UsageError(
        f"{sources.path} has no function {function!r}.{hint} Give its name as it is spelt there"
    )


def check_declarations(task: UserKernel, sources: Sources) -> None:
    names, depth = [parameter.name for parameter in task.parameters], 0
    for directive, macro in _DIRECTIVE.findall(sources.texts[0]):
        depth += {"if": 1, "endif": -1}.get(directive, 0)
        if macro in names and not depth:
            raise UsageError(
                f"{sources.path} defines {macro} itself, so every config would get that value; "
                f"put the definition under #ifndef {macro}"
            )
    used = " ".join([*sources.texts, *task.flags, *task.grid, *task.block, task.shared_bytes])
    words = set(re.findall(r"\w+", used))
    for parameter in task.parameters:
        if parameter.name not in words and len(parameter.values) > 1:
            _logger.warning("the parameter %s does not occur in %s", parameter.name, sources.path)
    passed = [argument for argument in task.arguments if argument.passed]
    if declared := _declared(task.function, sources):
        _require_types(task.function, declared, passed)


def _declared(function: str, sources: Sources) -> list[str]:
    """Empty unless the function has one definition, with no macro or template in its list."""
    lists = [found[2] for found in _DEFINITION.finditer(sources.texts[0]) if found[1] == function]
    if len(lists) != 1 or re.search(r"[#<=]|\.\.\.", lists[0]):
        return []
    declared = lists[0].split(",")
    return declared if all(len(re.findall(r"\w+", text)) > 1 for text in declared) else []


def _require_types(function: str, declared: Sequence[str], passed: Sequence[Argument]) -> None:
    if len(declared) != len(passed):
        raise UsageError(
            f"{function} takes {len(declared)} arguments, and {len(passed)} are given; "
            "give one for each, in order"
        )
    for text, argument in zip(declared, passed, strict=True):
        pointer = _POINTER.fullmatch(text)
        if not pointer or pointer[1] not in _ELEMENTS:
            continue
        fitting = _ELEMENTS[pointer[1]]
        # Bytes may be packed into words of any width.
        packed = numpy_type(argument.dtype).itemsize == 1 and "int" in fitting[0]
        if argument.kind != "array" or not (argument.dtype in fitting or packed):
            raise UsageError(
                f"{function} takes `{' '.join(text.split())}`, and is given a {argument.dtype} "
                f"{argument.kind}; pass an array of {fitting[0]}"
            )
