from tests.graph.import_harness import CPU, Sketch
from tunecli.sizes import MOST_SIZE, symbols_in
from tunecli.workloads.resolve import load_program, sample_dims


def test_samples_fix_the_axes_that_they_agree_on_and_leave_the_rest_unlimited():
    m = Sketch()
    x, y = m.feed(m.random(1), (None, "n")), m.feed(m.random(1), ("2*n",))
    model = m.model(m.Neg(x), m.Neg(y))
    dims = sample_dims(model, [{x: (3, n), y: (2 * n,)} for n in (9, 4, 9)])
    assert dims == {"x0:0": 3, "n": "any:4,9,9"}
    shape = load_program(model, None, dims, CPU).buffers[x].shape
    assert [(one.name, one.most, one.typical) for one in symbols_in(shape)] == [("n", MOST_SIZE, 9)]
