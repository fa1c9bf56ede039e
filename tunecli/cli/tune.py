"""`tunecli tune`."""

from pathlib import Path
from typing import Any

import click

from tunecli import api
from tunecli.cli.options import (
    DURATION,
    FILE,
    TARGET_HELP,
    chosen_library,
    examples,
    workload_options,
)
from tunecli.cli.tuning_command import run_tuning, tuning_options

_WORKLOAD_ARGUMENTS = ("target", "threads", "input_shapes", "dims", "samples", "text", "tokenizer")


@click.command(
    "tune",
    short_help="Search for a workload's fastest kernels.",
    epilog=examples(
        "tunecli tune calls --max-error 1% -o run.jsonl",
        'tunecli tune calls --score "python evaluate.py" --max-score-drop 0.01 -o run.jsonl',
        "tunecli tune resnet18 --max-error 2% --time-budget 60s",
        "tunecli tune model.onnx -o run.jsonl --samples inputs/ --max-error 1%",
        "tunecli tune decoder.onnx -o run.jsonl --text corpus.txt --max-kl 0.03",
        "tunecli tune model.onnx -o run.jsonl --dim batch_size=1 --time-budget 2m",
        "tunecli tune model.onnx --tasks list",
        "tunecli tune kernel.t1.json --time-budget 60s",
        "tunecli tune matmul:m=128,k=384,n=1536 --trials 100",
        'tunecli tune model.onnx --target "cuda -arch=sm_90" --no-measure --trials 50',
    ),
)
@click.argument("workload")
@click.option(
    "-o",
    "--output",
    type=FILE,
    metavar="LOG",
    help="The log to write.  [default: named after the workload and the time]",
)
@click.option("--overwrite", is_flag=True, help="Replace the log if it exists.")
@click.option(
    "--trials", type=click.IntRange(min=0), metavar="N", help="Stop after N trials over all tasks."
)
@click.option(
    "--time-budget",
    type=DURATION,
    help="End the whole command in this time, such as 90s, 10m or 2h.",
)
@click.option(
    "--early-stopping",
    type=click.IntRange(min=1),
    metavar="N",
    help="End a task after N trials without a gain.",
)
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    default=0,
    show_default=True,
    metavar="N",
    help="Seeds the search and the test inputs.",
)
@click.option(
    "--tuner",
    type=click.Choice(["xgb", "ga", "random", "grid"], case_sensitive=False),
    default="xgb",
    show_default=True,
    help="The search strategy.",
)
@click.option("--tasks", metavar="list|0,2,5-7", help="List the tasks, or tune only these.")
@click.option("--no-measure", is_flag=True, help="Build and check each candidate, and time none.")
@click.option("--retune", is_flag=True, help="Search even the tasks that the library has finished.")
@click.option(
    "--records",
    "--tuning-records",
    "records",
    multiple=True,
    type=FILE,
    metavar="LOG",
    help="Start from an earlier run's trials. May be repeated.",
)
@click.option(
    "--max-error",
    metavar="ERROR",
    help="Lower layers' precision while the error on the samples stays within this, such as 1%.",
)
@click.option(
    "--max-kl",
    metavar="NATS",
    help="The same for the KL divergence of a decoder's or a classifier's logits, such as 0.03.",
)
@click.option(
    "--precision",
    metavar="LIST",
    help="The formats that the run may choose, such as int8,int16.  [default: all that pay]",
)
@click.option(
    "--score",
    metavar="COMMAND",
    help="Choose precision by this shell command, which prints a number last. More is better.",
)
@click.option(
    "--max-score-drop",
    type=float,
    metavar="X",
    help="How far below that of the models as given the score may fall.",
)
@click.option("--target", default="llvm", show_default=True, metavar="TARGET", help=TARGET_HELP)
@workload_options
@tuning_options
def command(
    workload: str,
    library: Path | None,
    no_library: bool,
    no_measure: bool,
    verbose: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Search for the fastest correct kernels of WORKLOAD on this hardware.

    WORKLOAD is a folder from `tunecli record`, an ONNX file, a built-in network such as resnet18,
    an operator such as matmul:m=128,k=384,n=1536, a T1 file that describes your own kernel, or a
    CSV or T4 file of recorded times to replay. With neither --trials nor --time-budget, a model's
    run ends once every task has converged, or after three minutes. A decoder with --text and
    --max-kl gets eight.
    """
    from tunecli.graph.loading.inputs.flags import parse_dims

    options["dims"] = parse_dims(options["dims"])
    options["library"] = chosen_library(library, no_library)
    if (options["tasks"] or "").strip().lower() == "list":
        _list_tasks(workload, {name: options[name] for name in _WORKLOAD_ARGUMENTS}, as_json)
        return
    run_tuning(
        lambda view: api.tune(workload, measure=not no_measure, on_record=view, **options),
        verbose=verbose,
        as_json=as_json,
    )


def _list_tasks(workload: str, options: dict[str, Any], as_json: bool) -> None:
    from tunecli.cli.output import print_json, say, stdout_console
    from tunecli.reports.listing import Listing, Row
    from tunecli.reports.units import format_share

    found = api.list_tasks(workload, **options)
    tasks = list(enumerate(found.tasks.items()))
    if as_json:
        listed = [
            {"index": index, "name": task.name, "weight": weight, "flops": task.typical.flops}
            for index, (task, weight) in tasks
        ]
        print_json({"tasks": listed, "untuned_ops": found.untuned_ops})
        return
    total = sum(weight * task.typical.flops for task, weight in found.tasks.items()) or 1
    rows = [
        Row(
            f"{index:>3}  {task.name}",
            (
                str(weight),
                f"{task.typical.flops:,}",
                format_share(weight * task.typical.flops / total),
            ),
        )
        for index, (task, weight) in tasks
    ]
    if rows:
        stdout_console().print(Listing("  #  Task", ("Weight", "FLOPs", "Share"), rows))
    else:
        say("The workload has no convolution, matmul or attention to tune.")
    if found.untuned_ops:
        untuned = ", ".join(f"{name} x{count}" for name, count in found.untuned_ops.items())
        say(f"\nNot covered by any task: {untuned}")
