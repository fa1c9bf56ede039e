"""Checking a user's parameters, conditions and tolerances."""

import ast
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from tunecli.errors import UsageError
from tunecli.ops.user_kernel import Parameter, Value
from tunecli.schedules.user.expressions import Expression

MOST_PARAMETERS = 100
MOST_VALUES = 10_000
MOST_CONDITIONS = 200
_RESERVED = ("template", "version")


def parameters_of(given: Mapping[str, Iterable[Any]]) -> tuple[Parameter, ...]:
    if not isinstance(given, Mapping) or not given:
        raise UsageError('there are no parameters to tune; give some, as in {"TILE": [8, 16, 32]}')
    if len(given) > MOST_PARAMETERS:
        raise UsageError(f"there are {len(given):,} parameters; give at most {MOST_PARAMETERS}")
    parameters = tuple(_parameter(name, values) for name, values in given.items())
    if (count := sum(len(parameter.values) for parameter in parameters)) > MOST_VALUES:
        raise UsageError(
            f"the parameters have {count:,} values in all; give at most {MOST_VALUES:,}"
        )
    return parameters


def require_identifiers(parameters: Sequence[Parameter]) -> None:
    for name in (parameter.name for parameter in parameters):
        if not (name.isascii() and name.isidentifier()):
            raise UsageError(f"the parameter {name!r} is no identifier; use letters, digits and _")


def _parameter(name: str, given: Iterable[Any]) -> Parameter:
    if not isinstance(name, str) or not name or name in _RESERVED:
        raise UsageError(f"a parameter cannot be named {name!r}; rename it")
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise UsageError(f"the parameter {name} is {given!r}; give a list of its values")
    values = [_value(name, value) for value in islice(given, MOST_VALUES + 1)]
    if not 0 < len(values) <= MOST_VALUES:
        count = f"more than {MOST_VALUES:,}" if values else "no"
        raise UsageError(f"the parameter {name} has {count} values; give 1 to {MOST_VALUES:,}")
    distinct = tuple(dict.fromkeys(values))
    # The search takes neighbours in the list for similar.
    if not any(isinstance(value, str) for value in distinct):
        distinct = tuple(sorted(distinct))
    return Parameter(name, distinct, values[0])


def _value(name: str, value: Any) -> Value:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is bool or (type(value) is int and -(2**63) <= value < 2**63):
        return value
    if (type(value) is float and math.isfinite(value)) or (
        type(value) is str and value.isprintable()
    ):
        return value
    raise UsageError(
        f"the parameter {name} has the value {value!r:.80}; give bools, 64-bit integers, finite "
        "floats or strings of one line"
    )


def conditions_of(given: str | Sequence[str], parameters: Sequence[Parameter]) -> tuple[str, ...]:
    texts = list(given) if isinstance(given, list | tuple) else [given]
    if len(texts) > MOST_CONDITIONS:
        raise UsageError(f"there are {len(texts):,} conditions; give at most {MOST_CONDITIONS}")
    if not all(isinstance(text, str) for text in texts):
        raise UsageError('a condition must be text; write it as in "TILE % UNROLL == 0"')
    names = [parameter.name for parameter in parameters]
    return tuple(Expression(str(text), names, "the condition").text for text in texts)


def sides_of(what: str, given: object, parameters: Sequence[Parameter]) -> tuple[str, ...]:
    """Up to three expressions, from a sequence or from one text with commas."""
    text = ", ".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    tree = Expression(text, [parameter.name for parameter in parameters], f"the {what}").tree
    sides = tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree]
    if not 1 <= len(sides) <= 3:
        raise UsageError(f"the {what} has {len(sides)} sides; give 1 to 3")
    return tuple(map(ast.unparse, sides))


def tolerance_of(name: str, given: object) -> float | None:
    if given is None:
        return None
    if not isinstance(given, numbers.Real) or not 0 <= float(given) < math.inf:
        raise UsageError(f"{name} is {given!r}; give a number that is not negative")
    return float(given)
