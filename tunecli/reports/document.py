"""What `report --json` prints."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tunecli.records.summary import TuningSummary
from tunecli.reports.baseline import Comparison
from tunecli.reports.causes import causes
from tunecli.reports.failures import find_trial
from tunecli.reports.importance import influences


def report_document(
    summaries: Sequence[TuningSummary],
    comparisons: Sequence[Comparison],
    *,
    failures: bool,
    trial: int | None,
) -> dict[str, Any]:
    """One run's summary with what else was asked for, or several of those under `runs`."""
    documents = []
    for index, summary in enumerate(summaries):
        document = summary.to_json()
        if len(summaries) > 1:
            document["log"] = summary.log
        if found := influences(summary):
            document["parameters"] = msgspec.to_builtins(found)
        if failures:
            document["causes"] = [cause.to_json() for cause in causes(summary)]
        if trial is not None:
            document["trial"] = msgspec.to_builtins(find_trial(summary, trial))
        if comparisons:
            document["baseline"] = comparisons[index].to_json()
        documents.append(document)
    return documents[0] if len(documents) == 1 else {"runs": documents}
