"""Run one config of a CPU template in this process, and hold it to the task's reference."""

from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from tunecli.schedules.registry import space_for
from tunecli.schedules.render import packers_for, render_cpu
from tunecli.sizes import substitute
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import Pool, StepTable, pool_object
from tunecli.targets.memory import aligned_zeros
from tunecli.targets.parse import parse_target

GUARD = 1024
POISON = 0xFF  # As any float, a NaN.


@cache
def host_targets():
    """This CPU, and the narrower vector units that it can also run."""
    host = replace(parse_target("llvm"), threads=2)
    narrower = [
        replace(host, cpu=cpu, features=features)
        for cpu, features in [("haswell", ("avx", "avx2", "fma", "f16c")), ("nehalem", ("sse4.2",))]
        if set(features) <= set(host.features)
    ]
    return (host, *(target for target in narrower if target.lanes < host.lanes))


@cache
def pool_of(threads):
    return Pool(pool_object(host_targets()[0]), threads)


def guarded(nbytes):
    block = aligned_zeros(nbytes + 2 * GUARD)
    block[:] = POISON
    return block


def packed_inputs(task, config, target, inputs):
    packers = packers_for(task, config, target)
    return {name: packers[name](one) if name in packers else one for name, one in inputs.items()}


@lru_cache(maxsize=4)
def _loaded(task, config_items, target):
    source = render_cpu(task, dict(config_items), target)
    return source, LoadedCode([compile_object(target, source.text)], [source.symbol])


def run_kernel(task, config, target, inputs, at=None):
    """The outputs by name, with the symbols' sizes `at`. Fails on a write anywhere else."""
    source, library = _loaded(task, tuple(config.items()), target)
    packed = packed_inputs(task, config, target, inputs)
    values = np.array([at[symbol.name] for symbol in task.symbols], np.int64)
    task, scratch_bytes = task.at(at), substitute(source.scratch_bytes, at)
    given = [np.frombuffer(packed[operand.name].tobytes(), np.uint8) for operand in task.inputs]
    sizes = [*map(len, given), *(output.nbytes for output in task.outputs), scratch_bytes]
    blocks = [guarded(size) for size in sizes]
    bodies = [block[GUARD:-GUARD] for block in blocks]
    for body, data in zip(bodies, given, strict=False):
        body[:] = data
    for output, body in zip(task.outputs, bodies[len(given) :], strict=False):
        if output.name in task.flags:
            body[:] = 0
    addresses = [block.ctypes.data + GUARD for block in blocks] + [values.ctypes.data]
    pool_of(target.threads).run(StepTable([(library[source.symbol], addresses)]))
    for block in blocks:
        assert (block[:GUARD] == POISON).all() and (block[-GUARD:] == POISON).all()
    for body, data in zip(bodies, given, strict=False):
        assert np.array_equal(body, data)
    return {
        output.name: body.view(output.dtype).reshape(output.shape)
        for output, body in zip(task.outputs, bodies[len(given) :], strict=False)
    }


def assert_matches_reference(task, config, target, inputs=None, tolerance=3e-5, at=None):
    tolerance = max(tolerance, task.rounding_error)
    inputs = inputs or task.at(at).sample_inputs(np.random.default_rng(0))
    outputs = run_kernel(task, config, target, inputs, at)
    for name, expected in task.at(at).reference(inputs).items():
        if name in task.rounded_outputs:
            apart = np.abs(outputs[name].astype(int) - expected)
            assert apart.max(initial=0) <= 1, f"{task} {at} {config}"
            assert apart.sum() <= max(2, apart.size / 100), f"{task} {at} {config}"
            continue
        if outputs[name].dtype == "bfloat16":
            outputs[name], tolerance = outputs[name].astype(np.float32), 4e-3
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
        np.testing.assert_allclose(
            outputs[name],
            expected,
            rtol=0,
            atol=tolerance * largest,
            err_msg=f"{task} {at} {config}",
        )


def random_config(task, target, template, seed):
    """A config of one template that is not rejected, or None where it has none for the task."""
    space, rng = space_for(task, target), np.random.default_rng(seed)
    family = space.families.get(template)
    samples = (family[int(rng.integers(family.size))] for _ in range(2000 if family else 0))
    return next((config for config in samples if space.rejects(config) is None), None)
