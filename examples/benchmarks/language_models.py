"""A decoder beside llama.cpp, at the KL divergence of each of its formats.

    tunecli tune smollm2/model.onnx --text corpus.txt --max-kl 0.03 -o run.jsonl
    python examples/benchmarks/language_models.py smollm2/model.onnx run.jsonl corpus.txt \\
        unseen.txt --llama llama.cpp/build/bin --gguf smollm2-f16.gguf

llama.cpp gets an importance matrix from the corpus. Each side's divergence is from its own
unquantised model, on the second halves of the same contexts of the unseen text. tunecli's is taken
token by token, from the file that is timed. The two take turns, and each speed is a median.

`--work` keeps every file, so a second run only times. `--max-kl` adds budgets, which are timed
beside Q8_0. Without llama.cpp, only their divergence is checked.
"""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from scipy.special import log_softmax

import tunecli
from tunecli.comparison.latency import wait_until_idle
from tunecli.targets.parse import parse_target
from tunecli.workloads.resolve import load_program
from tunecli.workloads.samples.decoder import Decoder
from tunecli.workloads.samples.text import find_tokenizer, read_tokenizer

sys.path.append(str(Path(__file__).parents[1]))
from generate import greedy_tokens

CONTEXT, PROMPT, TOKENS = 512, 256, 24
DEPTHS = 256, 2048


