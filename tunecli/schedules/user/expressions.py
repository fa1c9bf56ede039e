"""Users' expressions, which are data: Python's arithmetic and logic, in bounded time and memory."""

import ast
import math
import operator
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Any

import numpy as np
from simpleeval import DEFAULT_OPERATORS, EvalWithCompoundTypes, InvalidExpression

from tunecli.errors import UsageError
from tunecli.ops.task import Array
from tunecli.suggestions import suggestion

_LONGEST_TEXT = 100_000
_MOST_BITS = 1024
_MOST_ITEMS = 100_000
_MOST_COLUMN_STEPS = 2000
_EXACT = 2.0**53
"""Below this, arithmetic on floats gives what Python's on whole numbers does."""
_MISTAKES = (InvalidExpression, ArithmeticError, LookupError, TypeError, ValueError)
_SYNTAX = (
    *(ast.Constant, ast.Name, ast.UnaryOp, ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.Call, ast.Subscript, ast.List, ast.Tuple, ast.ListComp, ast.GeneratorExp),
    *(ast.comprehension, ast.expr_context, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


class _TooCostlyError(InvalidExpression):  # type: ignore[misc]
    def __str__(self) -> str:
        return "it would take too much time or memory"


def _power(base: Any, exponent: Any) -> Any:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > _MOST_BITS:
        raise _TooCostlyError
    return base**exponent


def _remainder(dividend: Any, divisor: Any) -> Any:
    # On text this would format, to any width.
    if isinstance(dividend, str):
        raise TypeError("% takes numbers")
    return dividend % divisor


def _range(*bounds: int) -> list[int]:
    if range(*bounds)[_MOST_ITEMS:]:
        raise _TooCostlyError
    return list(range(*bounds))


_OPERATORS = {**DEFAULT_OPERATORS, ast.Pow: _power, ast.Mod: _remainder}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (abs, all, any, float, int, len, max, min)},
    **{function.__name__: function for function in (math.ceil, math.floor, math.gcd, math.log2)},
    "list": list,
    "pow": _power,
    "range": _range,
    "sum": lambda items: reduce(operator.add, map(operator.pos, items), 0),
    "sqrt": math.sqrt,
}


class _Bounded(EvalWithCompoundTypes):  # type: ignore[misc]
    """The library limits each operation. This also limits their sum."""

    steps_left = 0

    def _eval(self, node: ast.AST) -> Any:
        value = super()._eval(node)
        self._pay_for(value)
        return value

    def _pay_for(self, value: object) -> None:
        self.steps_left -= 1 + len(value) // 64 if isinstance(value, str | bytes) else 1
        if self.steps_left < 0 or (isinstance(value, int) and value.bit_length() > _MOST_BITS):
            raise _TooCostlyError
        if isinstance(value, list | tuple):
            for item in value:
                self._pay_for(item)


class _Columnwise(EvalWithCompoundTypes):  # type: ignore[misc]
    """Evaluates many configs at once. Names stand for columns of floats or of words."""

    def __init__(self, columns: Mapping[str, Array]) -> None:
        operators = {
            **DEFAULT_OPERATORS,
            ast.Add: np.add,
            ast.Mult: np.multiply,
            ast.Pow: np.float_power,
            ast.Mod: np.mod,
            ast.Not: np.logical_not,
            ast.In: lambda column, choices: _either(column == choice for choice in choices),
            ast.NotIn: lambda column, choices: ~_either(column == choice for choice in choices),
            **{
                node: _on_integers(function)
                for node, function in (
                    (ast.BitAnd, operator.and_),
                    (ast.BitOr, operator.or_),
                    (ast.BitXor, operator.xor),
                )
            },
        }
        functions = {
            "abs": np.abs,
            "ceil": np.ceil,
            "floor": np.floor,
            "int": np.trunc,
            "log2": np.log2,
            "pow": np.float_power,
            "sqrt": np.sqrt,
            "gcd": _on_integers(np.gcd),
            "all": lambda items: reduce(np.logical_and, _listed(items), np.True_),
            "any": lambda items: _either(_listed(items)),
            "sum": lambda items: reduce(np.add, _listed(items), 0),
            "min": lambda *items: reduce(np.minimum, items if items[1:] else _listed(*items)),
            "max": lambda *items: reduce(np.maximum, items if items[1:] else _listed(*items)),
        }
        super().__init__(operators, functions, columns)
        self.doubtful: Any = False
        """The rows that divided by zero or left the exact range, even in a branch not taken."""
        self._steps_left = _MOST_COLUMN_STEPS

    def _eval(self, node: ast.AST) -> Any:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise _TooCostlyError
        # A column would be taken for the list, where each of its rows is a config of its own.
        for part in (node.value,) if isinstance(node, ast.Subscript) else _loops(node):
            _listed(self._eval(part))
        value = super()._eval(node)
        if isinstance(value, list | tuple):
            if any(isinstance(item, list | tuple) for item in value):
                raise TypeError("nested lists have no columnwise form")
        elif isinstance(value, np.ndarray | np.bool_) and value.dtype == bool:
            return value.astype(float)
        elif not isinstance(value, str) and np.asarray(value).dtype != object:
            self.doubtful = self.doubtful | ~(np.abs(value) < _EXACT)
        return value

    def _eval_boolop(self, node: ast.BoolOp) -> Any:
        def step(first: Any, second: Any) -> Any:
            return np.where(first, *((second, first) if is_and else (first, second)))

        is_and = isinstance(node.op, ast.And)
        return reduce(step, map(self._eval, node.values))

    def _eval_compare(self, node: ast.Compare) -> Any:
        sides = [self._eval(side) for side in (node.left, *node.comparators)]
        for relation, right in zip(node.ops, sides[1:], strict=True):
            member = isinstance(relation, ast.In | ast.NotIn)
            if member != isinstance(right, list | tuple) or isinstance(sides[0], list | tuple):
                raise TypeError("only a list of choices has a columnwise form")
        tests = (self.operators[type(relation)] for relation in node.ops)
        return reduce(np.logical_and, map(operator.call, tests, sides, sides[1:]))

    def _eval_ifexp(self, node: ast.IfExp) -> Any:
        return np.where(*map(self._eval, (node.test, node.body, node.orelse)))


