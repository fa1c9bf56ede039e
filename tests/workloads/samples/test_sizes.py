import pytest

from tests.graph.import_harness import CPU, Sketch
from tunecli.graph.loading.inputs.axes import batch_axes
from tunecli.records.types import Calls
from tunecli.sizes import MOST_SIZE, symbols_in
from tunecli.workloads.resolve import declared_inputs, load_program
from tunecli.workloads.samples.sizes import sample_calls, sample_dims, summarised
from tunecli.workloads.samples.sources import Samples


def test_samples_fix_the_axes_that_they_agree_on_but_never_a_batch_axis():
    m = Sketch()
    x, y = m.feed(m.random(1), (None, "n", "width")), m.feed(m.random(1), ("2*n",))
    model = m.model(m.Neg(x), m.Neg(y))
    inputs = declared_inputs(model)
    shapes = tuple({x: (3, n, 5), y: (2 * n,)} for n in (12, 4, 9))
    dims = sample_dims(inputs, sample_calls(inputs, Samples((), shapes, "", counts=(1, 1, 5))))
    assert dims == {"x0:0": "any:3", "n": "any:4,9,12", "width": 5}
    symbols = symbols_in(load_program(model, None, dims, CPU).buffers[x].shape)
    assert [(one.name, one.most, one.typical) for one in symbols] == [
        ("n", MOST_SIZE, 9),
        ("x0:0", MOST_SIZE, 3),
    ]


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([("N", 3, "height", "width")], {"N"}),
        ([("sequence", "batch_size", 80)], {"batch_size"}),
        ([("num_frames", 80)], set()),
        ([("samples",)], set()),
        ([("n", 4), (4, "n")], set()),
        ([("b", "length"), ("b",), None], {"b"}),
    ],
)
def test_which_axes_are_batch_axes(shapes, expected):
    assert batch_axes(dict(enumerate(shapes))) == expected


def test_a_summary_of_many_calls_keeps_the_rare_kinds_and_invents_none():
    calls = [Calls({"new": 1, "past": past}, 3) for past in range(40, 2000)]
    calls.append(Calls({"new": 40, "past": 0}, 1))
    kept = summarised(calls, ["new", "past"])
    assert 10 < len(kept) <= 64 and calls[-1] in kept
    assert sum(kind.count for kind in kept) == 3 * 1960 + 1
    assert all(kind.sizes in [call.sizes for call in calls] for kind in kept)
