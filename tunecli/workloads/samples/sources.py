"""Real inputs for a model: reading them, and refusing those that it could not be run on."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import xxhash
from onnx import numpy_helper

from tunecli.artifact.plan import HostBuffer
from tunecli.errors import InputError, UsageError
from tunecli.ops.task import Array, Shape, is_floating
from tunecli.runtime.inputs import TensorInfo, conform, wrong_inputs
from tunecli.workloads.samples.npz import read_arrays
from tunecli.workloads.samples.recording import is_recording, recorded_calls, sample_files

SampleSource: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Inputs: TypeAlias = Mapping[str, tuple[tuple[int | str, ...] | None, str]]
"""Each input's axes and dtype, as the model declares them."""

_logger = logging.getLogger(__name__)
MOST_SAMPLES = 100_000
_KEPT = 128, 4096
_KEPT_BYTES = 384 << 20
"""Between those two counts, as many samples are kept as fit. An error in labels needs hundreds."""
_REMEDY = "give a folder of .npz files, each written by numpy.savez(path, **{input_name: array})"


@dataclass(frozen=True)
class Sample:
    name: str
    """For messages."""
    feed: dict[str, Array]

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: array.shape for name, array in self.feed.items()}


@dataclass(frozen=True)
class Samples:
    kept: tuple[Sample, ...]
    """No two are equal. Of many, they are a part that is spread evenly, and the `extremes`."""
    shapes: tuple[dict[str, Shape], ...]
    """Of every sample."""
    digest: str
    counts: tuple[int, ...] = ()
    """How many calls had each of `shapes`, where that is not one each."""


def read_samples(source: SampleSource, inputs: Inputs) -> Samples:
    """In a recorded model's folder the sizes are those of all calls, and it may have no sample."""
    calls = recorded_calls(Path(source)) if isinstance(source, str | os.PathLike) else ()
    kept: list[Sample] = []
    shapes: list[dict[str, Shape]] = []
    digests: dict[bytes, None] = {}
    ends: list[Sample] = []
    stride, kept_bytes = 1, 0
    for name, arrays in (_recorded if calls else _named)(source, inputs):
        if len(shapes) == MOST_SAMPLES:
            raise UsageError(f"there are over {MOST_SAMPLES:,} samples; a hundred are plenty")
        try:
            feed = _checked(arrays, inputs)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        sample = Sample(name, feed)
        shapes.append(sample.shapes)
        # A copy of a sample that the choice was made on would prove nothing when kept aside.
        if (digest := _digest(feed)) not in digests:
            if len(digests) % stride == 0:
                kept.append(sample)
                kept_bytes += _nbytes(sample)
            digests[digest] = None
            ends = extremes([*ends, sample])
        if len(kept) > _KEPT[kept_bytes <= _KEPT_BYTES]:
            kept, stride = kept[::2], 2 * stride
            kept_bytes = sum(map(_nbytes, kept))
    if calls:
        shapes = [kind.shapes for kind in calls]
    elif not kept:
        raise UsageError(f"there are no samples; {_REMEDY}")
    kept = list({id(sample): sample for sample in (*kept, *ends)}.values())
    whole = xxhash.xxh3_64_hexdigest(b"".join(digests))
    return Samples(tuple(kept), tuple(shapes), whole, tuple(kind.count for kind in calls))


def extremes(samples: Sequence[Sample]) -> list[Sample]:
    """For each axis that varies, the first samples at its least and at its largest size."""
    rows = ([size for array in sample.feed.values() for size in array.shape] for sample in samples)
    places = {
        sizes.index(end)
        for sizes in zip(*rows, strict=False)
        if min(sizes) < max(sizes)
        for end in (min(sizes), max(sizes))
    }
    return [samples[place] for place in sorted(places or {0})]


def _nbytes(sample: Sample) -> int:
    return sum(array.nbytes for array in sample.feed.values())


def _named(source: SampleSource, inputs: Inputs) -> Iterator[tuple[str, Any]]:
    if isinstance(source, str | os.PathLike):
        yield from _from_folder(Path(source), inputs)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
        yield from ((f"sample {index}", arrays) for index, arrays in enumerate(source))
    else:
        raise UsageError(
            "samples are a folder, or a list with a dictionary of inputs for each call, "
            f"not a {type(source).__name__}"
        )


