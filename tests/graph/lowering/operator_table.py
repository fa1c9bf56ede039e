"""Rewrites the tables in docs/operators.md: `python -m tests.graph.lowering.operator_table`."""

import re
from pathlib import Path

import onnx
from onnx import defs

from tunecli.graph.lowering.rules import RULES

PAGE = Path(__file__).parents[3] / "docs" / "operators.md"
VERSION = f"onnx {'.'.join(onnx.__version__.split('.')[:2])}"
REWRITTEN = {"Bernoulli"}


def names(op_types):
    return ", ".join(f"`{name}`" for name in op_types)


def direct_table():
    groups = {}
    for name, rule in sorted(RULES.items()):
        inputs = defs.get_schema(name).inputs if rule.static else ()
        groups.setdefault((names(inputs[at].name for at in rule.static), rule.limits), []).append(
            name
        )
    rows = [
        f"| {names(group)} | {static} | {limits} |" for (static, limits), group in groups.items()
    ]
    return "\n".join(
        ["| Operators | Inputs that must be constants | Falls back on |", "|---|---|---|", *rows]
    )


def function_list():
    schemas = (schema for schema in defs.get_all_schemas() if not schema.domain)
    with_bodies = {
        one.name for one in schemas if one.has_function or one.has_context_dependent_function
    }
    return f"In {VERSION}: {names(sorted(with_bodies - RULES.keys() - REWRITTEN))}."


def with_section(page, name, text):
    pattern = rf"(<!-- {name} -->\n).*?(<!-- end of {name} -->)"
    changed, count = re.subn(
        pattern, lambda found: f"{found[1]}{text}\n{found[2]}", page, flags=re.S
    )
    assert count == 1
    return changed


if __name__ == "__main__":
    page = with_section(PAGE.read_text(), "direct", direct_table())
    PAGE.write_text(with_section(page, "functions", function_list()))
