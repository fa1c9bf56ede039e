"""`tunecli record`."""

import shlex
from pathlib import Path

import click

from tunecli.cli.options import FOLDER, examples
from tunecli.errors import UsageError

_SIGNALLED = 128


@click.command(
    "record",
    short_help="Record a program's calls of ONNX Runtime, for tuning.",
    context_settings={"allow_interspersed_args": False},
    epilog=examples(
        "tunecli record -o calls -- python app.py",
        "tunecli record -o calls --append -- python app.py --language de",
    ),
)
@click.option(
    "-o", "--output", type=FOLDER, required=True, metavar="DIR", help="The folder to record into."
)
@click.option("--append", is_flag=True, help="Add to the recording that is there.")
@click.option("--overwrite", is_flag=True, help="Replace the recording that is there.")
@click.argument("program", metavar="-- COMMAND...", nargs=-1, required=True)
def command(output: Path, append: bool, overwrite: bool, program: tuple[str, ...]) -> None:
    """Run COMMAND on ONNX Runtime, and record the calls of each model in all its processes.

    The recording holds a sample of the models' inputs, which are your program's data.
    """
    from tunecli.cli.output import note
    from tunecli.programs import launch
    from tunecli.reports.units import counted, format_bytes, format_time
    from tunecli.workloads.samples import recording

    if append and overwrite:
        raise UsageError("--append and --overwrite contradict each other; give one of them")
    launch.require_program(program)
    recording.start_recording(output, overwrite=overwrite, append=append)
    try:
        earlier = {model.folder: model.count for model in recording.read_recording(output)}
        code = launch.run_to_its_end(program, launch.recording_environment(output))
        models = recording.read_recording(output)
    finally:
        recording.finish_recording(output)
    called = [model for model in models if model.count > earlier.get(model.folder, 0)]
    for model in called:
        files = recording.sample_files(model.folder)
        size = format_bytes(sum(path.stat().st_size for path in files))
        # The smallest and the largest call have files of their own, and may be among the others.
        kept = min(len(files), model.count)
        calls, samples = counted(model.count, "call"), counted(kept, "sample")
        note(f"Recorded {model.name}: {calls} in {format_time(model.seconds)}, {samples} ({size})")
    if called:
        note(f"{output} holds inputs that the program gave its models; guard it like that data.")
    if code:
        outcome = "the calls until then can be tuned" if called else "no call was recorded"
        note(f"error: {program[0]} {launch.ending_text(code)}; {outcome}", style="red")
        raise SystemExit(code if code > 0 else _SIGNALLED - code)
    if not models:
        raise UsageError(
            f"{program[0]} made no ONNX Runtime session, so nothing was recorded; give a Python "
            "program that calls onnxruntime.InferenceSession, without Python's -I, -E or -S"
        )
    if not called:
        raise UsageError(
            f"{program[0]} called no model with tensors in the host's memory, so nothing was "
            "recorded; record it again with --append, while it does its real work"
        )
    tune = ["tunecli", "tune", str(output), "--max-error", "1%", "-o", "run.jsonl"]
    note(f"Next: {shlex.join(tune)}", style="bold")
