"""The `tunecli` command: finds a subcommand, and turns the way it ends into an exit code."""

import io
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NoReturn

import click

from tunecli.cli.options import examples
from tunecli.errors import TunecliError
from tunecli.reports.text import printable_lines
from tunecli.suggestions import suggestion
from tunecli.targets.cpu.system import require_supported

SUBCOMMANDS = (
    "record",
    "tune",
    "exec",
    "resume",
    "report",
    "describe",
    "compile",
    "run",
    "library",
    "cache",
)
"""Each is the `command` of the module of that name, which must be quick to import."""

_BAD_INPUT = 2
_SIGNALLED = 128


class _Tunecli(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"tunecli.cli.{cmd_name}").command if cmd_name in SUBCOMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        if name not in SUBCOMMANDS and not name.startswith("-") and not ctx.resilient_parsing:
            hint = suggestion(name, SUBCOMMANDS) or f" Use {', '.join(SUBCOMMANDS)}."
            ctx.fail(f"No such command {name!r}.{hint}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            require_supported()
            return super().invoke(ctx)
        except click.UsageError as error:
            # Some of click's messages quote an argument as it is.
            if (message := printable_lines(error.format_message())) != error.format_message():
                raise click.UsageError(message, error.ctx) from error
            raise
        except TunecliError as error:
            _stop(f"error: {error}", _BAD_INPUT)
        except BrokenPipeError:
            from tunecli.cli.output import discard

            discard(sys.stdout)
        except OSError as error:
            from tunecli.cli.output import discard

            discard(sys.stdout)
            place = f"{error.filename}: " if error.filename else ""
            _stop(f"error: {place}{error.strerror or error}", _BAD_INPUT)
        except MemoryError:
            _stop("error: out of memory; free some, or use a smaller workload", _BAD_INPUT)
        except KeyboardInterrupt:
            _stop("interrupted", _SIGNALLED + signal.SIGINT)


def _stop(message: str, code: int) -> NoReturn:
    from tunecli.cli.output import note

    note(message, style="red")
    raise SystemExit(code)


class _WarningPrinter(logging.Handler):
    """Shows the warnings that the rest of the package sends to `logging`."""

    def emit(self, record: logging.LogRecord) -> None:
        from tunecli.cli.output import warn

        warn(record.getMessage())


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Print warnings, and let SIGTERM unwind the stack so that temporary files are removed."""
    if isinstance(raw := getattr(sys.stdout, "buffer", None), io.FileIO):
        # Under PYTHONUNBUFFERED, what a short write leaves over would be dropped without an error.
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), sys.stdout.encoding)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logger, printer = logging.getLogger("tunecli"), _WarningPrinter(logging.WARNING)
    logger.addHandler(printer)
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNALLED + number))
    # A script's background job starts with SIGINT ignored, yet `kill -INT` must stop any stage.
    on_interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        signal.signal(signal.SIGINT, on_interrupt)
        logger.removeHandler(printer)


@click.group(
    "tunecli",
    cls=_Tunecli,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples(
        "tunecli tune model.onnx -o run.jsonl --time-budget 2m",
        "tunecli report run.jsonl --html run.html",
        "tunecli compile model.onnx --records run.jsonl -o model.tcm",
        "tunecli run model.tcm --compare model.onnx",
        'eval "$(_TUNECLI_COMPLETE=bash_source tunecli)"   # completion; also zsh, fish',
    ),
)
@click.version_option(package_name="tunecli", prog_name="tunecli", message="%(prog)s %(version)s")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Search for an ONNX model's fastest kernels on this hardware, and compile it with them."""
    ctx.with_resource(_as_a_command())
