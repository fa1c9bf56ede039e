"""A seeded float16 decoder of 1.1 billion parameters: compiling it, and reading its weights.

    python examples/benchmarks/large_decoder.py build scratch/
    python examples/benchmarks/large_decoder.py compile scratch/ --precision int4
    python examples/benchmarks/large_decoder.py decode scratch/

The model has TinyLlama's sizes and takes 2.2 GB. `compile` gives the time and the peak resident
memory of `tunecli compile`. `decode` takes turns at tokens and at plain reads of as many bytes,
which are the machine's bandwidth on the same threads.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper

import tunecli
from tunecli.comparison.latency import wait_until_idle
from tunecli.measure.timing import time_in_turn
from tunecli.targets.memory import aligned_zeros

sys.path.append(str(Path(__file__).parents[1]))
from generate import greedy_tokens

WIDTH, HIDDEN, HEADS, KEY_HEADS, VOCABULARY, POSITIONS = 2048, 5632, 32, 4, 32000, 2048
DEPTH = WIDTH // HEADS
_DATA = "model.data"
_TURN = 8
"""The tokens, or the reads, in one turn."""


class Decoder:
    """Llama's layers as ONNX Runtime's exporter spells them. Weights go straight to a file."""

    def __init__(self, data: BinaryIO) -> None:
        self._data, self._rng = data, np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def node(self, op_type: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or f"{op_type}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def weight(self, values: Any) -> str:
        tensor = TensorProto(
            name=f"weight{len(self.weights)}",
            dims=values.shape,
            data_type=TensorProto.FLOAT16,
            data_location=TensorProto.EXTERNAL,
        )
        tensor.external_data.add(key="location", value=_DATA)
        tensor.external_data.add(key="offset", value=str(self._data.tell()))
        self._data.write(values.astype(np.float16).data)
        self.weights.append(tensor)
        return tensor.name

    def random(self, rows: int, columns: int) -> str:
        values = self._rng.random((rows, columns), np.float32) - 0.5
        return self.weight(values * (12 / rows) ** 0.5)

    def linear(self, x: str, k: int, n: int, name: str = "") -> str:
        return self.node("MatMul", x, self.random(k, n), name=name)

    def norm(self, x: str) -> str:
        return self.node("RMSNormalization", x, self.weight(np.ones(WIDTH)))

    def layer(self, x: str, number: int, shared: list[str]) -> str:
        normed, attended = self.norm(x), f"attended{number}"
        inputs = [self.linear(normed, WIDTH, n * DEPTH) for n in (HEADS, KEY_HEADS, KEY_HEADS)]
        self.nodes.append(
            helper.make_node(
                "GroupQueryAttention",
                [*inputs, *cache_names("past_key_values", number), *shared],
                [attended, *cache_names("present", number)],
                domain="com.microsoft",
                num_heads=HEADS,
                kv_num_heads=KEY_HEADS,
                do_rotary=1,
            )
        )
        x = self.node("Add", x, self.linear(attended, WIDTH, WIDTH))
        normed = self.norm(x)
        gate = self.linear(normed, WIDTH, HIDDEN)
        gate = self.node("Mul", gate, self.node("Sigmoid", gate))
        hidden = self.node("Mul", gate, self.linear(normed, WIDTH, HIDDEN))
        return self.node("Add", x, self.linear(hidden, HIDDEN, WIDTH))

    def whole(self, layers: int) -> None:
        one = self.node("Constant", value_ints=[1])
        lengths = self.node("ReduceSum", "attention_mask", one, keepdims=0)
        total = self.node("Gather", self.node("Shape", "attention_mask"), one)
        shared = [
            self.node("Cast", value, to=TensorProto.INT32)
            for value in (self.node("Sub", lengths, one), total)
        ]
        angles = np.outer(np.arange(POSITIONS), 1e4 ** (np.arange(0, -DEPTH, -2) / DEPTH))
        shared += [self.weight(np.cos(angles)), self.weight(np.sin(angles))]
        x = self.node("Gather", self.random(VOCABULARY, WIDTH), "input_ids")
        for number in range(layers):
            x = self.layer(x, number, shared)
        self.linear(self.norm(x), WIDTH, VOCABULARY, "logits")


def cache_names(prefix: str, *layers: int) -> list[str]:
    return [f"{prefix}.{layer}.{kind}" for layer in layers for kind in ("key", "value")]


def build(options: argparse.Namespace) -> None:
    options.folder.mkdir(parents=True, exist_ok=True)
    with (options.folder / _DATA).open("wb") as data:
        decoder = Decoder(data)
        decoder.whole(options.layers)
    tensor, layers = helper.make_tensor_value_info, range(options.layers)
    inputs = [
        tensor("input_ids", TensorProto.INT64, ["batch", "new"]),
        tensor("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *(
            tensor(name, TensorProto.FLOAT16, ["batch", KEY_HEADS, "past", DEPTH])
            for name in cache_names("past_key_values", *layers)
        ),
    ]
    names = ["logits", *cache_names("present", *layers)]
    outputs = [tensor(name, TensorProto.FLOAT16, None) for name in names]
    graph = helper.make_graph(decoder.nodes, "decoder", inputs, outputs, decoder.weights)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets), options.folder / "model.onnx")


def compile_model(options: argparse.Namespace) -> None:
    source, result = options.folder / "model.onnx", options.folder / "model.tcm"
    command = [sys.executable, "-m", "tunecli", "compile", source, "-o", result, "--no-fallback"]
    command += ["--threads", str(options.threads), "--precision", options.precision]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit("tunecli compile failed")
    size, peak = (options.folder / _DATA).stat().st_size, usage.ru_maxrss * 1024
    print(f"{size / 2e9:.2f} billion parameters, {size / 1e6:.0f} MB")
    print(
        f"compiled in {time.perf_counter() - start:.0f} s to {result.stat().st_size / 1e6:.0f} MB"
    )
    print(f"peak memory {peak / 1e6:.0f} MB, {peak / size:.2f} times the file")


def decode(options: argparse.Namespace) -> None:
    model = tunecli.load(options.folder / "model.tcm", threads=options.threads)
    # A token reads one row of the embedding table, which is the first of the large weights.
    sizes = [section.nbytes for section in model.artifact.sections.values()]
    nbytes = sum(sizes) - next(size for size in sizes if size >= VOCABULARY * WIDTH // 2)
    memory = aligned_zeros(nbytes)
    memory[:] = 1
    parts, tokens = np.array_split(memory, options.threads), greedy_tokens(model, range(32))
    next(tokens)

    def timed(work: Any) -> float:
        wait_until_idle()
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) / _TURN

    with ThreadPoolExecutor(options.threads) as pool:
        works = (
            lambda: list(itertools.islice(tokens, _TURN)),
            lambda: list(pool.map(lambda part: [part.max() for _ in range(_TURN)], parts)),
        )
        turns = time_in_turn([lambda work=work: timed(work) for work in works], options.seconds)
    token_s, read_s = map(statistics.median, turns)
    print(f"{1 / token_s:.1f} tokens a second, each of which reads {nbytes / 1e6:.0f} MB")
    print(f"{nbytes / token_s / 1e9:.1f} GB/s, {read_s / token_s:.0%} of a plain read")
    print(f"a plain read reaches {nbytes / read_s / 1e9:.1f} GB/s")


def main() -> None:
    steps = {"build": build, "compile": compile_model, "decode": decode}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=steps)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--precision", default="int4", help="float32 keeps the float16 weights")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=8, help="of timing")
    options = parser.parse_args()
    steps[options.step](options)


if __name__ == "__main__":
    main()