def _recorded(source: Any, inputs: Inputs) -> Iterator[tuple[str, Any]]:
    """Nobody chose these, so one with a NaN, or one that a power cut damaged, is only left out."""
    tensors = [TensorInfo(name, None, dtype) for name, (_, dtype) in inputs.items()]
    causes = []
    for path in sample_files(Path(source)):
        try:
            yield str(path), _checked(read_arrays(path, tensors), inputs)
        except InputError as error:
            causes.append(str(error).partition("; ")[0])
    if causes:
        _logger.warning(f"{source}: {len(causes)} of the samples cannot be used: {causes[0]}")


def _from_folder(folder: Path, inputs: Inputs) -> Iterator[tuple[str, Any]]:
    if is_recording(folder):
        raise UsageError(
            f"{folder} is a whole program's recording; run `tunecli tune {folder}`, or give "
            "--samples the model's own folder in it"
        )
    try:
        # Hidden files include the `._NAME.npz` that macOS leaves in archives.
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise UsageError(f"cannot read --samples {folder}: {error.strerror}; {_REMEDY}") from error
    files = [path for path in paths if path.suffix.lower() == ".npz"]
    data_sets = [path for path in paths if path.name.startswith("test_data_set_") and path.is_dir()]
    if not files and not data_sets:
        raise UsageError(f"{folder} holds no .npz file and no test_data_set_* folder; {_REMEDY}")
    tensors = [TensorInfo(name, None, dtype) for name, (_, dtype) in inputs.items()]
    yield from ((str(path), read_arrays(path, tensors)) for path in files)
    yield from ((str(path), _data_set(path, list(inputs))) for path in data_sets)


def _data_set(folder: Path, names: list[str]) -> dict[str, Array]:
    """ONNX's own form. A tensor without the name of an input is the input of its number."""
    arrays = {}
    for index, name in enumerate(names):
        if not (path := folder / f"input_{index}.pb").exists():
            continue
        try:
            tensor = onnx.load_tensor(path)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                raise ValueError("its data is in another file")
            arrays[tensor.name if tensor.name in names else name] = numpy_helper.to_array(tensor)
        except Exception as error:  # Damage surfaces from protobuf, NumPy and onnx itself.
            raise InputError(
                f"cannot read {path} as an ONNX tensor ({error}); write it again"
            ) from error
    return arrays


def _checked(arrays: Any, inputs: Inputs) -> dict[str, Array]:
    if not isinstance(arrays, Mapping):
        raise InputError(f"it is a {type(arrays).__name__}; give a dictionary of inputs by name")
    if set(arrays) != set(inputs):
        raise wrong_inputs(arrays, tuple(inputs))
    feed = {}
    named: dict[str, tuple[str, int]] = {}
    for name, (axes, dtype) in inputs.items():
        # A generator may fill the same arrays again for its next sample.
        array = feed[name] = conform(name, arrays[name], HostBuffer("input", None, dtype)).copy()
        if axes is not None:
            _check_axes(name, array.shape, axes, named)
        if is_floating(array) and not np.isfinite(array).all():
            kind = "NaN" if np.isnan(array).any() else "an infinity"
            raise InputError(f"input {name!r} holds {kind}; mend the sample, or leave it out")
    return feed


def _check_axes(
    name: str, shape: Shape, axes: tuple[int | str, ...], named: dict[str, tuple[str, int]]
) -> None:
    pairs = list(zip(axes, shape, strict=False))
    if len(axes) != len(shape) or any(isinstance(a, int) and a != size for a, size in pairs):
        ranks = f"rank {len(shape)}, not {len(axes)}: " if len(axes) != len(shape) else ""
        raise InputError(
            f"input {name!r} has {ranks}shape {list(shape)}, where the model takes "
            f"[{', '.join(map(str, axes))}]; a sample is one whole call, with its batch axis"
        )
    for axis, size in pairs:
        if isinstance(axis, str) and (first := named.setdefault(axis, (name, size)))[1] != size:
            raise InputError(
                f"{axis} is {first[1]} in {first[0]!r} and {size} in {name!r}; they must agree"
            )


def _digest(feed: Mapping[str, Array]) -> bytes:
    digest = xxhash.xxh3_128()
    for array in feed.values():
        digest.update(repr(array.shape).encode())
        digest.update(array.tobytes())
    return digest.digest()
