"""Times operators that run as generic kernels, interleaved with ONNX Runtime.

    python examples/benchmarks/primitives.py [--threads 2] [--seconds 1] [PATTERN]

Both are called from Python on the same arrays, in ONNX's layout. Cases that end in `last` transpose
from and to channels-last, so that they show the kernel that runs between two convolutions.
"""

import argparse
import re

import numpy as np
import onnx.parser
import onnxruntime

from tunecli.comparison.latency import interleave
from tunecli.compiler.compile import compile_program
from tunecli.graph.loading.load import load_graph
from tunecli.graph.pipeline import prepare
from tunecli.targets.parse import parse_target

TOKENS = "float[1,512,768] x, float[768] s, float[768] b"
IMAGE, IMAGE_LAST = "float[1,64,112,112] x", "float[1,112,112,64] x"
POOL = "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>"
DOUBLE = "s = Constant<value_floats=[1.,1.,2.,2.]>()"


def channels_last(body):
    return f"t = Transpose<perm=[0,3,1,2]>(x) {body} y = Transpose<perm=[0,2,3,1]>(u)"


CASES = {
    "add": ("float[512,768] x, float[512,768] z", "y = Add(x, z)"),
    "gelu": ("float[512,768] x", "y = Gelu(x)"),
    "softmax": ("float[12,197,197] x", "y = Softmax(x)"),
    "softmax of 49": ("float[9408,49] x", "y = Softmax(x)"),
    "softmax of 10": ("float[20000,10] x", "y = Softmax(x)"),
    "softmax over channels": ("float[1,21,128,128] x", "y = Softmax<axis=1>(x)"),
    "layer norm": (TOKENS, "y = LayerNormalization(x, s, b)"),
    "row sums": ("float[2048,512] x", "a = Constant<value_ints=[1]>() y = ReduceSum(x, a)"),
    "column sums": ("float[2048,512] x", "a = Constant<value_ints=[0]>() y = ReduceSum(x, a)"),
    "total": ("float[2048,512] x", "y = ReduceSum(x)"),
    "arg max": ("float[1,21,128,128] x", "y = ArgMax<axis=1>(x)"),
    "transpose": ("float[1000,1000] x", "y = Transpose(x)"),
    "to channels last": (IMAGE, "y = Transpose<perm=[0,2,3,1]>(x)"),
    "concat": ("float[3136,64] x, float[3136,96] z", "y = Concat<axis=1>(x, z, x)"),
    "embedding": ("float[8000,768] x, int64[512] i", "y = Gather(x, i)"),
    "max pool": (IMAGE, f"y = {POOL}(x)"),
    "max pool last": (IMAGE_LAST, channels_last(f"u = {POOL}(t)")),
    "wide max pool": (
        "float[1,1,480,640] x",
        "y = MaxPool<kernel_shape=[9,9], pads=[4,4,4,4]>(x)",
    ),
    "global pool last": (IMAGE_LAST, channels_last("u = GlobalAveragePool(t)")),
    "instance norm last": (
        f"{IMAGE_LAST}, float[64] s, float[64] b",
        channels_last("u = InstanceNormalization(t, s, b)"),
    ),
    "group norm last": (
        f"{IMAGE_LAST}, float[64] s, float[64] b",
        channels_last("u = GroupNormalization<num_groups=16>(t, s, b)"),
    ),
    "nearest": ("float[1,64,56,56] x", f'{DOUBLE} y = Resize(x, "", s)'),
    "bilinear": ("float[1,64,56,56] x", f'{DOUBLE} y = Resize<mode="linear">(x, "", s)'),
    "bilinear last": (
        "float[1,56,56,64] x",
        channels_last(f'{DOUBLE} u = Resize<mode="linear">(t, "", s)'),
    ),
    "shuffle last": (
        "float[1,28,28,116] x",
        "a = Constant<value_ints=[784,2,58]>() t = Reshape(x, a) y = Transpose<perm=[0,2,1]>(t)",
    ),
    "rotary": (
        "float[1,12,512,64] x, float[1,512,32] c, float[1,512,32] s",
        "y = RotaryEmbedding(x, c, s)",
    ),
}


def compare(inputs, body, threads, seconds):
    """The median seconds of tunecli and of ONNX Runtime."""
    header = '<ir_version: 11, opset_import: ["": 23]>'
    proto = onnx.parser.parse_model(f"{header} case ({inputs}) => (y) {{ {body} }}")
    target = parse_target("llvm", threads)
    ours = compile_program(prepare(load_graph(proto), target), target, fallback=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    theirs = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    rng, feed = np.random.default_rng(0), {}
    for one in theirs.get_inputs():
        is_index = "int64" in one.type
        feed[one.name] = (
            rng.integers(8000, size=one.shape) if is_index else rng.random(one.shape, "f")
        )
    (result,) = ours.run(None, feed)
    np.testing.assert_allclose(result, theirs.run(None, feed)[0], rtol=1e-4, atol=1e-4)
    runs = {"ours": lambda: ours.run(None, feed), "theirs": lambda: theirs.run(None, feed)}
    times = interleave(runs, seconds)
    return times["ours"].median_s, times["theirs"].median_s


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="only cases whose names match")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing for each case")
    options = parser.parse_args()
    print(f"{'case':24}{'tunecli':>12}{'ONNX Runtime':>14}{'speed-up':>10}")
    for name, case in CASES.items():
        if re.search(options.pattern, name):
            ours, theirs = compare(*case, options.threads, options.seconds)
            print(f"{name:24}{ours * 1e6:9.0f} us{theirs * 1e6:11.0f} us{theirs / ours:9.2f}x")


if __name__ == "__main__":
    main()