def kept(path: Path, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


class Llama:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._work = options, options.work

    def file(self, name: str) -> Path:
        options, path, matrix = (
            self._options,
            self._work / f"{name}.gguf",
            self._work / "imatrix.gguf",
        )
        if not matrix.exists():
            self._run("imatrix", *self._reading(options.gguf, options.corpus), "-o", matrix)
        if not path.exists():
            self._run("quantize", "--imatrix", matrix, options.gguf, path, name, options.threads)
        return path

    def quality(self, name: str) -> dict[str, float]:
        options, base = self._options, ("--kl-divergence-base", self._work / "logits")
        if not base[1].exists():
            self._run("perplexity", *self._reading(options.gguf, options.unseen), *base)
        reading = self._reading(self.file(name), options.unseen)
        text = self._run("perplexity", *reading, *base, "--kl-divergence")
        kl, top = (
            re.findall(rf"{label}:\s+([\d.]+)", text)[-1] for label in ("Mean +KLD", "top p")
        )
        return {"kl": float(kl), "top": float(top) / 100}

    def speeds(self, name: str) -> list[float]:
        """Flash attention is faster at some depths and slower at others, so the better counts."""
        return np.max([self._speeds(name, flash) for flash in ("on", "off")], axis=0).tolist()

    def _speeds(self, name: str, flash: str) -> list[float]:
        common = "-m", self.file(name), "-t", self._options.threads, "-fa", flash, "-o", "json"
        depths = ",".join(map(str, DEPTHS))
        tests = ("-p", PROMPT, "-n", 0), ("-p", 0, "-n", TOKENS, "-d", depths)
        results = (json.loads(self._run("bench", *common, *test, "-r", 3)) for test in tests)
        return [statistics.median(row["samples_ts"]) for rows in results for row in rows]

    def _reading(self, model: Path, text: Path) -> tuple[object, ...]:
        sizes = "-c", CONTEXT, "-b", CONTEXT, "--chunks", self._options.contexts
        return "-m", model, "-f", text, *sizes, "-t", self._options.threads

    def _run(self, tool: str, *arguments: object) -> str:
        command = [self._options.llama / f"llama-{tool}", *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, errors="replace").stdout


class Ours:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        tokenizer = read_tokenizer(find_tokenizer(str(options.model), None))
        self._ids = np.array(tokenizer.encode(options.unseen.read_text()).ids)

    def file(self, max_kl: float) -> Path:
        options, path = self._options, self._options.work / f"{max_kl:g}.tcm"
        if not path.exists():
            settings = {"threads": options.threads, "library": False, "fallback": False}
            tunecli.compile(
                options.model, records=options.log, max_kl=max_kl, last_logits=True, **settings
            ).save(path)
        return path

    def quality(self, max_kl: float) -> dict[str, float]:
        options, path = self._options, self.file(max_kl)
        program = load_program(str(options.model), None, {}, parse_target("llvm"), open_axes=True)
        decoder, settings = Decoder.of(program), onnxruntime.SessionOptions()
        settings.intra_op_num_threads = options.judge_threads
        judge = onnxruntime.InferenceSession(options.model, settings)
        divergences, agreements = [], []
        with tunecli.load(path, threads=options.judge_threads) as model:
            for ids in self._ids[: options.contexts * CONTEXT].reshape(-1, 1, CONTEXT):
                (logits,) = judge.run(["logits"], decoder.prompt(ids))
                expected = log_softmax(logits[0, CONTEXT // 2 : -1], axis=1)
                got = log_softmax(list(_second_half(model, decoder, ids)), axis=1)
                divergences.append((np.exp(expected) * (expected - got)).sum(1).mean())
                agreements.append((expected.argmax(1) == got.argmax(1)).mean())
        return {"kl": float(np.mean(divergences)), "top": float(np.mean(agreements))}

    def cells(self, max_kl: float) -> list[str]:
        quality = kept(self._options.work / f"{max_kl:g}.json", partial(self.quality, max_kl))
        return _cells(f"tunecli `--max-kl {max_kl:g}`", quality, self.file(max_kl))

    def speeds(self, max_kl: float) -> list[float]:
        """In the loop of examples/generate.py, with Python's share and the choice of each token."""
        with tunecli.load(self.file(max_kl)) as model:
            start = partial(self._start, model)
            next(start(PROMPT))
            prompts = [_rate(start(PROMPT), 1) * PROMPT for _ in range(3)]
            speeds = [statistics.median(prompts)]
            for depth in DEPTHS:
                next(tokens := start(depth))
                speeds.append(statistics.median(_rate(tokens, TOKENS) for _ in range(3)))
        return speeds

    def _start(self, model: Any, length: int) -> Iterator[int]:
        return greedy_tokens(model, self._ids[:length].tolist())


def _second_half(model: Any, decoder: Decoder, ids: Any) -> Iterator[Any]:
    names, feed = (
        [output.name for output in model.get_outputs()],
        decoder.prompt(ids[:, : CONTEXT // 2 + 1]),
    )
    for past in range(CONTEXT // 2 + 1, CONTEXT):
        outputs = dict(zip(names, model.run(None, feed), strict=True))
        yield outputs["logits"][0, -1].copy()
        feed = decoder.following(ids[:, past : past + 1], past, outputs)


def _when_idle(speeds: Callable[[], list[float]]) -> list[float]:
    wait_until_idle()
    return speeds()


def _rate(tokens: Iterator[int], count: int) -> float:
    started = time.perf_counter()
    list(itertools.islice(tokens, count))
    return count / (time.perf_counter() - started)


def _cells(name: str, quality: dict[str, float], file: Path) -> list[str]:
    return [
        name,
        f"{quality['kl']:.2g}",
        f"{quality['top']:.1%}",
        f"{file.stat().st_size / 1e6:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "log", "corpus", "unseen", "--llama", "--gguf"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--formats", nargs="+", default=["Q8_0", "Q4_K_M", "IQ4_NL"])
    parser.add_argument("--max-kl", nargs="+", type=float, default=[])
    parser.add_argument("--work", type=Path, default=Path("language-models"))
    parser.add_argument("--contexts", type=int, default=16)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--judge-threads", type=int, default=2, help="for tunecli's divergence")
    parser.add_argument("--rounds", type=int, default=3, help="of timing")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    llama, ours = Llama(options), Ours(options)

    print("| | KL divergence | Same top token | MB | Prompt of 256 | After 256 | After 2,048 |")
    print("|---" * 7 + "|")
    for name in options.formats if options.llama else ():
        quality = kept(options.work / f"{name}.json", partial(llama.quality, name))
        budgets = [float(f"{quality['kl']:.2g}"), *(options.max_kl if name == "Q8_0" else ())]
        rows = [_cells(f"llama.cpp {name}", quality, llama.file(name)), *map(ours.cells, budgets)]
        sides = [partial(llama.speeds, name), *(partial(ours.speeds, kl) for kl in budgets)]
        rounds = [[_when_idle(side) for side in sides] for _ in range(options.rounds)]
        for peer, *own in np.median(rounds, axis=0).T if rounds else ():
            rows[0].append(f"{peer:,.0f}")
            for row, speed in zip(rows[1:], own, strict=True):
                row.append(f"{speed:,.0f} ({speed / peer:.2f}x)")
        print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n", flush=True)
    for max_kl in () if options.llama else options.max_kl:
        print(f"| {' | '.join(ours.cells(max_kl))} | | | |", flush=True)


if __name__ == "__main__":
    main()
