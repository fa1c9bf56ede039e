"""`tunecli library`."""

from __future__ import annotations

from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tunecli.cli.options import FILE, FOLDER, Function, examples, json_option
from tunecli.errors import UsageError

if TYPE_CHECKING:
    from tunecli.records.effort import Effort
    from tunecli.records.library import Library
    from tunecli.records.library_entry import Entry

_library_option = click.option(
    "--library",
    "folder",
    type=FOLDER,
    metavar="DIR",
    help="The config library.  [default: $TUNECLI_LIBRARY, or the user's data folder]",
)


def _filter_options(function: Function) -> Function:
    task = click.option("--task", metavar="PATTERN", help='Only tasks named like "conv2d_*".')
    target = click.option("--target", metavar="TARGET", help="Only this target; llvm is this CPU.")
    return target(task(function))


@click.group(
    "library",
    short_help="List, add to, export or prune the config library.",
    epilog=examples(
        "tunecli library list",
        "tunecli library add run.jsonl --library configs",
        "tunecli library export -o configs.jsonl",
        "tunecli library prune",
    ),
)
@_library_option
def command(folder: Path | None) -> None:
    """The best config of each task that was tuned, by target. `tune` and `compile` use it."""


@command.command("list", epilog=examples('tunecli library list --target llvm --task "matmul_*"'))
@_filter_options
@_library_option
@json_option
def list_entries(target: str | None, task: str | None, folder: Path | None, as_json: bool) -> None:
    """Show the entries, and how thoroughly each was tuned."""
    import msgspec

    from tunecli.cli.output import print_json, say, stdout_console
    from tunecli.reports.listing import Listing, Row
    from tunecli.reports.units import counted, format_ratio, format_time

    library = _open(folder)
    entries = sorted(_select(library, target, task), key=lambda entry: (entry.target, entry.task))
    if as_json:
        print_json({"library": str(library.folder), "entries": msgspec.to_builtins(entries)})
        return
    for name, group in groupby(entries, key=lambda entry: entry.target):
        rows = [
            Row(
                entry.task,
                (
                    format_time(entry.best_s),
                    format_ratio(entry.default_s and entry.default_s / entry.best_s),
                    f"{entry.trials:,}",
                    _thoroughness(entry.effort),
                ),
            )
            for entry in group
        ]
        stdout_console().print(Listing(name, ("Best", "Speed-up", "Trials", "Search"), rows), "")
    say(f"{counted(len(entries), 'config')} in {library.folder}")


@command.command(epilog=examples("tunecli library add run.jsonl ../team/configs"))
@click.argument("sources", nargs=-1, required=True, type=FILE)
@_library_option
@json_option
def add(sources: tuple[Path, ...], folder: Path | None, as_json: bool) -> None:
    """Take in logs, other libraries or exported files.

    Only configs that were checked and timed enter. Of two for one task, the better stays.
    """
    from tunecli.cli.output import print_json, say
    from tunecli.configs.library_maintenance import offers_in

    library = _open(folder)
    changes = library.add([offer for source in sources for offer in offers_in(source)])
    if as_json:
        print_json(asdict(changes))
    else:
        counts = ", ".join(f"{count:,} {name}" for name, count in asdict(changes).items())
        say(f"{library.folder}: {counts}")


@command.command(epilog=examples("tunecli library export --target llvm -o configs.jsonl"))
@click.argument("destination", required=False, type=FILE)
@click.option("-o", "--output", type=FILE, metavar="PATH", help="The same as DESTINATION.")
@_filter_options
@_library_option
def export(
    destination: Path | None,
    output: Path | None,
    target: str | None,
    task: str | None,
    folder: Path | None,
) -> None:
    """Write entries as JSON lines that `library add` reads.

    They go to standard output, or to a file, or into DESTINATION if it is a folder.
    """
    from tunecli.cli.output import note
    from tunecli.configs.library_maintenance import export_entries, exported_text
    from tunecli.files import require_unread
    from tunecli.records.library import library_files
    from tunecli.reports.units import counted

    if destination and output:
        raise UsageError("both DESTINATION and -o are given; keep one")
    library = _open(folder)
    entries, place = _select(library, target, task), destination or output
    if place is None or str(place) == "-":
        click.echo(exported_text(entries), nl=False)
    else:
        require_unread(place, library_files(library.folder))
        export_entries(entries, place)
        note(f"Exported {counted(len(entries), 'config')} to {place}")


@command.command(
    epilog=examples("tunecli library prune", 'tunecli library prune --target "llvm -num-cores=4"')
)
@_filter_options
@click.option("--dry-run", is_flag=True, help="Say what would go, and change nothing.")
@_library_option
@json_option
def prune(
    target: str | None, task: str | None, dry_run: bool, folder: Path | None, as_json: bool
) -> None:
    """Remove stale entries and damaged lines, or all entries that match --target and --task."""
    from tunecli.cli.output import print_json, say
    from tunecli.configs.library_maintenance import is_stale
    from tunecli.reports.units import counted

    library = _open(folder)
    filtered = target is not None or task is not None
    unwanted = _select(library, target, task).__contains__ if filtered else is_stale
    lines = library.prune(unwanted, dry_run)
    entries = [line.entry for line in lines if line.entry]
    damaged = len(lines) - len(entries)
    if as_json:
        removed = [{"task": entry.task, "target": entry.target} for entry in entries]
        print_json({"removed": removed, "damaged_lines": damaged, "dry_run": dry_run})
        return
    for entry in entries:
        say(f"{entry.task} for {entry.target}")
    verb = "Would remove" if dry_run else "Removed"
    say(f"{verb} {counted(len(entries), 'config')} and {counted(damaged, 'damaged line')}")


def _open(folder: Path | None) -> Library:
    """`--library` may come before the subcommand or after it."""
    from tunecli.records.library import Library, default_folder

    parent = click.get_current_context().parent
    return Library(folder or (parent.params["folder"] if parent else None) or default_folder())


def _select(library: Library, target: str | None, task: str | None) -> list[Entry]:
    from fnmatch import fnmatchcase

    from tunecli.targets.parse import parse_target

    entries = library.entries(None if target is None else parse_target(target))
    return [entry for entry in entries if task is None or fnmatchcase(entry.task, task)]


def _thoroughness(effort: Effort) -> str:
    if effort.exhausted:
        return "exhausted"
    if effort.patience:
        return "converged"
    return "finished" if effort.trials_per_task or effort.seconds_per_task else "partial"
