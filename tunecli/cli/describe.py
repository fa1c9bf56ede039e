"""`tunecli describe`."""

from pathlib import Path

import click

from tunecli.cli.options import FILE, examples, json_option


@click.command(
    "describe",
    short_help="Show this machine, or the one that a log records.",
    epilog=examples(
        "tunecli describe", "tunecli describe run.jsonl", "tunecli describe run.jsonl --diff"
    ),
)
@click.argument("log", type=FILE, required=False)
@click.option("--diff", is_flag=True, help="Show what differs between the log and this machine.")
@json_option
def command(log: Path | None, diff: bool, as_json: bool) -> None:
    """Show the hardware, software and settings that decide a kernel's speed.

    With a LOG, show those that it records, the model's hash, and the command that repeats the run.
    """
    from tunecli.cli.output import print_json, say, stdout_console
    from tunecli.reports import environment
    from tunecli.reports.listing import labelled
    from tunecli.reports.terminal import differences_view

    if as_json:
        print_json(environment.describe(log, diff=diff))
        return
    console = stdout_console()
    if log is None:
        console.print(labelled(environment.machine_facts(environment.describe(diff=diff))))
        return
    for index, run in enumerate(environment.recorded_runs(log)):
        if index:
            say("")
        if diff:
            console.print(differences_view(environment.differences_today(run)))
            continue
        facts = [*environment.run_facts(run), *environment.machine_facts(run.environment)]
        console.print(labelled(facts))
        if run.command:
            say("\nTo repeat the run:", style="bold")
            say(f"  {run.command}")
