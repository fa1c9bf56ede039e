"""Count the launches of one call of a model on a GPU. It needs no GPU, and times nothing.

    python examples/benchmarks/cuda_launches.py smollm2.onnx --precision int4 \\
        --at sequence_length=1 --at past_sequence_length=256 --ptxas

Open axes stay open in the model, and are 1 in the call unless `--at` gives their size.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import tunecli
from tunecli.artifact.steps import Call, flattened
from tunecli.errors import TunecliError
from tunecli.ops.cache import CACHE_SYMBOLS
from tunecli.runtime.cuda_checks import launches_of


def launches(plan, given):
    """By task."""
    sizes = {symbol.name: given.get(symbol.name, 1) for symbol in plan.symbols}
    if unknown := given.keys() - sizes.keys():
        sys.exit(f"the model has no axis {min(unknown)}; it has {', '.join(sizes) or 'none'}")
    sizes |= {symbol.name: 0 for symbol in CACHE_SYMBOLS}
    counts = Counter()
    for call in (call for stage in plan.stages for call in stage.calls):
        kernel = plan.kernels[call.kernel_at(sizes)]
        counts[kernel.task] += len(launches_of(kernel).at(sizes).grids)
    return counts


def host_steps(plan):
    """Branches, loops, sizes from the data and fallbacks. Each ends a graph."""
    steps = [step for stage in plan.stages for step in (*flattened(stage.steps), *stage.fallbacks)]
    return sum(not isinstance(step, Call) for step in steps)


def spilled_bytes(artifact, folder):
    """For each entry point."""
    wheels = (Path(place, "nvidia/cuda_nvcc/bin/ptxas") for place in sys.path)
    ptxas = next((path for path in wheels if path.exists()), None) or shutil.which("ptxas")
    if ptxas is None:
        sys.exit("--ptxas needs the assembler; run: pip install nvidia-cuda-nvcc-cu12")
    for code in artifact.code:
        (folder / "kernel.ptx").write_bytes(code)
        command = [ptxas, "-v", f"-arch=sm_{artifact.target.capability}", "kernel.ptx"]
        said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        yield from map(int, re.findall(r"(\d+) bytes spill stores", said.stderr))


def report(options, folder):
    model = tunecli.compile(
        options.model,
        target=f"cuda -arch={options.arch}",
        precision=options.precision,
        library=False,
        dims=sizes_of(options.dim),
    )
    plan = model.artifact.plan
    counts = launches(plan, sizes_of(options.at))
    for task, count in counts.items() if options.tasks else ():
        print(f"{count:5} {task}")
    model.save(folder / "model.tcm")
    print(f"kernel calls: {sum(len(stage.calls) for stage in plan.stages)}")
    print(f"launches: {counts.total()}")
    print(f"steps on the host: {host_steps(plan)}")
    print(f"file: {(folder / 'model.tcm').stat().st_size / 1e6:.1f} MB")
    if options.ptxas:
        spills = list(spilled_bytes(model.artifact, folder))
        print(f"entry points that spill: {sum(map(bool, spills))} of {len(spills)}")


def sizes_of(texts):
    return {name: int(size) for name, size in (text.split("=") for text in texts)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--precision")
    parser.add_argument("--dim", action="append", default=[], metavar="K=V", help="fix an axis")
    parser.add_argument("--at", action="append", default=[], metavar="K=V", help="in the call")
    parser.add_argument("--tasks", action="store_true", help="list each task's launches")
    parser.add_argument("--ptxas", action="store_true", help="look for spilled registers")
    with tempfile.TemporaryDirectory() as folder:
        try:
            report(parser.parse_args(), Path(folder))
        except TunecliError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
