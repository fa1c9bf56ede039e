"""The manual stays in step with the code."""

import re
import shlex
from pathlib import Path
from typing import get_args

import click
import pytest

from tests.cli.test_shell import every_command
from tunecli.cli.main import main
from tunecli.graph import limits
from tunecli.records import lines
from tunecli.records.types import PASSED, Status
from tunecli.targets.parse import MOST_THREADS

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def test_each_command_lists_exactly_its_flags():
    sections = re.split(r"(?m)^## ", (DOCS / "commands.md").read_text())
    tables = {one.partition("\n")[0]: re.findall(r"(?m)^\| (`-[^|]*)\|", one) for one in sections}
    flags = {}
    for path, command in list(every_command())[1:]:
        options = (one for one in command.params if isinstance(one, click.Option))
        flags.setdefault(path[0], set()).update(name for one in options for name in one.opts)
    for name, expected in flags.items():
        assert set(re.findall(r"`(--?[a-z0-9-]+)", " ".join(tables[name]))) == expected, name


def shown_commands():
    texts = [command.epilog or "" for _, command in every_command()]
    for page in PAGES:
        texts += re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text())
    for text in texts:
        yield from re.findall(r"(?m)^ *tunecli ([a-z][^|>&;\n]*)", text.replace("\\\n", " "))


def test_every_example_is_accepted():
    commands = list(shown_commands())
    assert len(commands) > 30
    for text in commands:
        command, context, words = main, click.Context(main), shlex.split(text, comments=True)
        while isinstance(command, click.Group):
            name, command, words = command.resolve_command(context, words)
        command.make_context(name, words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([\w./-]+)[#)]", page.read_text()):
        assert (page.parent / target).exists(), target


def test_every_failure_status_has_advice():
    text = (DOCS / "troubleshooting.md").read_text()
    assert set(re.findall(r"(?m)^### `(\w+)`", text)) == set(get_args(Status)) - PASSED


def test_the_stated_limits_are_the_real_ones():
    text = (DOCS / "limits.md").read_text()
    for limit in (
        f"{lines.LONGEST_LINE >> 20} MiB",
        f"{lines.DEEPEST_NESTING} levels",
        f"{limits.MAX_NODES:,}",
        f"{limits.MAX_NESTING} levels",
        f"{limits.MAX_RANK}",
        f"2^{limits.MAX_ELEMENTS.bit_length() - 1}",
        f"{MOST_THREADS:,}",
    ):
        assert f"| {limit} |" in text
