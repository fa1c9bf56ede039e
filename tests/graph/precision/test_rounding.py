from functools import cache, partial

import numpy as np
import pytest

from tests.graph.import_harness import Sketch
from tests.graph.lowering.running import program_of
from tests.graph.precision.test_layers import HOST, run
from tunecli.compiler.compile import compile_program
from tunecli.errors import InputError
from tunecli.graph.precision.calibration import Statistics
from tunecli.graph.precision.layers import Layers
from tunecli.tuning.precision.choice import calibrate
from tunecli.workloads.samples.sources import Sample

build = partial(compile_program, target=HOST)


def error(program, own, feed):
    got, expected = (next(iter(run(one, [feed])[0].values())) for one in (program, own))
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@cache
def correlated():
    """A matmul whose input varies mostly in 12 of its 160 directions."""
    m, rng = Sketch(), np.random.default_rng(0)
    program = program_of(m.model(m.MatMul(m.input(200, 160), m.random(160, 50))))
    basis, (name,) = rng.standard_normal((12, 160)), m.feeds
    rows = rng.standard_normal((5, 200, 12)) @ basis + rng.standard_normal((5, 200, 160)) / 2
    *seen, unseen = ({name: np.float32(x + 3)} for x in rows)
    layers, samples = Layers(program, HOST), [Sample("", feed) for feed in seen]
    return program, layers, calibrate(layers, samples, build, covariances=True), unseen


@pytest.mark.parametrize("precision", ["int4", "int6", "int8"])
def test_errors_cancel_on_inputs_like_the_samples(precision):
    program, layers, full, unseen = correlated()
    ((name, seen),) = full.items()
    plain = seen.low, seen.high, seen.mean, seen.deviation
    nearest, whole, leading = (
        error(layers.program(dict.fromkeys(layers.formats, precision), known), program, unseen)
        for known in (
            {name: Statistics(*plain)},
            full,
            {name: Statistics(*plain, seen.covariance().directions())},
        )
    )
    assert max(whole, leading) < (0.8 if precision == "int8" else 0.5) * nearest


def test_each_bit_halves_the_error():
    program, layers, _, unseen = correlated()
    errors = [
        error(layers.program(dict.fromkeys(layers.formats, name)), program, unseen)
        for name in ("int4", "int5", "int6", "int8_blocks")
    ]
    assert np.all(np.array(errors) < [0.1, 0.05, 0.025, 0.01])


def test_columns_of_any_size_keep_their_relative_error():
    m, sizes = Sketch(), np.float32([0, 1e-20, 1, 1e20])
    program = program_of(m.model(m.MatMul(m.input(50, 70), m.random(70, 4) * sizes)))
    layers = Layers(program, HOST)
    narrow = layers.program(dict.fromkeys(layers.formats, "int8_blocks"))
    got, expected = (next(iter(run(one, [m.feeds])[0].values())) for one in (narrow, program))
    assert np.all(np.abs(got - expected) <= 0.4 * sizes)


def with_table(tied, ids):
    m = Sketch()
    table, x = m.random(300, 128), m.feed(ids)
    rows = m.Gather(table, x)
    hidden = m.Add(m.MatMul(m.LayerNormalization(rows, m.random(128)), m.random(128, 128)), rows)
    return program_of(m.model(m.MatMul(hidden, table.T.copy() if tied else m.random(128, 300)))), x


@pytest.mark.parametrize(
    ("tied", "precision", "bits", "most"),
    [(True, "int6", 6, 0.05), (False, "int6", 12, 0.05), (True, "int8", 18, 0.04)],
)
def test_an_embedding_is_narrow_and_a_tied_one_is_stored_once(tied, precision, bits, most):
    ids = np.array([[0, 299, -1], [17, -300, 17]], np.int32 if tied else np.int64)
    program, name = with_table(tied, ids)
    layers = Layers(program, HOST)
    narrow = layers.program(dict.fromkeys(layers.formats, precision))
    assert error(narrow, program, {name: ids}) < most
    with build(narrow) as model:
        assert model.artifact.weights.size < (300 * 128 * bits + 128 * 128 * 8) / 8 * 1.2
        with pytest.raises(InputError, match="range"):
            model.run(None, {name: np.full_like(ids, 300)})


def test_a_table_of_rotations_stays_exact():
    m = Sketch()
    turns = m.Gather(m.random(2000, 16), m.feed(np.arange(3)))
    layers = Layers(
        program_of(m.model(m.Mul(m.MatMul(m.input(3, 64), m.random(64, 16)), turns))), HOST
    )
    narrow = layers.program(dict.fromkeys(layers.formats, "int4"))
    assert [step.task.kind for step in narrow.kernels()].count("rotated_gather") == 0
