"""Teaching the search with the trials of other runs."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from pathlib import Path

from tunecli.errors import UnsupportedError
from tunecli.ops.codec import decode_task
from tunecli.ops.task import Task
from tunecli.records.reader import read_records
from tunecli.records.target_keys import is_for
from tunecli.records.task_state import trial_time_s
from tunecli.records.types import Run, TaskInfo, TaskList, Trial
from tunecli.schedules.space import Space
from tunecli.search.history import History
from tunecli.search.searcher import Searcher
from tunecli.targets.target import Target

_logger = logging.getLogger(__name__)
_NEWEST = 2000
"""The trials that are taken from all the logs together. The cost model keeps no more."""


def warm_start(
    logs: Sequence[Path], target: Target, space_of: Callable[[Task], Space], searcher: Searcher
) -> list[History]:
    """One history for each task of each run, as each has its own scale of time."""
    histories = []
    for info, trials in _timed_trials(logs, target):
        try:
            history = History(space_of(decode_task(info.definition)), seed=0)
        except (ValueError, UnsupportedError) as error:
            _logger.debug("the trials of %s are of no use: %s", info.name, error)
            continue
        for trial in trials:
            if config := history.space.current(trial.config):
                searcher.observe(history, config, trial_time_s(trial))
        histories.append(history)
    return histories


def _timed_trials(logs: Sequence[Path], target: Target) -> list[tuple[TaskInfo, list[Trial]]]:
    runs: list[dict[str, TaskInfo]] = []
    newest: deque[tuple[int, Trial]] = deque(maxlen=_NEWEST)
    usable = False
    for log in logs:
        for record in read_records(log, "--records", warn=_logger.debug):
            if isinstance(record, TaskList) and usable:
                runs[-1] = {task.name: task for task in record.tasks}
            elif isinstance(record, Run):
                usable = is_for(record, target)
                runs.append({task.name: task for task in record.tasks} if usable else {})
                if not usable:
                    _logger.warning("%s was tuned for %s, so it is not used", log, record.target)
            elif isinstance(record, Trial) and record.task in runs[-1] and trial_time_s(record):
                newest.append((len(runs) - 1, record))
    grouped = defaultdict(list)
    for run, trial in newest:
        grouped[run, trial.task].append(trial)
    return [(runs[run][task], trials) for (run, task), trials in grouped.items()]
