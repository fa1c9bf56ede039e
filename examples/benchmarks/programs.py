"""Record, tune and run the programs of `program.py`, beside the same programs on ONNX Runtime.

    pip install sentence-transformers optimum-onnx sentencepiece && apt install flite
    hf download sentence-transformers/all-MiniLM-L6-v2 --local-dir all-MiniLM-L6-v2
    optimum-cli export onnx --model openai/whisper-tiny whisper-tiny
    optimum-cli export onnx --model google/flan-t5-small flan-t5-small
    python examples/benchmarks/programs.py embed all-MiniLM-L6-v2 --max-error 6%
    python examples/benchmarks/programs.py transcribe whisper-tiny
    python examples/benchmarks/programs.py translate flan-t5-small --max-score-drop 0.1
    python examples/benchmarks/programs.py transcribe whisper-tiny --overhead

The two programs stay loaded, and take turns on sentences that were neither recorded nor scored.
A time is the library's whole call, with its tokenizer or spectrogram. A recording or a log that is
already in --folder is used again.
"""

import argparse
import json
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

TUNECLI = [sys.executable, "-m", "tunecli"]
SETTLING_S = 0.1
"""For the other program's threads to stop spinning."""


@dataclass(frozen=True)
class Sizes:
    """In sentences."""

    recorded: int
    turn: int


SIZES = {"embed": Sizes(256, 64), "transcribe": Sizes(16, 1), "translate": Sizes(40, 4)}


class Running:
    def __init__(self, command: list[str]) -> None:
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, start: int, end: int) -> dict[str, Any]:
        time.sleep(SETTLING_S)
        print(start, end, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def run(command: list[str], sentences: int) -> tuple[float, str]:
    started = time.perf_counter()
    printed = subprocess.check_output(command, input=f"0 {sentences}", text=True)
    return time.perf_counter() - started, printed


def recording_overhead(record: list[str], program: list[str], sizes: Sizes, rounds: int) -> None:
    commands = program, [*record, *program]
    times_s = [[run(command, sizes.recorded)[0] for command in commands] for _ in range(rounds)]
    plain_s, recorded_s = map(median, zip(*times_s, strict=True))
    print(f"{plain_s:.2f} s, and {recorded_s:.2f} s recorded: {recorded_s / plain_s - 1:+.1%}")


def compare(program: list[str], served: list[str], sizes: Sizes, rounds: int) -> None:
    sides = Running(program), Running(served)
    for side in sides:
        side.ask(0, sizes.turn)
    unseen = range(sizes.recorded, 2 * SIZES["embed"].recorded - sizes.turn + 1, sizes.turn)
    starts = [unseen[turn % len(unseen)] for turn in range(rounds)]
    turns = [[side.ask(start, start + sizes.turn) for side in sides] for start in starts]
    for side in sides:
        side.close()
    if not turns:
        return
    theirs_s, ours_s = (median(turn[side]["seconds"] for turn in turns) for side in (0, 1))
    theirs, ours = ([got for turn in turns for got in turn[side]["results"]] for side in (0, 1))
    if isinstance(theirs[0][0], float):
        error = np.linalg.norm(np.subtract(ours, theirs)) / np.linalg.norm(theirs)
        quality = f"error {error:.2%}"
    else:
        quality = f"{sum(map(list.__eq__, ours, theirs))} of {len(ours)} unchanged"
    print(
        f"ONNX Runtime {theirs_s * 1e3:.0f} ms, tunecli {ours_s * 1e3:.0f} ms for "
        f"{sizes.turn}: {theirs_s / ours_s:.2f}x, {quality}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", choices=SIZES)
    parser.add_argument("model")
    parser.add_argument("--max-error")
    parser.add_argument("--max-score-drop", help="in the share of unchanged results")
    parser.add_argument("--time-budget", default="3m", help="0 runs it untuned")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--overhead", action="store_true", help="time only the recording")
    parser.add_argument("--folder", type=Path, default=Path("programs"))
    options = parser.parse_args()
    name, folder, sizes = options.program, options.folder, SIZES[options.program]
    program = [sys.executable, str(Path(__file__).with_name("program.py")), name, options.model]
    calls, results = folder / name, folder / f"{name}.json"
    record = [*TUNECLI, "record", "--overwrite", "-o", str(calls), "--"]
    if options.overhead:
        recording_overhead(record, program, sizes, options.rounds)
        return
    if not results.exists():
        results.write_text(run([*record, *program], sizes.recorded)[1])
    log = folder / f"{name}-{options.max_error}-{options.max_score_drop}.jsonl"
    is_tuned = options.time_budget != "0"
    if is_tuned and not log.exists():
        flags = ["-o", str(log), "--time-budget", options.time_budget, "--no-library"]
        if options.max_error:
            flags += ["--max-error", options.max_error]
        if options.max_score_drop:
            score = shlex.join([*program, "--unchanged", str(results)])
            flags += ["--score", score, "--max-score-drop", options.max_score_drop]
        subprocess.run([*TUNECLI, "tune", str(calls), *flags], check=True)
    records = ["--records", str(log)] if is_tuned else []
    compare(program, [*TUNECLI, "exec", *records, "--", *program], sizes, options.rounds)


if __name__ == "__main__":
    main()
