import pytest

from tests.graph.lowering import operator_table as table

REMEDY = "run: python -m tests.graph.lowering.operator_table"


def test_the_manual_lists_every_rule():
    page = table.PAGE.read_text()
    assert page == table.with_section(page, "direct", table.direct_table()), REMEDY


def test_the_manual_lists_the_function_bodies():
    page = table.PAGE.read_text()
    if f"In {table.VERSION}:" not in page:
        pytest.skip("the list was made from another release of onnx")
    assert page == table.with_section(page, "functions", table.function_list()), REMEDY
