"""`tunecli compile`: a workload and its tuned configs become a model that runs."""

import shlex
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tunecli.cli.options import (
    FILE,
    TARGET_HELP,
    chosen_library,
    examples,
    json_option,
    workload_options,
)
from tunecli.errors import UsageError

if TYPE_CHECKING:
    from tunecli.runtime.model import Model

_CHECK_FAILED = 1


@click.command(
    "compile",
    epilog=examples(
        "tunecli compile model.onnx --records run.jsonl -o model.tcm",
        "tunecli compile model.onnx -o model.tcm --dim batch_size=1 --strict",
        "tunecli compile model.onnx -o model.tcm --dim sequence_length=1..512 --target portable",
        "tunecli compile model.onnx -o model.tcm --records run.jsonl --max-error 3%",
        "tunecli compile model.onnx -o build/model --format c",
        'tunecli compile model.onnx -o arm.tcm --target "llvm -mtriple=aarch64-linux-gnu"',
    ),
)
@click.argument("workload")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(readable=False),
    metavar="FILE",
    help="The file to write. For C, what the files are named after, or their folder.",
)
@click.option(
    "--records",
    multiple=True,
    type=FILE,
    metavar="LOG",
    help="A tuning log whose configs come ahead of the library's. May be repeated.",
)
@click.option(
    "--max-error",
    metavar="ERROR",
    help="Take the fastest precision that the log measured within this error, such as 1%.",
)
@click.option("--max-kl", metavar="NATS", help="The same for a KL divergence, such as 0.03.")
@click.option(
    "--precision",
    metavar="FORMAT",
    help="Use one format, such as int8, wherever it applies, with no promise about the error.",
)
@click.option(
    "--last-logits", is_flag=True, help="Give a decoder's logits for the last position only."
)
@click.option(
    "--target",
    "targets",
    multiple=True,
    default=["llvm"],
    metavar="TARGET",
    help=f"{TARGET_HELP} Repeat it, or say portable, for one file that serves several CPUs.",
)
@workload_options
@click.option("--strict", is_flag=True, help="Write nothing and exit 1 if any task is not tuned.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["tcm", "c"], case_sensitive=False),
    default="tcm",
    show_default=True,
    help="One file for Python, or a header, object file, weights and shared library for C.",
)
@click.option(
    "--no-fallback",
    is_flag=True,
    help="Refuse operators that have no generated code, and would run as fallbacks.",
)
@json_option
def command(
    workload: str,
    output: str,
    records: tuple[Path, ...],
    max_error: str | None,
    max_kl: str | None,
    precision: str | None,
    last_logits: bool,
    targets: tuple[str, ...],
    threads: int | None,
    input_shapes: str | None,
    dims: tuple[str, ...],
    samples: Path | None,
    text: Path | None,
    tokenizer: Path | None,
    library: Path | None,
    no_library: bool,
    plugins: tuple[Path, ...],
    strict: bool,
    output_format: str,
    no_fallback: bool,
    as_json: bool,
) -> None:
    """Compile a model with its tuned kernels.

    WORKLOAD is an ONNX file, a built-in network or an operator. A task without a record runs its
    default kernel, and an axis without a size stays open.
    """
    from tunecli import api
    from tunecli.c_export.export import export_files
    from tunecli.cli.output import note, print_json
    from tunecli.files import require_writable
    from tunecli.graph.loading.inputs.flags import parse_dims
    from tunecli.workloads.files_read import files_read
    from tunecli.workloads.samples.text import text_files

    read = *records, *plugins, samples, *text_files(workload, text, tokenizer)
    for path in export_files(output) if output_format == "c" else [Path(output)]:
        require_writable(path, files_read(workload, *read))
    if output_format == "c":
        kinds = [target.strip().lower() for target in targets]
        if any(kind.startswith("cuda") for kind in kinds):
            raise UsageError("--format c is for CPU targets; compile a CUDA model as a .tcm file")
        if len(kinds) > 1 or kinds[0].startswith("portable"):
            raise UsageError(
                "--format c is for one target; export once for each, or use a .tcm file"
            )
    model = api.compile(
        workload,
        records=records,
        library=chosen_library(library, no_library),
        target=targets,
        threads=threads,
        input_shapes=input_shapes,
        dims=parse_dims(dims),
        plugins=plugins,
        fallback=not no_fallback,
        samples=samples,
        max_error=max_error,
        precision=precision,
        text=text,
        tokenizer=tokenizer,
        max_kl=max_kl,
        last_logits=last_logits,
    )
    misses = _misses(model)
    if strict and misses:
        files = []
    elif output_format == "c":
        files = model.export_c(output)
    else:
        model.save(output)
        files = [Path(output)]

    if as_json:
        print_json(_document(model, files))
    else:
        _describe(model, files)
    if not files:
        note(
            f"error: {'; '.join(misses)}, so nothing was written; "
            "tune the model for this target, or leave out --strict",
            style="red",
        )
        raise SystemExit(_CHECK_FAILED)


