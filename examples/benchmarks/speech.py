"""Speech models with open sizes and no fallback, untuned, interleaved with ONNX Runtime.

    python examples/benchmarks/speech.py --piper VOICE.onnx --silero silero_vad.onnx --kokoro K.onnx

Piper is a voice of rhasspy/piper-voices, Silero comes in the silero-vad wheel, and Kokoro is
`onnx/model.onnx` of onnx-community/Kokoro-82M-v1.0-ONNX. Exits 1 if an output is wrong.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from peers import onnx_runtime

import tunecli
from tunecli.comparison.latency import interleave

VOCODER = "/generator/"


@dataclass(frozen=True)
class Case:
    name: str
    path: Path
    feeds: dict[str, Any]
    tolerance: float | None
    """None for Kokoro, whose phases amplify rounding. What enters its vocoder is compared."""


def piper_feeds(phonemes: int, rng: np.random.Generator) -> dict[str, Any]:
    """With no noise, so that both runtimes make the same audio."""
    ids = np.zeros((1, 2 * phonemes + 1), np.int64)
    ids[0, 1::2] = rng.integers(14, 60, phonemes)
    return {"input": ids, "input_lengths": np.array(ids.shape[1:]), "scales": np.float32([0, 1, 0])}


def silero_feeds(rate: int, rng: np.random.Generator) -> dict[str, Any]:
    """32 ms of audio and 4 ms of context, as Silero's own wrapper passes them."""
    audio = rng.normal(0, 0.1, (1, rate * 36 // 1000)).astype("f")
    return {
        "input": audio,
        "state": rng.normal(0, 0.3, (2, 1, 128)).astype("f"),
        "sr": np.array(rate),
    }


def kokoro_feeds(phonemes: int, rng: np.random.Generator) -> dict[str, Any]:
    ids = np.array([[0, *rng.integers(43, 70, phonemes), 0]])
    style = rng.normal(0, 0.1, (1, 256)).astype("f")
    return {"input_ids": ids, "style": style, "speed": np.float32([1])}


def cases(options: argparse.Namespace) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for path in options.piper:
        yield Case(path.stem, path, piper_feeds(options.phonemes, rng), 2e-3)
    for rate in (16000, 8000) if options.silero else ():
        yield Case(f"Silero, {rate} Hz", options.silero, silero_feeds(rate, rng), 1e-3)
    if options.kokoro:
        yield Case("Kokoro", options.kokoro, kokoro_feeds(options.phonemes, rng), None)


def error_before_vocoder(case: Case, threads: int) -> float:
    """Over the activations that the vocoder reads, as a share of each one's largest value."""
    model = onnx.load(case.path)
    made = {name for node in model.graph.node if VOCODER not in node.name for name in node.output}
    read = {name for node in model.graph.node if VOCODER in node.name for name in node.input}
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, sorted(made & read)))
    with TemporaryDirectory() as folder:
        onnx.save(model, path := f"{folder}/inner.onnx")
        ours = tunecli.compile(path, threads=threads, library=False).run(None, case.feeds)
        pairs = zip(ours, onnx_runtime(path, case.feeds, threads)(), strict=True)
    return max(float(np.abs(got - want).max() / (np.abs(want).max() or 1)) for got, want in pairs)


def measure(case: Case, options: argparse.Namespace) -> bool:
    model = tunecli.compile(case.path, threads=options.threads, library=False, fallback=False)
    runs = {
        "ours": lambda: model.run(None, case.feeds),
        "theirs": onnx_runtime(str(case.path), case.feeds, options.threads),
    }
    pairs = list(zip(runs["ours"](), runs["theirs"](), strict=True))
    if any(got.shape != want.shape for got, want in pairs):
        error = np.inf
    elif case.tolerance is None:
        error = error_before_vocoder(case, options.threads)
    else:
        error = max(float(np.abs(got - want).max()) for got, want in pairs)
    ours, theirs = (one.median_s * 1e3 for one in interleave(runs, options.seconds).values())
    print(f"| {case.name} | {ours:.4g} | {theirs:.4g} | {theirs / ours:.2f} | {error:.0e} |")
    return error <= (case.tolerance or 1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--piper", action="append", default=[], type=Path)
    parser.add_argument("--silero", type=Path)
    parser.add_argument("--kokoro", type=Path)
    parser.add_argument("--phonemes", type=int, default=48)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each case")
    options = parser.parse_args()
    print("| Model | tunecli, ms | ONNX Runtime, ms | Speed-up | Error |\n|---|---|---|---|---|")
    if wrong := [case.name for case in cases(options) if not measure(case, options)]:
        sys.exit(f"outputs differ from ONNX Runtime's: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
