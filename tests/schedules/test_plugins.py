import re
import traceback
from pathlib import Path

import pytest

from tests.kernel_harness import assert_matches_reference, host_targets, random_config
from tunecli.errors import PluginError
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import Matmul
from tunecli.schedules.plugins import install_plugins, load_plugins, read_plugins
from tunecli.schedules.registry import built_in_templates, space_for, template_named, templates

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/plugins/row_matmul.py"
TEMPLATE = """from tunecli.plugin import Template, register
@register
class Mine(Template):
    name = "mine"
    supports = knobs = lambda *arguments: None
    def emit(self, *arguments):
        raise ValueError("größe")
"""


@pytest.fixture(autouse=True)
def no_plugins_afterwards():
    yield
    load_plugins([])


@pytest.mark.parametrize(
    "task",
    [
        Matmul(1, 1, 1),
        Matmul(13, 31, 37, Epilogue(True, "before", "relu")),
        Matmul(7, 64, 130, Epilogue(False, "after", "gelu")),
    ],
)
def test_the_example_is_right(task):
    load_plugins([EXAMPLE])
    for target in host_targets()[:2]:
        assert_matches_reference(task, random_config(task, target, "row_matmul", task.m), target)


def test_the_manuals_template_is_right(tmp_path):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/templates.md").read_text(), re.S)[1]
    (tmp_path / "mine.py").write_text(source)
    load_plugins([tmp_path / "mine.py"])
    task, target = Matmul(5, 9, 21), host_targets()[0]
    assert_matches_reference(task, space_for(task, target).defaults[0], target)


def test_a_later_load_replaces_an_earlier_one():
    task, target = Matmul(8, 8, 8), host_targets()[0]
    load_plugins([EXAMPLE, EXAMPLE])
    assert "row_matmul" in space_for(task, target).families
    load_plugins([])
    assert "row_matmul" not in space_for(task, target).families


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_traceback_shows_the_users_line_even_without_the_file(tmp_path, encoding):
    path = tmp_path / "my plugin.py"
    path.write_text(TEMPLATE, encoding=encoding, newline="\r\n")
    plugins = read_plugins([path])
    path.unlink()
    install_plugins(plugins)
    with pytest.raises(ValueError) as raised:
        template_named("mine").emit()
    text = "".join(traceback.format_exception(raised.value))
    assert f'"{path}", line 7' in text and 'raise ValueError("größe")' in text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "registers no template"),
        (b"x = 1\ndef (", "line 2: SyntaxError"),
        (b"\n\nimport no_such_module", "line 3: ModuleNotFoundError"),
        (b"raise SystemExit(0)", "line 1: SystemExit"),
        (b"\xff\xfe\x00", "not Python text"),
        (b"a\x00b", "cannot load|not Python text"),
        (TEMPLATE.replace('name = "mine"', "").encode(), "give Mine a name"),
        (TEMPLATE.replace("def emit", "def other").encode(), "abstract.*emit"),
        (TEMPLATE.replace("(Template)", "").encode(), "subclass of Template"),
        (TEMPLATE.replace("mine", built_in_templates()[0].name).encode(), "built-in"),
        (TEMPLATE.encode() + b"1 / 0", "line 8: ZeroDivisionError"),
    ],
    ids=range(11),
)
def test_a_bad_plugin_is_named_and_leaves_nothing_behind(tmp_path, source, message):
    (tmp_path / "bad.py").write_bytes(source)
    with pytest.raises(PluginError, match=f"bad.py.*({message})|({message}).*bad.py"):
        load_plugins([tmp_path / "bad.py"])
    assert templates() == built_in_templates()


def test_a_missing_file_and_a_name_used_twice_are_errors(tmp_path):
    with pytest.raises(PluginError, match="cannot read"):
        load_plugins([tmp_path / "none.py"])
    for name in "ab":
        (tmp_path / f"{name}.py").write_text(TEMPLATE, encoding="utf-8")
    with pytest.raises(PluginError, match="both"):
        load_plugins([tmp_path / "a.py", tmp_path / "b.py"])


def test_what_a_plugin_prints_stays_out_of_standard_output(tmp_path, capsys):
    (tmp_path / "chatty.py").write_text(TEMPLATE + "print('loaded')", encoding="utf-8")
    load_plugins([tmp_path / "chatty.py"])
    assert capsys.readouterr() == ("", "loaded\n")
