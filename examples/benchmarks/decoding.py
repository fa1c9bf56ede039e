"""Language models: a prompt and then one token at a time, beside ONNX Runtime on the same file.

    pip install onnx-ir
    python examples/benchmarks/decoding.py smollm2.onnx --int4

Both run the loop of examples/generate.py from an empty cache, taking turns at whole generations.
tunecli is untuned, with open sizes and no fallback. `--int4` adds each model as ONNX Runtime's
quantiser writes it (MatMulNBits in blocks of 32), with float32 and with int8 activations.
"""

import argparse
import itertools
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import tunecli
from tunecli.comparison.latency import wait_until_idle
from tunecli.measure.timing import time_in_turn

sys.path.append(str(Path(__file__).parents[1]))
from generate import greedy_tokens

_SEEDED_IDS = 1000
"""A prompt's tokens are below this, so that any vocabulary has them."""


@dataclass(frozen=True)
class Generation:
    tokens: tuple[int, ...]
    prompt_s: float
    token_s: float
    """The mean over the tokens that follow the prompt's own."""


def generate(session: Any, prompt: list[int], count: int) -> Generation:
    wait_until_idle()
    steps, start = greedy_tokens(session, prompt), time.perf_counter()
    first, middle = next(steps), time.perf_counter()
    tokens = (first, *itertools.islice(steps, count))
    return Generation(tokens, middle - start, (time.perf_counter() - middle) / count)


def in_int4(path: Path, folder: Path) -> Iterator[Path]:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)
    for suffix, level in (("int4", None), ("int4-int8", 4)):
        quantiser = MatMulNBitsQuantizer(
            str(path), block_size=32, is_symmetric=True, accuracy_level=level
        )
        quantiser.process()
        result = folder / f"{path.stem}.{suffix}.onnx"
        quantiser.model.save_model_to_file(str(result), use_external_data_format=True)
        yield result


def compare(path: Path, options: argparse.Namespace) -> None:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
    sessions = (
        tunecli.compile(path, threads=options.threads, library=False, fallback=False),
        onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"]),
    )
    prompt = np.random.default_rng(0).integers(_SEEDED_IDS, size=options.prompt).tolist()
    runs = [partial(generate, session, prompt, options.tokens) for session in sessions]
    # Both grow their memory in the first generation, which is checked and not timed.
    ours, theirs = (run().tokens for run in runs)
    same = next((at for at, token in enumerate(ours) if token != theirs[at]), len(ours))
    timed, cells = time_in_turn(runs, options.seconds), [path.name]
    for part in ("prompt_s", "token_s"):
        own, peer = (statistics.median(getattr(one, part) for one in side) for side in timed)
        cells += [f"{own * 1e3:.2f}", f"{peer * 1e3:.2f}", f"{peer / own:.2f}x"]
    print(f"| {' | '.join(cells)} | {same} of {len(ours)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--int4", action="store_true")
    parser.add_argument("--prompt", type=int, default=255, help="the prompt's tokens")
    parser.add_argument("--tokens", type=int, default=48, help="the tokens that follow it")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=20, help="of timing, for each model")
    options = parser.parse_args()
    sides = "ONNX Runtime | Speed-up"
    print(f"| Model | Prompt, ms | {sides} | Token, ms | {sides} | Same tokens |")
    print("|---" * 8 + "|")
    for path in options.models:
        with tempfile.TemporaryDirectory() as folder:
            for model in itertools.chain(
                [path], in_int4(path, Path(folder)) if options.int4 else []
            ):
                compare(model, options)


if __name__ == "__main__":
    main()
