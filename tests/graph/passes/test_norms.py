import pytest

from tests.graph.import_harness import Sketch, work

DIVISIONS = [
    lambda m, x, variance: m.Div(x, m.Sqrt(variance)),
    lambda m, x, variance: m.Mul(m.Reciprocal(m.Sqrt(variance)), x),
    lambda m, x, variance: m.Mul(x, m.Div(1.0, m.Sqrt(variance))),
    lambda m, x, variance: m.Mul(x, m.Pow(variance, -0.5)),
]


def normalise(m, x, axes, centre, divide=DIVISIONS[0], power=2.0):
    if centre is not None:
        x = m.Sub(x, m.ReduceMean(x, axes=centre))
    squares = m.Pow(x, power) if power else m.Mul(x, x)
    return divide(m, x, m.Add(m.ReduceMean(squares, axes=axes), 0.01))


@pytest.mark.parametrize("divide", DIVISIONS)
@pytest.mark.parametrize(("axes", "scale"), [([-1], (5,)), ([2, 3], (4, 5)), ([1], (3, 1, 1))])
def test_spelt_out_norms_become_one_node(divide, axes, scale):
    m = Sketch()
    x = m.input(2, 3, 4, 5)
    layer = m.Add(m.Mul(normalise(m, x, axes, axes, divide), m.random(*scale)), m.random(*scale))
    rms = m.Mul(m.random(*scale), normalise(m, x, axes, None, divide, power=None))
    assert work(m.check(layer, rms)) == {"LayerNormalization": 1, "RMSNormalization": 1}


def test_lookalikes_keep_their_meaning():
    m = Sketch()
    x = m.input(4, 4)
    other_axis, other_power = normalise(m, x, [1], [0]), normalise(m, x, [1], [1], power=4.0)
    per_row = m.Mul(normalise(m, m.input(4, 4), [1], [1]), m.random(4, 1))
    shifted = m.Add(normalise(m, m.input(4, 4), [1], None), m.random(4))
    assert work(m.check(other_axis, other_power, per_row, shifted))["LayerNormalization"] == 1
