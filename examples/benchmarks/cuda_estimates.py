"""How well each template's estimate matches the trials in some logs, for fitting it to a GPU.

python examples/benchmarks/cuda_estimates.py gpu-logs/*.jsonl --csv trials.csv
"""

import argparse
import csv
import json
import statistics
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from tunecli.errors import TunecliError
from tunecli.ops.codec import decode_task
from tunecli.records.reader import read_records
from tunecli.records.target_keys import run_target
from tunecli.records.types import Run, TaskList, Trial
from tunecli.schedules.registry import space_for, template_named


def timed_trials(log):
    """A row for each, with the features that today's template gives its config."""
    tasks = {}
    for record in read_records(log, "the log"):
        if isinstance(record, Run):
            target = run_target(record)
        if isinstance(record, Run | TaskList):
            tasks |= {task.name: decode_task(task.definition) for task in record.tasks}
        elif isinstance(record, Trial) and record.times_s:
            task = tasks[record.task]
            if config := space_for(task, target).current(record.config):
                features = template_named(config["template"]).features(task.typical, config, target)
                yield {
                    "task": record.task,
                    "template": config["template"],
                    "config": json.dumps(config),
                    "time_s": statistics.median(record.times_s),
                    **asdict(features),
                }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("logs", nargs="+", type=Path)
    parser.add_argument("--csv", type=Path, help="a new file for every trial's time and features")
    options = parser.parse_args()
    try:
        rows = [row for log in options.logs for row in timed_trials(log)]
    except TunecliError as error:
        sys.exit(str(error))
    if not rows:
        sys.exit("the logs hold no timed trial")
    by_template = defaultdict(lambda: defaultdict(list))
    for row in rows:
        by_template[row["template"]][row["task"]].append((row["estimate_s"], row["time_s"]))
    print("| Template | Trials | Time over estimate | Best estimate's time over the best time |")
    print("|---|---|---|---|")
    for template, tasks in sorted(by_template.items()):
        ratios = [time_s / estimate_s for pairs in tasks.values() for estimate_s, time_s in pairs]
        losses = [min(pairs)[1] / min(time_s for _, time_s in pairs) for pairs in tasks.values()]
        figures = " | ".join(f"{statistics.geometric_mean(own):.2f}" for own in (ratios, losses))
        print(f"| {template} | {len(ratios)} | {figures} |")
    if options.csv:
        with options.csv.open("x", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