def _misses(model: "Model") -> list[str]:
    """A phrase for each target that has a task on its default."""
    from tunecli.targets.parse import target_text

    phrases = []
    for artifact in model.artifacts():
        tasks = artifact.plan.tasks
        if count := sum(task.source == "default" for task in tasks):
            where = f" for {target_text(artifact.target)}" if len(model.targets) > 1 else ""
            phrases.append(f"{count} of {len(tasks)} tasks are not tuned{where}")
    return phrases


def _document(model: "Model", files: list[Path]) -> dict[str, Any]:
    from tunecli.targets.parse import target_text

    return {
        "files": [str(file) for file in files],
        "target": target_text(model.target),
        "targets": list(map(target_text, model.targets)),
        "precision": _precisions(model),
        "tasks": [{**asdict(task), "reason": task.reason or None} for task in model.tasks],
        "fallback_ops": model.fallback_ops,
        "inputs": [asdict(tensor) for tensor in model.get_inputs()],
        "outputs": [asdict(tensor) for tensor in model.get_outputs()],
        "weight_bytes": model.artifact.weights.size,
        "arena_bytes": model.artifact.plan.arena_bytes,
    }


def _precisions(model: "Model") -> dict[str, int]:
    """How many kernel calls have each format other than float32."""
    plan = model.artifact.plan
    calls = (call for stage in plan.stages for call in stage.calls)
    counts = Counter(plan.kernels[call.kernels[0]].precision for call in calls)
    return {name: count for name, count in counts.most_common() if name != "float32"}


def _describe(model: "Model", files: list[Path]) -> None:
    from tunecli.artifact.bytecode import range_text
    from tunecli.cli.output import say
    from tunecli.reports.precision import formats_text
    from tunecli.reports.text import printable
    from tunecli.reports.units import counted, format_bytes
    from tunecli.sizes import MOST_SIZE
    from tunecli.targets.parse import target_text

    plan, sources = model.artifact.plan, Counter(task.source for task in model.tasks)
    calls = sum(len(stage.calls) for stage in plan.stages)
    say(
        f"{counted(calls, 'kernel call')} for {target_text(model.target)}, with "
        f"{format_bytes(model.artifact.weights.size)} of weights and an arena of "
        f"{format_bytes(plan.arena_bytes)}",
        style="bold",
    )
    if others := [target_text(one) for one in model.targets if one != model.target]:
        say(f"Also for: {'; '.join(others)}")
    if precisions := _precisions(model):
        say(f"Kernel calls in lower precision: {formats_text(precisions)}")
    if plan.symbols:
        ranges = (
            f"{one.name} ({range_text(one)})" if one.most < MOST_SIZE else one.name
            for one in plan.symbols
        )
        say(f"Open sizes: {printable(', '.join(ranges))}")
    say(
        f"{len(model.tasks) - sources['default']} of {counted(len(model.tasks), 'task')} tuned: "
        f"{sources['tuned']} from records, {sources['library']} from the library, "
        f"{sources['default']} on their defaults"
    )
    misses = [task for task in model.tasks if task.source == "default"]
    for reason in dict.fromkeys(task.reason for task in misses):
        say(f"Not tuned ({printable(reason)}):", style="yellow")
        for task in misses:
            if task.reason == reason:
                say(f"  {task.name}")
    if files:
        say(f"Wrote {', '.join(map(printable, files))}")
    if len(files) == 1:
        say(f"Next: tunecli run {printable(shlex.quote(str(files[0])))}")
