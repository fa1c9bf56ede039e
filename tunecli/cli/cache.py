"""`tunecli cache`."""

from dataclasses import asdict
from datetime import datetime

import click

from tunecli.cli.options import examples, json_option


@click.group(
    "cache",
    short_help="List or clear the cache of compiled models.",
    epilog=examples("tunecli cache list", "tunecli cache clear"),
)
def command() -> None:
    """Models that sessions compiled, and copies of loaded .tcm files, in $TUNECLI_CACHE."""


@command.command("list", epilog=examples("tunecli cache list --json"))
@json_option
def list_entries(as_json: bool) -> None:
    """Show the entries, the most recently used first."""
    from tunecli.artifact.cache import Cache
    from tunecli.cli.output import print_json, say, stdout_console
    from tunecli.reports.listing import Listing, Row
    from tunecli.reports.units import ABSENT, counted, format_bytes

    cache = Cache()
    entries = cache.entries()
    if as_json:
        listed = list(map(asdict, entries))
        print_json({"cache": cache.folder, "limit_bytes": cache.limit_bytes, "entries": listed})
        return
    rows = [
        Row(
            entry.model or entry.file,
            (
                entry.target or ABSENT,
                format_bytes(entry.bytes),
                f"{datetime.fromtimestamp(entry.used):%Y-%m-%d %H:%M}",
            ),
        )
        for entry in entries
    ]
    if rows:
        stdout_console().print(Listing("Model", ("Target", "Size", "Last used"), rows), "")
    used, limit = format_bytes(sum(one.bytes for one in entries)), format_bytes(cache.limit_bytes)
    say(f"{counted(len(entries), 'model')} in {cache.folder}, using {used} of {limit}")


@command.command(epilog=examples("tunecli cache clear"))
@json_option
def clear(as_json: bool) -> None:
    """Remove every entry. Sessions that are running are not disturbed."""
    from tunecli.artifact.cache import Cache
    from tunecli.cli.output import print_json, say
    from tunecli.reports.units import counted, format_bytes

    cache = Cache()
    removed = cache.clear()
    if as_json:
        print_json({"cache": cache.folder, "removed": list(map(asdict, removed))})
    else:
        freed = format_bytes(sum(entry.bytes for entry in removed))
        say(f"Removed {counted(len(removed), 'model')} ({freed}) from {cache.folder}")
