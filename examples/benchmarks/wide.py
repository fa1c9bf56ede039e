"""Every family of operators, untuned, beside ONNX Runtime. The worst ratios come first.

    python examples/benchmarks/wide.py [--interface session|tcm|c] [--fixed] [PATTERN]

Both are called from Python on the same arrays, in ONNX's layout, and every answer is checked. A
model is compiled once with its axis open, or with --fixed once for each size. The C export is
called through ctypes. `--seconds 0` only checks, which also fills the sessions' cache.
"""

import argparse
import ctypes
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from peers import Run, largest_error, onnx_runtime
from wide_cases import CASES, Case

import tunecli
from tunecli.comparison.latency import interleave

Feed = dict[str, np.ndarray]
TOLERANCES = {"float16": 4e-3, "uint8": 0.01}
"""As a share of the largest output. A quantised value may land on the neighbouring step."""


def seeded(value: onnx.ValueInfoProto, size: int) -> np.ndarray:
    rng, tensor = np.random.default_rng(list(value.name.encode())), value.type.tensor_type
    shape = [axis.dim_value or size for axis in tensor.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if dtype.kind == "f":
        scale = 0.1 if value.name.startswith("w") else 1
        return (scale * rng.standard_normal(shape, np.float32)).astype(dtype)
    # Without VNNI, ONNX Runtime's sums of larger bytes saturate.
    limit = int(value.name.partition("_")[2] or (2 if dtype.kind == "b" else 64))
    return rng.integers(limit, size=shape).astype(dtype)


def model_of(case: Case) -> onnx.ModelProto:
    header = f'<ir_version: 11, opset_import: ["": {case.opset}]>'
    model = onnx.parser.parse_model(f"{header} case ({case.tensors}) => (y) {{ {case.body} }}")
    for weight in [value for value in model.graph.input if value.name.startswith("w")]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(seeded(weight, 0), weight.name))
        model.graph.input.remove(weight)
    return model


def session(path: Path, dims: dict[str, int], threads: int) -> Callable[[Feed], Run]:
    options = tunecli.SessionOptions()
    options.intra_op_num_threads = threads
    for name, size in dims.items():
        options.add_free_dimension_override_by_name(name, size)
    opened = tunecli.InferenceSession(path, options)
    assert not opened.model.fallback_ops
    return lambda feed: partial(opened.run, None, feed)


def tcm(path: Path, dims: dict[str, int], threads: int) -> Callable[[Feed], Run]:
    tunecli.compile(path, dims=dims, threads=threads, fallback=False).save(path.with_suffix(".tcm"))
    model = tunecli.load(path.with_suffix(".tcm"))
    return lambda feed: partial(model.run, None, feed)


def c_export(path: Path, dims: dict[str, int], threads: int) -> Callable[[Feed], Run]:
    model, folder = (
        tunecli.compile(path, dims=dims, threads=threads),
        tempfile.mkdtemp(dir=path.parent),
    )
    model.export_c(folder)
    library, instance = ctypes.CDLL(f"{folder}/libmodel.so"), ctypes.c_void_p()
    library.model_output_data.restype = ctypes.c_void_p
    assert not library.model_create(ctypes.byref(instance), f"{folder}/model.weights".encode(), 0)

    def addresses(arrays: list[np.ndarray]) -> ctypes.Array:
        return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))

    def bind(feed: Feed) -> Run:
        shapes = [np.array(array.shape, np.int64) for array in feed.values()]
        assert not library.model_set_shapes(instance, addresses(shapes))
        (output,) = model.run(None, feed)
        output.fill(0)
        arguments = (instance, addresses(list(feed.values())), addresses([output]))
        assert not library.model_run(*arguments)
        # An output whose shape depends on the data stays in the instance.
        ctypes.memmove(output.ctypes.data, library.model_output_data(instance, 0), output.nbytes)

        def run() -> list[np.ndarray]:
            library.model_run(*arguments)
            return [output]

        return run

    return bind


INTERFACES = {"session": session, "tcm": tcm, "c": c_export}


def rows_of(name: str, path: Path, options: argparse.Namespace) -> Iterator[tuple[float, str]]:
    model, bind = model_of(CASES[name]), None
    onnx.save(model, path)
    for size in CASES[name].sizes:
        if bind is None or options.fixed:
            dims = {"n": size} if options.fixed else {}
            bind = INTERFACES[options.interface](path, dims, options.threads)
        feed = {value.name: seeded(value, size) for value in model.graph.input}
        runs = {"ours": bind(feed), "theirs": onnx_runtime(str(path), feed, options.threads)}
        (ours,), (theirs,) = (run() for run in runs.values())
        if not np.array_equal(ours, theirs):
            error = largest_error([ours.astype(np.float64)], [theirs.astype(np.float64)])
            assert error < TOLERANCES.get(ours.dtype.name, 1e-4), f"{name} at {size}: {error}"
        if options.seconds:
            ours_s, theirs_s = (one.median_s for one in interleave(runs, options.seconds).values())
            ratio = theirs_s / ours_s
            yield (
                ratio,
                f"{name:30}{size:>11,}{ours_s * 1e6:13,.1f}{theirs_s * 1e6:18,.1f}{ratio:9.2f}x",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="only cases whose names match")
    parser.add_argument("--interface", choices=INTERFACES, default="session")
    parser.add_argument("--fixed", action="store_true", help="compile for each size")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each row")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        names = [name for name in CASES if re.search(options.pattern, name)]
        path = Path(folder, "case.onnx")
        rows = sorted(row for name in names for row in rows_of(name, path, options))
    if rows:
        print(f"{'case':30}{'n':>11}{'tunecli, us':>13}{'ONNX Runtime, us':>18}{'speed-up':>10}")
        print(*(text for _, text in rows), sep="\n")
        mean = statistics.geometric_mean(ratio for ratio, _ in rows)
        print(f"The geometric mean of {len(rows)} rows is {mean:.2f}x.")


if __name__ == "__main__":
    main()
