"""A detector with NonMaxSuppression in its graph, untuned, interleaved with ONNX Runtime.

    python examples/benchmarks/detector.py [--threads 2] [--seconds 3]

The network is built here with seeded weights, after YOLOv8n's backbone, and its image's height and
width are open. Exits 1 unless both runtimes find the same boxes, and none in a blank image.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper
from peers import onnx_runtime

import tunecli
from tunecli.comparison.latency import interleave

CLASSES = 80
STAGES = ((32, 1), (64, 2), (128, 2), (256, 1))
"""The channels and the bottlenecks of each."""


class Network:
    def __init__(self):
        self.nodes, self.weights, self.rng = [], [], np.random.default_rng(0)

    def add(self, op_type, *inputs, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                self.weights.append(
                    numpy_helper.from_array(np.array(value), f"w{len(self.weights)}")
                )
            names.append(value if isinstance(value, str) else self.weights[-1].name)
        self.nodes.append(helper.make_node(op_type, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def cut(self, x, axis, start, end):
        return self.add("Slice", x, [start], [end], [axis])

    def conv(self, x, inputs, outputs, kernel=1, stride=1, centre=0.0, gain=1.5):
        weight = self.rng.normal(0, gain / kernel / inputs**0.5, (outputs, inputs, kernel, kernel))
        bias = self.rng.normal(centre, 0.02, outputs)
        window = {"pads": [kernel // 2] * 4, "strides": [stride] * 2}
        return self.add("Conv", x, weight.astype("f"), bias.astype("f"), **window)

    def layer(self, *arguments):
        y = self.conv(*arguments)
        return self.add("Mul", y, self.add("Sigmoid", y))

    def block(self, x, channels, bottlenecks):
        half, x = channels // 2, self.layer(x, channels, channels)
        parts = [self.cut(x, 1, 0, half), self.cut(x, 1, half, channels)]
        for _ in range(bottlenecks):
            inner = self.layer(self.layer(parts[-1], half, half, 3), half, half, 3)
            parts.append(self.add("Add", parts[-1], inner))
        return self.layer(self.add("Concat", *parts, axis=1), half * len(parts), channels)

    def head(self, x, channels):
        y = self.conv(self.layer(x, channels, 64, 3), 64, 4 + CLASSES, centre=-2.0, gain=0.12)
        return self.add("Reshape", self.add("Sigmoid", y), [0, 0, -1])

    def model(self):
        x, heads = self.layer("image", 3, 16, 3, 2), []
        for channels, bottlenecks in STAGES:
            x = self.block(self.layer(x, channels // 2, channels, 3, 2), channels, bottlenecks)
            heads += [self.head(x, channels)] if channels > 32 else []
        found = self.add("Concat", *heads, axis=2)
        boxes = self.add("Transpose", self.cut(found, 1, 0, 4), perm=[0, 2, 1])
        boxes = self.add("Mul", boxes, np.float32([8, 8, 1, 1]))
        limits = [100], np.float32([0.45]), np.float32([0.25])
        scores = self.cut(found, 1, 4, 4 + CLASSES)
        chosen = self.add("NonMaxSuppression", boxes, scores, *limits, center_point_box=1)
        kept = self.add("GatherND", boxes, self.add("Gather", chosen, [0, 2], axis=1))
        image = helper.make_tensor_value_info("image", 1, [1, 3, "height", "width"])
        outputs = [helper.make_empty_tensor_value_info(name) for name in (chosen, kept)]
        graph = helper.make_graph(self.nodes, "detector", [image], outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def images():
    for height, width in ((640, 640), (357, 481)):
        yield np.random.default_rng(height).normal(size=(1, 3, height, width)).astype("f")
    yield np.zeros((1, 3, 640, 640), "f")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="of timing, for each image")
    options, proto, agree = parser.parse_args(), Network().model(), True
    with TemporaryDirectory() as folder:
        onnx.save(proto, path := Path(folder) / "detector.onnx")
        model = tunecli.compile(path, threads=options.threads, library=False, fallback=False)
    print("| Image | Boxes | tunecli, ms | ONNX Runtime, ms | Speed-up |\n|---|---|---|---|---|")
    for image in images():
        feeds = {"image": image}
        runs = {
            "ours": lambda feeds=feeds: model.run(None, feeds),
            "theirs": onnx_runtime(proto.SerializeToString(), feeds, options.threads),
        }
        (chosen, boxes), expected = runs["ours"](), runs["theirs"]()
        agree &= np.array_equal(chosen, expected[0]) and np.allclose(boxes, expected[1], atol=1e-4)
        agree &= bool(len(chosen)) == image.any()
        ours, theirs = (one.median_s * 1e3 for one in interleave(runs, options.seconds).values())
        size = "x".join(map(str, image.shape[2:]))
        print(f"| {size} | {len(chosen)} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |")
    sys.exit(0 if agree else "the boxes differ from ONNX Runtime's")


if __name__ == "__main__":
    main()
