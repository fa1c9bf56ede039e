"""The command that repeats a run, after `resume` has given it other budgets."""

import math
import re

from msgspec.structs import replace

from tunecli.records.types import Options, Run

# `repeat_command` writes the budgets just before these, which every command has.
_BUDGETS = re.compile(
    r"(?: --trials \d+)?(?: --time-budget [\d.]+s)?"
    r"(?=(?: --early-stopping \d+)? --seed \d+ --tuner )"
)


def with_budgets(run: Run, resumed: Options) -> Run:
    """The budgets of a `resume` line are totals, so one `tune` with them repeats the whole run."""
    trials, seconds = resumed.trials, resumed.time_budget_s
    if (trials, seconds) == (run.options.trials, run.options.time_budget_s):
        return run
    flags = "" if trials is None else f" --trials {trials}"
    if seconds is not None and math.isfinite(seconds):
        flags += f" --time-budget {math.ceil(seconds)}s"
    return replace(run, command=_BUDGETS.sub(flags, run.command, count=1))
