"""`tunecli resume`."""

from pathlib import Path
from typing import Any

import click

from tunecli import api
from tunecli.cli.options import DURATION, FILE, examples
from tunecli.cli.tuning_command import run_tuning, tuning_options


@click.command(
    "resume",
    short_help="Go on with a run from its log.",
    epilog=examples(
        "tunecli resume run.jsonl",
        "tunecli resume run.jsonl --time-budget 10m",
        "tunecli resume run.jsonl --trials 200 --run-timeout 60",
    ),
)
@click.argument("log", type=FILE)
@click.option("--trials", type=click.IntRange(min=0), metavar="N", help="Try N more candidates.")
@click.option("--time-budget", type=DURATION, help="Go on for this long, such as 90s, 10m or 2h.")
@click.option(
    "--samples",
    type=FILE,
    metavar="DIR",
    help="Where the samples are now, for a run that is still choosing its precision.",
)
@tuning_options
def command(log: Path, verbose: bool, as_json: bool, **options: Any) -> None:
    """Go on with the run in LOG, with its options, its tried configs and its cost model.

    Without a budget of its own, this finishes the run's.
    """
    run_tuning(
        lambda view: api.resume(log, on_record=view, **options),
        verbose=verbose,
        as_json=as_json,
        resumed=log,
    )
