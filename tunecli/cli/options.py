"""The options, and the layout of help, that several subcommands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from tunecli.errors import UsageError
from tunecli.reports.units import parse_duration

Function = TypeVar("Function", bound=Callable[..., Any])

# Whether a path can be read is left to the code that opens it, which has more to say about why not.
FILE = click.Path(readable=False, path_type=Path)
FOLDER = click.Path(file_okay=False, readable=False, path_type=Path)


class _Duration(click.ParamType):  # type: ignore[type-arg]  # Older clicks take no argument.
    name = "duration"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            return parse_duration(value) if isinstance(value, str) else float(value)
        except UsageError as error:
            self.fail(str(error), param, ctx)


DURATION = _Duration()


def examples(*commands: str) -> str:
    """A command's epilog. The backspace stops click from rewrapping the lines."""
    return "\b\nExamples:\n" + "\n".join(f"  {command}" for command in commands)


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document, and nothing else, on stdout."
)

TARGET_HELP = 'The hardware: llvm (this CPU), cuda, "llvm -mcpu=haswell", "cuda -arch=sm_90".'

_WORKLOAD_OPTIONS = (
    click.option(
        "--threads",
        type=click.IntRange(min=1),
        metavar="N",
        help="CPU threads, short for the target's -num-cores.  [default: the usable cores]",
    ),
    click.option(
        "--input-shapes",
        metavar="SHAPES",
        help='Bind the shapes of inputs, as in "input_ids:[1,128] attention_mask:[1,128]".',
    ),
    click.option(
        "--dim",
        "dims",
        multiple=True,
        metavar="NAME=SIZE",
        help="Give an axis a size (1), a range (1..512) or some sizes (1,8,32). May be repeated.",
    ),
    click.option(
        "--samples",
        type=FILE,
        metavar="DIR",
        help="Real inputs, which give the sizes: .npz files, or ONNX's test_data_set_* folders.",
    ),
    click.option(
        "--text",
        type=FILE,
        metavar="FILE",
        help="Plain text, from which a decoder's samples are made.",
    ),
    click.option(
        "--tokenizer",
        type=FILE,
        metavar="FILE",
        help="For --text.  [default: the tokenizer.json beside the model, or in the folder above]",
    ),
    click.option(
        "--library",
        type=FOLDER,
        metavar="DIR",
        help="The config library.  [default: $TUNECLI_LIBRARY, or the user's data folder]",
    ),
    click.option("--no-library", is_flag=True, help="Neither read nor write the config library."),
    click.option(
        "--plugin",
        "plugins",
        multiple=True,
        type=FILE,
        metavar="FILE",
        help="A Python file that registers templates. May be repeated.",
    ),
)


def workload_options(function: Function) -> Function:
    """Adds the threads, the sizes, the samples or the text, the library and the plugins."""
    for option in reversed(_WORKLOAD_OPTIONS):
        function = option(function)
    return function


def chosen_library(library: Path | None, no_library: bool) -> Path | bool:
    """The folder that was named, True for the default one, or False for none."""
    if library is not None and no_library:
        raise UsageError("--library and --no-library contradict each other; give one of them")
    return library or not no_library
