"""Hand-made programs with open sizes, branches and loops, against the same steps in NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from tests.programs import COUNT, ROWS, TARGET, WIDTH, Sketch, counted_rows, evaluated
from tunecli.compiler.compile import Choice, compile_program
from tunecli.compiler.planner import default_config
from tunecli.compiler.ranges import Ranges, Variant
from tunecli.errors import InputError
from tunecli.graph.program import IfStep, LoopStep, SizeStep, Slot
from tunecli.ops.conditions import Condition
from tunecli.ops.matmul import Matmul
from tunecli.runtime.model import load
from tunecli.sizes import Symbol, maximum, minimum

BUILT = {}


def build(program, choices=None):
    return compile_program(program, TARGET, choices or {}, built=BUILT)


def rows_of(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32)


def assert_runs_as_written(model, program, feed):
    expected = evaluated(program, feed)
    for got, wanted in zip(model.run(None, feed), expected, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def random_steps(sketch, rng, value, depth):
    """Steps that turn one buffer of ROWS rows into another, through all kinds of control."""
    steps, earlier = [], [value]
    for _ in range(rng.integers(1, 4)):
        source, result = rng.choice(earlier), sketch.temporary(ROWS.size)
        kind = rng.integers(4) if depth else 0
        if kind == 0:
            steps.append(sketch.product(source, result))
        elif kind == 1:
            branches = []
            for _ in range(2):
                inner, last = random_steps(sketch, rng, source, depth - 1)
                branches.append((*inner, sketch.product(last, result)))
            steps.append(IfStep(Slot("flags", int(rng.integers(3))), *branches, "choose"))
        elif kind == 2:
            inner, last = random_steps(sketch, rng, result, depth - 1)
            trips, flag = (
                minimum(ROWS.size, int(rng.integers(4))),
                rng.choice([None, Slot("flags")]),
            )
            counter, row = sketch.symbol(), sketch.temporary(1)
            # One row changes for each trip, at an offset that follows the counter.
            at = WIDTH * counter.size
            body = (
                *inner,
                sketch.product(last, result),
                sketch.product(Slot(result, at), row, rows=1),
                sketch.product(row, Slot(result, at), rows=1),
            )
            steps += [sketch.product(source, result), LoopStep(counter, trips, flag, body, "again")]
        else:
            # Some of the rows go through a buffer whose size is read from the data.
            read = sketch.symbol()
            part = sketch.temporary(1000 * read.size)
            steps += [
                sketch.product(source, result),
                SizeStep(read, Slot("counts", int(rng.integers(3))), "read"),
                SizeStep(COUNT, minimum(read.size, ROWS.size), "clamp"),
                sketch.product(source, part, rows=COUNT.size),
                sketch.product(part, result, rows=COUNT.size),
            ]
        earlier.append(result)
    return steps, earlier[-1]


@pytest.mark.parametrize("seed", range(25))
def test_random_nests_of_branches_loops_and_sizes(seed):
    rng, sketch = np.random.default_rng(seed), Sketch()
    sketch.input("flags", (3,), "bool")
    sketch.input("counts", (3,), "int64")
    steps, last = random_steps(sketch, rng, sketch.input("x", (ROWS.size, WIDTH)), depth=3)
    program = sketch.program([*steps, sketch.product(last, sketch.output("y", ROWS.size))])
    model = build(program)
    for rows in (5, 0, 1, 700, 2, 33):
        flags, counts = rng.random(3) < 0.7, rng.integers(40, size=3)
        feed = {"x": rows_of(rows), "flags": flags, "counts": counts}
        assert_runs_as_written(model, program, feed)


def test_an_output_whose_size_is_read_from_the_data(tmp_path):
    program = counted_rows()
    build(program).save(tmp_path / "model.tcm")
    model = load(tmp_path / "model.tcm")
    assert [one.shape for one in model.get_outputs()] == [["count", WIDTH], ["rows", WIDTH]]
    for rows, count in ((4, 2), (4, 0), (900, 900), (3, 3)):
        assert_runs_as_written(model, program, {"x": rows_of(rows), "count": np.array(count)})
    for count, message in (
        (-1, "a size in node 'read' must be from 0 to .*, but it is -1"),
        (
            5,
            "count must be at most rows .too few rows. in node 'enough', but count is 5 and rows",
        ),
    ):
        with pytest.raises(InputError, match=message):
            model.run(None, {"x": rows_of(4), "count": np.array(count)})
    given = {"some": np.empty((2, WIDTH), np.float32)}
    feed = {"x": rows_of(4), "count": np.array(2)}
    assert model.run(None, feed, outputs=given)[0] is given["some"]
    assert np.array_equal(given["some"], model.run(None, feed)[0])


def test_a_loop_leaves_the_trips_made_in_its_counter_and_a_profile_counts_them():
    sketch, trip = Sketch(), Symbol("trip")
    sketch.input("go", (), "bool")
    x, all_rows = sketch.input("x", (ROWS.size, WIDTH)), sketch.temporary(ROWS.size)
    at = WIDTH * trip.size
    body = (sketch.product(Slot(x, at), Slot(all_rows, at), rows=1),)
    loop = LoopStep(trip, ROWS.size, Slot("go"), body, "scan")
    program = sketch.program([loop, sketch.product(all_rows, sketch.output("y", trip.size))])
    model = build(program)
    for go, trips in ((True, 6), (False, 0)):
        feed = {"x": rows_of(6), "go": np.array(go)}
        assert_runs_as_written(model, program, feed)
        inside, after = model.profile(feed)
        assert (inside.runs, inside.flops) == (trips, trips * 2 * WIDTH**2)
        assert (after.runs, after.flops, inside.time_s > 0) == (1, inside.flops, go)


@pytest.mark.parametrize("rows", range(9))
def test_sizes_are_computed_as_python_does(rows):
    size = ROWS.size
    for value in ((size - 5) // 3, 7 // (size - 4), maximum(size * size - 9, 2 - size) // -2):
        sketch, result = Sketch(), Symbol("result", -100, 100)
        sketch.input("x", (size, WIDTH))
        sketch.output("y", result.size + 100)
        program = sketch.program([SizeStep(result, value, "set")])
        feed = {"x": rows_of(rows)}
        assert build(program).run(None, feed)[0].shape == evaluated(program, feed)[0].shape


def test_a_call_picks_its_kernel_by_size_and_packs_weights_once():
    sketch = Sketch()
    step = sketch.product(sketch.input("x", (ROWS.size, WIDTH)), sketch.output("y", ROWS.size))
    program, config = sketch.program([step]), default_config(step.task, TARGET)
    tasks = [Matmul(Symbol("rows", typical=rows).size, WIDTH, WIDTH) for rows in (2, 10, 50)]
    ranges = Ranges(ROWS.size, tuple(map(Variant, (4, 20, 21), tasks, [config] * 3)))
    model = build(program, {step.task: Choice(config, "tuned", ranges=ranges)})
    assert model.artifact.weights.size == build(program).artifact.weights.size
    # Only the picked kernel's address is valid, so running any other would crash.
    for rows, task in zip((0, 4, 5, 20, 21, 99), sorted(tasks * 2, key=tasks.index), strict=True):
        feed = {"x": rows_of(rows)}
        assert model.profile(feed)[0].task == task.name
        kernels = model.artifact.plan.kernels
        picked = next(at for at, kernel in enumerate(kernels) if kernel.task == task.name)
        addresses = model._open().executor._loaded.kernels
        kept = addresses.copy()
        addresses[np.arange(len(kernels)) != picked] = 0
        assert_runs_as_written(model, program, feed)
        addresses[:] = kept


def two_inputs():
    sketch, limited = Sketch(), Symbol("length", 1, 16)
    sketch.input("a", (limited.size, WIDTH))
    sketch.input("b", (ROWS.size, limited.size))
    sketch.input("both", (ROWS.size + limited.size,))
    program = sketch.program([sketch.product("a", sketch.output("y", limited.size))])
    return replace(program, conditions=(Condition(ROWS.size, "<=", 2 * limited.size, "a slice"),))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(17, WIDTH), (1, 17), (18,)], r"axis 0 of input 'a' .length. is 17 .* from 1 to 16"),
        ([(0, WIDTH), (0, 0), (0,)], r"axis 0 of input 'a' .length. is 0"),
        ([(2, WIDTH), (1, 3), (3,)], r"axis 1 of input 'b' .* must be 2, .*axis 0 of 'a'"),
        ([(2, WIDTH), (1, 2), (4,)], r"axis 0 of input 'both' .length \+ rows. is 4 but must be 3"),
        (
            [(2, WIDTH), (5, 2), (7,)],
            r"at most 2\*length .a slice., but .* rows is 5 .axis 0 of 'b'",
        ),
        ([(2, 5), (1, 2), (3,)], r"shape \[2, 5\] but the model was compiled for \[length, 4\]"),
        ([(2,), (1, 2), (3,)], r"input 'a' has shape \[2\]"),
    ],
)
def test_a_bad_size_names_its_axis_and_leaves_the_model_usable(shapes, message):
    program = two_inputs()
    model = build(program)

    def feed(shapes):
        return {
            name: np.ones(one, np.float32) for name, one in zip(program.inputs, shapes, strict=True)
        }

    for _ in range(2):
        with pytest.raises(InputError, match=message):
            model.run(None, feed(shapes))
        assert_runs_as_written(model, program, feed([(2, WIDTH), (1, 2), (3,)]))


@pytest.mark.parametrize("kind", ["output", "temporary"])
@pytest.mark.parametrize("power", [2, 3])
def test_a_size_beyond_memory_or_beyond_an_int64_is_refused(kind, power):
    sketch, rows = Sketch(), ROWS.size
    sketch.input("x", (rows, 0))
    huge = rows * rows if power == 2 else rows * rows * rows
    buffer = sketch.output("y", huge) if kind == "output" else sketch.temporary(huge)
    step = sketch.product(buffer, sketch.output("z", minimum(rows, 1)))
    model = build(sketch.program([step]))
    with pytest.raises(InputError, match=r"more memory .* rows is 100000000 .axis 0 of 'x'"):
        model.run(None, {"x": np.ones((10**8, 0), np.float32)})
    assert model.run(["z"], {"x": np.ones((3, 0), np.float32)})[0].shape == (1, WIDTH)
