"""`tunecli run`: run a compiled model, time it, and compare it with ONNX Runtime."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import click

from tunecli.cli.options import DURATION, FILE, examples, json_option
from tunecli.errors import UsageError

if TYPE_CHECKING:
    from tunecli.comparison.latency import Latency
    from tunecli.comparison.onnx_runtime import Comparison
    from tunecli.runtime.model import Model, StepTime

_CHECK_FAILED = 1
_TIE = 0.02
"""Medians this close are called a tie."""


@click.command(
    "run",
    epilog=examples(
        "tunecli run model.tcm",
        "tunecli run model.tcm --inputs in.npz --outputs out.npz",
        "tunecli run model.tcm --dim batch_size=4 --dim sequence_length=32",
        "tunecli run model.tcm --profile --compare model.onnx",
    ),
)
@click.argument("file", type=FILE)
@click.option(
    "--inputs",
    type=FILE,
    metavar="IN.npz",
    help="An array for each input, by name.  [default: seeded random ones]",
)
@click.option(
    "--dim",
    "dims",
    multiple=True,
    metavar="NAME=SIZE",
    help="The size of an open axis in the random inputs. May be repeated.",
)
@click.option("--outputs", type=FILE, metavar="OUT.npz", help="Write the outputs, by name.")
@click.option("--profile", is_flag=True, help="Show each kernel's time, the slowest first.")
@click.option(
    "--compare",
    type=FILE,
    metavar="MODEL.onnx",
    help="Check the outputs against ONNX Runtime's, exiting 1 on a mismatch, and time both.",
)
@click.option(
    "--rtol",
    type=click.FloatRange(min=0),
    metavar="R",
    help="The difference that --compare allows, as a share of each output's largest value.  "
    "[default: 1e-4 in float32; in narrower arithmetic, what its rounding explains]",
)
@click.option(
    "--atol",
    type=click.FloatRange(min=0),
    metavar="A",
    help="An absolute difference that --compare allows on top.  [default: 0]",
)
@click.option(
    "--duration",
    type=DURATION,
    metavar="TIME",
    help="How long to keep timing.  [default: 1s; 3s with --compare]",
)
@json_option
def command(
    file: Path,
    inputs: Path | None,
    dims: tuple[str, ...],
    outputs: Path | None,
    profile: bool,
    compare: Path | None,
    rtol: float | None,
    atol: float | None,
    duration: float | None,
    as_json: bool,
) -> None:
    """Run a compiled model, and give its latency.

    FILE is a .tcm file. It holds machine code, so run only one that you would trust as a program.
    """
    import numpy as np

    from tunecli.cli.output import print_json
    from tunecli.comparison.latency import interleave
    from tunecli.comparison.onnx_runtime import compare_with_onnxruntime
    from tunecli.files import require_writable
    from tunecli.runtime.inputs import bind_inputs
    from tunecli.runtime.model import load
    from tunecli.workloads.samples.example_inputs import example_inputs
    from tunecli.workloads.samples.npz import read_arrays, write_arrays

    if compare is None and (rtol, atol) != (None, None):
        raise UsageError("--rtol and --atol are the tolerances of --compare; give that too")
    if math.isnan((rtol or 0) + (atol or 0)):
        raise UsageError("--rtol and --atol must be numbers, such as 1e-4")
    if dims and inputs is not None:
        raise UsageError("--inputs has its own sizes; give either it or --dim")
    if outputs is not None:
        from tunecli.workloads.files_read import files_read

        require_writable(outputs, files_read(compare, file, inputs))
    with load(file) as model:
        plan = model.artifact.plan
        if inputs is None:
            feed = example_inputs(plan, np.random.default_rng(0), _chosen_sizes(model, dims))
        else:
            feed = read_arrays(inputs, model.get_inputs())
        results = dict(zip(plan.outputs, model.run(list(plan.outputs), feed), strict=True))
        if outputs is not None:
            write_arrays(outputs, results)
        if compare is None:
            comparison = None
            latency = interleave({"ours": lambda: model.run(None, feed)}, duration or 1.0)["ours"]
        else:
            seconds = duration or 3.0
            comparison = compare_with_onnxruntime(model, compare, feed, seconds, rtol, atol or 0.0)
            latency = comparison.ours
        steps = _profile(model, feed, len(latency.samples)) if profile else None
        sizes = bind_inputs(plan, feed) if plan.symbols else {}
        if as_json:
            print_json({**_document(model, latency, steps, comparison), "sizes": sizes})
        else:
            _show(model, sizes, latency, steps, comparison)
    if comparison is not None and not comparison.matches:
        _explain_mismatch(comparison)
        raise SystemExit(_CHECK_FAILED)


def _chosen_sizes(model: "Model", dims: Sequence[str]) -> dict[str, int]:
    if not dims:
        return {}
    from tunecli.graph.loading.inputs.flags import parse_dims
    from tunecli.suggestions import suggestion

    sizes, axes = {}, [symbol.name for symbol in model.artifact.plan.symbols]
    for name, size in parse_dims(dims).items():
        if name not in axes:
            held = f"Its open axes are {', '.join(axes)}." if axes else "All its sizes are fixed."
            raise UsageError(f"The model has no open axis {name!r}.{suggestion(name, axes)} {held}")
        if isinstance(size, str):
            raise UsageError(f"A run has one size for {name!r}; give a number, not {size!r}.")
        sizes[name] = size
    return sizes


def _profile(model: "Model", feed: Mapping[str, Any], timed_runs: int) -> list["StepTime"]:
    """Each step's median time over about half as many runs as were timed, the slowest first."""
    runs = [model.profile(feed) for _ in range(max(3, min(timed_runs // 2, 200)))]
    steps = [
        replace(times[0], time_s=median(step.time_s for step in times))
        for times in zip(*runs, strict=True)
    ]
    return sorted(steps, key=lambda step: -step.time_s)


def _latency_fields(latency: "Latency") -> dict[str, Any]:
    return {"median_s": latency.median_s, "p99_s": latency.p99_s, "runs": len(latency.samples)}


def _document(
    model: "Model",
    latency: "Latency",
    steps: list["StepTime"] | None,
    comparison: "Comparison | None",
) -> dict[str, Any]:
    document = {
        **_latency_fields(latency),
        "threads": model.threads,
        "inputs": [asdict(tensor) for tensor in model.get_inputs()],
        "outputs": [asdict(tensor) for tensor in model.get_outputs()],
        "fallback_ops": model.fallback_ops,
        "profile": None if steps is None else [asdict(step) for step in steps],
        "compare": None,
    }
    if comparison is not None:
        document["compare"] = {
            "matches": comparison.matches,
            "speedup": comparison.speedup,
            "onnxruntime": {
                "version": comparison.version,
                "provider": comparison.provider,
                **_latency_fields(comparison.theirs),
            },
            "outputs": [
                {"name": name, **asdict(output), "relative_error": output.relative_error}
                for name, output in comparison.outputs.items()
            ],
        }
    return document


def _show(
    model: "Model",
    sizes: Mapping[str, int],
    latency: "Latency",
    steps: list["StepTime"] | None,
    comparison: "Comparison | None",
) -> None:
    from tunecli.cli.output import say
    from tunecli.reports.units import counted, format_ratio

    if steps:
        _show_profile(steps)
    where = "the GPU" if model.threads is None else counted(model.threads, "thread")
    if sizes:
        where += " at " + " ".join(f"{name}={size}" for name, size in sizes.items())
    say(f"tunecli on {where}: {_latency_text(latency)}", style="bold")
    if model.fallback_ops:
        say(f"Fallbacks, outside generated code: {', '.join(model.fallback_ops)}", style="yellow")
    if comparison is None:
        return
    peer = f"ONNX Runtime {comparison.version} ({comparison.provider})"
    say(f"{peer}: {_latency_text(comparison.theirs)}", style="bold")
    if comparison.speedup > 1 + _TIE:
        say(f"tunecli is faster: {format_ratio(comparison.speedup)}.", style="green")
    elif comparison.speedup < 1 / (1 + _TIE):
        say(f"ONNX Runtime is faster: {format_ratio(1 / comparison.speedup)}.", style="yellow")
    else:
        say("They are equally fast.")
    if comparison.matches:
        worst = max((output.relative_error for output in comparison.outputs.values()), default=0)
        say(f"The outputs match, to {worst:.1e} of their largest value.", style="green")


def _latency_text(latency: "Latency") -> str:
    from tunecli.reports.units import counted, format_time

    return (
        f"median {format_time(latency.median_s)}, p99 {format_time(latency.p99_s)}, "
        f"over {counted(len(latency.samples), 'run')}"
    )


def _show_profile(steps: list["StepTime"]) -> None:
    from tunecli.cli.output import say, stdout_console
    from tunecli.reports.listing import Listing, Row
    from tunecli.reports.units import format_figure, format_share, format_time

    total_s = sum(step.time_s for step in steps)
    kernels = [step.task or f"fallback {'+'.join(step.op_types)}" for step in steps]
    width = max(map(len, kernels))
    rows = [
        Row(
            f"{kernel:{width}}  {step.label}",
            (
                format_time(step.time_s),
                format_share(step.time_s / total_s if total_s else None),
                format_figure(step.flops / step.time_s / 1e9 if step.flops * step.time_s else None),
            ),
            "" if step.task else "yellow",
        )
        for kernel, step in zip(kernels, steps, strict=True)
    ]
    rows.append(Row("total", (format_time(total_s), "", ""), "bold"))
    stdout_console().print(Listing(f"{'kernel':{width}}  node", ("time", "share", "GFLOP/s"), rows))
    say("")


def _explain_mismatch(comparison: "Comparison") -> None:
    from tunecli.cli.output import note

    for name, output in comparison.outputs.items():
        if not output.matches:
            gap = (
                f"by {output.error:.3g}, where its largest value is {output.largest:.3g}, "
                "which is more than rounding explains"
                if math.isfinite(output.error)
                else "in shape or dtype, or in where it is not finite"
            )
            note(f"mismatch: output {name!r} differs from ONNX Runtime's {gap}", style="red")
