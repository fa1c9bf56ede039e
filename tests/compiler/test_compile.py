import numpy as np
import pytest
from onnx import TensorProto

from tests import models
from tests.kernel_harness import random_config
from tests.models import FLOAT, INT64, assert_close, expected_outputs, inputs_of, node
from tests.programs import COUNT, ROWS, TARGET, WIDTH, Sketch
from tunecli.compiler.compile import Choice, compile_program, require_tuned
from tunecli.compiler.planner import default_config
from tunecli.errors import InputError, UnsupportedError, UsageError
from tunecli.graph.program import Buffer, FallbackStep, SizeStep, Slot
from tunecli.sizes import Symbol

BOOL = TensorProto.BOOL


def compile_model(proto, **options):
    return compile_program(models.program_of(proto, TARGET), TARGET, **options)


def kernels_between_fallbacks():
    """Some rows of x are picked by a fallback, and go through a kernel into another."""

    def fallback(op_type, label, inputs, output, **attributes):
        proto = models.make_model([node(op_type, inputs, [output], **attributes)], inputs, {})
        proto.graph.output.add(name=output)
        return FallbackStep(proto.SerializeToString(), tuple(inputs), (output,), label, (op_type,))

    sketch, picked = Sketch(), Symbol("picked", typical=8).size
    sketch.input("x", (ROWS.size, WIDTH))
    sketch.input("count", (), "int64")
    sketch.input("keep", (Symbol("flags").size,), "bool")
    sketch.input("shape", (1,), "int64")
    some, kept, y = (
        sketch.temporary(COUNT.size),
        sketch.temporary(picked),
        sketch.output("y", picked),
    )
    sketch.buffers["flat"] = Buffer("flat", "output", None, "float32")
    rows = (FLOAT, [None, WIDTH])
    steps = [
        SizeStep(COUNT, Slot("count"), "read"),
        sketch.product("x", some),
        fallback("Compress", "pick", {some: rows, "keep": (BOOL, [None])}, kept, axis=0),
        sketch.product(kept, y),
        fallback("Reshape", "fold", {y: rows, "shape": (INT64, [1])}, "flat"),
    ]
    return sketch.program(steps)


def test_recorded_configs_are_applied_and_a_stale_one_is_explained():
    program = models.program_of(models.dense(), TARGET)
    first, second = program.tasks()
    config = random_config(first, TARGET, default_config(first, TARGET)["template"], seed=1)
    stale = {**default_config(second, TARGET), "version": 99}
    choices = {first: Choice(config, "library"), second: Choice(stale, "tuned")}
    model = compile_program(program, TARGET, choices)
    assert [(task.source, task.config, task.reason) for task in model.tasks] == [
        ("library", config, ""),
        ("default", default_config(second, TARGET), "its recorded config is stale"),
    ]
    assert_close(
        model.run(None, inputs_of(model)), expected_outputs(models.dense(), inputs_of(model))
    )
    with pytest.raises(UsageError, match=f"1 of 2 tasks are not tuned: {second.name} .its rec"):
        require_tuned(model)


def test_equal_layers_share_a_kernel_their_weights_and_the_arena():
    layers = [node("MatMul", [f"x{at}", "w"], [f"x{at + 1}"]) for at in range(8)]
    proto = models.make_model(
        layers, {"x0": (FLOAT, [4, 64])}, {"x8": (FLOAT, [4, 64])}, w=(64, 64)
    )
    model = compile_model(proto)
    plan = model.artifact.plan
    assert len(plan.kernels) == len(plan.stages) == 1
    assert model.artifact.weights.size < 2 * 64 * 64 * 4
    assert plan.arena_bytes - plan.kernels[0].scratch_bytes == 2 * 4 * 64 * 4
    assert_close(model.run(None, inputs_of(model)), expected_outputs(proto, inputs_of(model)))


def test_every_fallback_is_listed_at_once():
    program = kernels_between_fallbacks()
    assert compile_program(program, TARGET).fallback_ops == ["Compress", "Reshape"]
    with pytest.raises(UnsupportedError, match=r"Compress .node 'pick'., Reshape .node 'fold'"):
        compile_program(program, TARGET, fallback=False)


def test_sizes_pass_from_steps_to_fallbacks_and_back():
    program = kernels_between_fallbacks()
    model, (first, second) = compile_program(program, TARGET), program.constants.values()
    x = np.random.default_rng(0).standard_normal((9, WIDTH), np.float32)
    for count, keep in ((3, [1, 0, 1]), (2, [0, 0]), (9, [1] * 8 + [0])):
        feed = {"x": x, "count": count, "keep": np.array(keep, bool), "shape": [-1]}
        expected = (x[:count] @ first)[feed["keep"]] @ second
        assert_close(model.run(None, feed), [expected, expected.ravel()])
    with pytest.raises(InputError, match=r"node 'fold' .Reshape. failed"):
        model.run(None, {**feed, "shape": [5]})


def test_outputs_that_are_inputs_constants_or_empty_are_arrays_of_their_own():
    proto = models.make_model(
        [node("Identity", ["x"], ["same"]), node("Relu", ["none"], ["nothing"])],
        {"x": (FLOAT, []), "none": (FLOAT, [0, 2]), "unused": (INT64, [2])},
        {"same": (FLOAT, []), "w": (FLOAT, [3]), "nothing": (FLOAT, [0, 2])},
        w=np.arange(3, dtype=np.float32),
    )
    model = compile_model(proto)
    inputs = inputs_of(model)
    same, constant, nothing = model.run(None, inputs)
    assert same == inputs["x"] and not np.shares_memory(same, inputs["x"])
    assert nothing.shape == (0, 2)
    constant[:] = 9
    assert model.run(["w"], inputs)[0].tolist() == [0, 1, 2]


def test_of_two_gathers_the_one_with_the_bad_index_is_named():
    proto = models.make_model(
        [
            node("Gather", ["long", "ids"], ["a"], name="long"),
            node("Gather", ["short", "ids"], ["b"], name="short"),
        ],
        {"ids": (INT64, [2])},
        {"a": (FLOAT, [2, 4]), "b": (FLOAT, [2, 3])},
        long=(9, 4),
        short=(5, 3),
    )
    model = compile_model(proto)
    assert model.artifact.plan.index_limits == {"ids": 5}
    with pytest.raises(InputError, match="node 'short'"):
        model.run(None, {"ids": [1, 7]})
