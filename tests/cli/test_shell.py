"""How the command behaves in a shell, whatever the subcommand."""

import os
import pty
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from rich.console import Console

from tests.made_up_logs import header, timed, tunecli, whole_run, write_log
from tunecli.cli.main import SUBCOMMANDS, main
from tunecli.records.summary import summarize
from tunecli.reports.terminal import summary_view

COMMAND = [sys.executable, "-m", "tunecli"]


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "run.jsonl", whole_run())


def every_command(group=main, path=()):
    yield path, group
    if isinstance(group, click.Group):
        context = click.Context(group)
        for name in group.list_commands(context):
            yield from every_command(group.get_command(context, name), (*path, name))


def test_every_command_has_examples_and_explains_each_option():
    for path, command in every_command():
        assert f"tunecli {' '.join(path)}" in tunecli(*path, "--help").stdout.split("Examples:")[1]
        assert all(one.help for one in command.params if isinstance(one, click.Option)), path


def test_help_imports_nothing_slow():
    script = (
        "import sys; from tunecli.cli.main import main\n"
        "main(['--help'], standalone_mode=False); print(*sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    modules = set(output.split())
    assert {f"tunecli.cli.{name}" for name in SUBCOMMANDS} <= modules
    assert not modules & {"numpy", "onnx", "llvmlite", "xgboost", "rich", "msgspec", "psutil"}


def test_windows_is_refused_with_a_remedy(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    result = tunecli("tune", "resnet18")
    assert result.exit_code == 2 and "WSL" in result.stderr


def test_version():
    assert tunecli("--version").stdout.startswith("tunecli 0.")


@pytest.mark.parametrize(
    ("arguments", "suggestion"),
    [(["reprot"], "'report'"), (["TUNE"], "'tune'"), (["report", "x", "--failres"], "--failures")],
)
def test_a_misspelt_name_gets_a_suggestion(arguments, suggestion):
    result = tunecli(*arguments)
    assert result.exit_code == 2 and suggestion in result.stderr.split("Did you mean")[1]


@pytest.mark.parametrize(
    ("words", "completion"), [("tunecli desc", "describe"), ("tunecli report --ht", "--html")]
)
def test_completion(words, completion):
    variables = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    result = CliRunner().invoke(main, env={"_TUNECLI_COMPLETE": "bash_complete", **variables})
    assert result.stdout.split() == [f"plain,{completion}"]


@pytest.mark.parametrize("width", [12, 40, 80, 100, 160])
def test_a_narrow_terminal_loses_no_name_or_figure(tmp_path, width):
    name = "conv2d_1x224x224x3_7x7x64_stride2_pad3_bias_relu"
    log = write_log(tmp_path / "run.jsonl", [header([(name, 3, 10**9)]), timed(1, name, 0.0123)])
    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        console.print(summary_view(summarize(log), configs=True))
    assert max(map(len, capture.get().splitlines())) <= width
    squeezed = "".join(capture.get().split())
    assert all(fact in squeezed for fact in (name, "12.3ms", "81.3", "100%", "rows=1"))


def on_a_terminal(arguments, **variables):
    ours, theirs = pty.openpty()
    environment = {key: one for key, one in os.environ.items() if "COLOR" not in key}
    environment |= {"TERM": "xterm", **variables}
    with subprocess.Popen([*COMMAND, *arguments], stdout=theirs, env=environment):
        os.close(theirs)
        output = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    return output


def test_colour_is_for_terminals_and_obeys_no_color(log):
    arguments = ["report", log, "--failures"]
    assert b"31m" in on_a_terminal(arguments)
    plain = on_a_terminal(arguments, NO_COLOR="1")
    assert b"build_error" in plain and b"\x1b" not in plain
    assert "\x1b" not in tunecli(*arguments).output


@pytest.mark.parametrize(("flags", "code"), [([], 1), (["--json"], 1), (["--help"], 0)])
def test_a_closed_pipe_is_quiet_and_keeps_the_exit_code(log, tmp_path, flags, code):
    baseline = write_log(tmp_path / "main.jsonl", whole_run(0.5))
    reading, writing = os.pipe()
    os.close(reading)
    command = [*COMMAND, "report", log, "--baseline", baseline, "--max-regression", "5", *flags]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (code, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_message(log):
    with open("/dev/full", "w") as full:
        result = subprocess.run([*COMMAND, "report", log], stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (2, b"error: No space left on device\n")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_short_write_is_an_error(tmp_path, unbuffered):
    library = Path(__file__).parents[1] / "records" / "samples" / "library-v1"
    with open(tmp_path / "export", "w") as file:
        result = subprocess.run(
            [*COMMAND, "library", "export", "--library", library],
            stdout=file,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        )
    assert (result.returncode, result.stderr) == (2, b"error: File too large\n")


def test_an_odd_terminal_still_gets_the_report(tmp_path):
    log = write_log(tmp_path / "run.jsonl", [header([("卷积", 1, 1)])])
    environment = {**os.environ, "PYTHONIOENCODING": "ascii", "COLUMNS": "0"}
    result = subprocess.run([*COMMAND, "report", log], capture_output=True, env=environment)
    assert result.returncode == 0 and rb"\u5377" in result.stdout


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_gives_its_exit_code_and_no_traceback(tmp_path, number, code):
    os.mkfifo(tmp_path / "log")
    with subprocess.Popen(
        [*COMMAND, "report", tmp_path / "log"],
        stderr=subprocess.PIPE,
        # A shell starts its background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
    ) as process:
        with open(tmp_path / "log", "w"):  # Returns once the command is reading.
            process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == code