def _loops(node: ast.AST) -> list[ast.expr]:
    """What a comprehension walks over."""
    loops: list[ast.comprehension] = getattr(node, "generators", [])
    if any(loop.ifs for loop in loops):
        raise TypeError("a filter has no columnwise form")
    return [loop.iter for loop in loops]


def _listed(items: Any) -> Any:
    if not isinstance(items, list | tuple):
        raise TypeError("only a written list has a columnwise form")
    return items


def _either(tests: Any) -> Any:
    return reduce(np.logical_or, tests, np.False_)


def _on_integers(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda *sides: function(*(np.asarray(side).astype(np.int64) for side in sides)) * 1.0


class Expression:
    """`steps` bounds one evaluation, in nodes and list items. `what` names it in messages."""

    def __init__(self, text: str, known: Collection[str], what: str, steps: int = 2000) -> None:
        self.text, self._what, self._steps = text.strip(), what, steps
        if len(text) > _LONGEST_TEXT:
            raise self.refusal(f"it is longer than {_LONGEST_TEXT:,} characters")
        try:
            self.tree = ast.parse(f"({self.text}\n)", mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise self.refusal("it is not a Python expression") from error
        nodes = list(ast.walk(self.tree))
        if foreign := next((node for node in nodes if not isinstance(node, _SYNTAX)), None):
            raise self.refusal(f"{type(foreign).__name__} syntax is not allowed")
        names = [node for node in nodes if isinstance(node, ast.Name)]
        local = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        for name in names:
            if name.id not in known and name.id not in local and name.id not in _FUNCTIONS:
                raise self.refusal(f"{name.id} is unknown.{suggestion(name.id, list(known))}")
        self.names = tuple(dict.fromkeys(name.id for name in names if name.id in known))
        self._evaluator = _Bounded(_OPERATORS, dict(_FUNCTIONS))
        self.steps_taken = 0

    def value(self, names: Mapping[str, Any]) -> Any:
        """Raises ZeroDivisionError, which may be one config's fault alone, or else UsageError."""
        self._evaluator.names, self._evaluator.steps_left = names, self._steps
        try:
            return self._evaluator.eval(self.text, self.tree)
        except ZeroDivisionError:
            raise
        except _MISTAKES as error:
            raise self.refusal(str(error)) from error
        except RecursionError as error:
            raise self.refusal("it is nested too deeply") from error
        finally:
            self.steps_taken += self._steps - self._evaluator.steps_left

    def may_hold(self, columns: Mapping[str, Array]) -> Array | None:
        """False for rows where it is surely false. None where it has no columnwise form."""
        evaluator = _Columnwise(columns)
        try:
            with np.errstate(all="ignore"):
                truth = np.asarray(evaluator.eval(self.text, self.tree)).astype(bool)
        except (*_MISTAKES, RecursionError):
            return None
        return truth | evaluator.doubtful

    def refusal(self, cause: str) -> UsageError:
        shown = self.text if len(self.text) <= 200 else f"{self.text[:200]}..."
        return UsageError(
            f"cannot evaluate {self._what} {shown!r}: {cause.rstrip('.')}"
            f"{'' if cause.endswith('?') else '.'} Use the parameters' names, numbers, Python's "
            "operators, and functions such as min, max and range"
        )
