"""`tunecli exec`."""

from pathlib import Path

import click

from tunecli.cli.options import FILE, examples


@click.command(
    "exec",
    short_help="Run a program with tunecli in place of ONNX Runtime.",
    context_settings={"allow_interspersed_args": False},
    epilog=examples(
        "tunecli exec --records run.jsonl -- python app.py",
        "tunecli exec -- gunicorn --workers 4 app:server",
    ),
)
@click.option(
    "--records",
    multiple=True,
    type=FILE,
    metavar="LOG",
    help="Take this log's configs, and its precision for the models it names. May be repeated.",
)
@click.argument("program", metavar="-- COMMAND...", nargs=-1, required=True)
def command(records: tuple[Path, ...], program: tuple[str, ...]) -> None:
    """Run COMMAND, whose Python processes get tunecli's sessions in place of ONNX Runtime's.

    A model that tunecli cannot compile, or that a log measured slower, stays on ONNX Runtime.
    The streams, the signals and the exit code are the command's own.
    """
    from tunecli.programs.launch import become, serving_environment
    from tunecli.session.logs import checked_logs

    become(program, serving_environment(checked_logs(records)))
