import numpy as np
import pytest

from tests.graph.import_harness import Sketch, tasks, work
from tunecli.ops.attention import Attention
from tunecli.targets.target import CudaTarget

LOWEST = float(np.finfo(np.float32).min)
CAUSAL = np.tri(5, 7, 2, dtype=bool)


def attend(m, adjust=lambda scores: scores, after=lambda weights: weights, lead=(2, 3)):
    q, k, v = m.input(*lead, 5, 4), m.input(*lead, 7, 4), m.input(*lead, 7, 6)
    order = [*range(len(lead)), len(lead) + 1, len(lead)]
    return m.MatMul(after(m.Softmax(adjust(m.MatMul(q, m.Transpose(k, perm=order))), axis=-1)), v)


def the_task(graph):
    (task,) = tasks(graph)
    assert isinstance(task, Attention)
    return task


def padding(m):
    """The second sequence is wholly padding."""
    return m.feed(np.arange(7) < np.array([4, 0]).reshape(2, 1, 1, 1))


def additive(visible, hidden=LOWEST):
    return np.where(visible, 0, hidden).astype(np.float32)


@pytest.mark.parametrize("lead", [(), (3,), (2, 3), (2, 2, 3)])
def test_any_stack_of_matrices(lead):
    m = Sketch()
    mask = m.input(*lead[-1:], 1, 7)
    task = the_task(m.check(attend(m, lambda s: m.Add(mask, m.Div(s, 2.0)), lead=lead)))
    assert (task.scale, task.batch * task.heads) == (0.5, np.prod(lead))


@pytest.mark.parametrize(
    "adjust",
    [
        lambda m, s: m.Add(s, m.Where(padding(m), 0.0, LOWEST)),
        lambda m, s: m.Mul(m.Add(s, m.input(3, 5, 7)), 0.3),
        lambda m, s: m.Add(m.Add(s, m.random(5, 7)), m.input(2, 1, 5, 1)),
        lambda m, s: m.Where(padding(m), s, -1e9),
        lambda m, s: m.Where(m.Not(padding(m)), LOWEST, m.Add(s, m.random(3, 1, 7))),
        lambda m, s: m.Add(m.Where(CAUSAL, s, LOWEST), m.Where(padding(m), 0.0, -10000.0)),
        lambda m, s: m.Add(s, additive(CAUSAL, -5)),
        lambda m, s: m.Add(s, additive(np.tri(5, 7, dtype=bool))),
    ],
)
def test_masks(adjust):
    m = Sketch()
    task = the_task(m.check(attend(m, lambda s: adjust(m, s)), tolerance=1e-3))
    assert task.mask_strides
    assert not task.causal


@pytest.mark.parametrize(
    "adjust",
    [
        lambda m, s: m.Add(s, additive(CAUSAL, -np.inf)),
        lambda m, s: m.Add(s, m.Expand(additive(CAUSAL), [2, 3, 5, 7])),
        lambda m, s: m.Where(CAUSAL, s, LOWEST),
    ],
)
def test_a_constant_causal_mask_is_not_stored(adjust):
    m = Sketch()
    task = the_task(m.check(attend(m, lambda s: adjust(m, s))))
    assert (task.causal, task.mask_strides) == (True, None)


def test_the_guard_against_wholly_masked_rows():
    m = Sketch()
    mask = m.Where(padding(m), 0.0, -np.inf)
    y = attend(m, lambda s: m.Add(s, mask), lambda w: m.Where(m.IsNaN(w), 0.0, w))
    assert the_task(m.check(y)).zero_masked_rows


def test_heads_merged_into_the_batch():
    m = Sketch()

    def masked(scores):
        return m.Reshape(m.Add(m.Reshape(scores, [2, 3, 5, 7]), m.input(2, 1, 5, 7)), [6, 5, 7])

    task = the_task(m.check(attend(m, masked, lead=(6,))))
    assert (task.batch, task.heads, task.mask_strides) == (2, 3, (35, 0, 7, 1))


@pytest.mark.parametrize(("axis", "shared"), [(2, 3), (1, 1)])
def test_repeated_keys_and_a_scale_on_both_operands(axis, shared):
    m = Sketch()

    def repeated():
        grown = m.Expand(
            m.Unsqueeze(m.input(2, 2, 7, 4), [axis]), [3, 1, 1] if axis == 2 else [3, 1, 1, 1]
        )
        return m.Reshape(grown, [2, 6, 7, 4])

    k = m.Reshape(m.Transpose(m.Reshape(repeated(), [12, 7, 4]), perm=[0, 2, 1]), [2, 6, 4, 7])
    scores = m.MatMul(m.Mul(m.input(2, 6, 5, 4), 0.5), m.Mul(k, 0.5))
    graph = m.check(m.MatMul(m.Softmax(scores), repeated()))
    assert (the_task(graph).heads_per_key, the_task(graph).scale, work(graph)) == (shared, 0.25, {})


def test_one_key_head_that_broadcasts():
    m = Sketch()
    y = m.MatMul(m.Softmax(m.MatMul(m.input(2, 3, 5, 4), m.input(2, 1, 4, 7))), m.input(2, 1, 7, 4))
    assert the_task(m.check(y)).heads_per_key == 3


@pytest.mark.parametrize("causal", [0, 1])
def test_the_attention_operator(causal):
    m = Sketch(23)
    q, k, v = m.input(2, 5, 16), m.input(2, 5, 8), m.input(2, 5, 8)
    graph = m.check(m.Attention(q, k, v, q_num_heads=4, kv_num_heads=2, is_causal=causal))
    assert (the_task(graph).causal, the_task(graph).heads_per_key, work(graph)) == (causal, 2, {})


def test_the_attention_operator_with_a_mask():
    m = Sketch(23)
    q, k, v = m.input(2, 2, 5, 4), m.input(2, 2, 7, 4), m.input(2, 2, 7, 4)
    assert the_task(m.check(m.Attention(q, k, v, m.feed(CAUSAL)))).mask_strides == (0, 0, 7, 1)


def test_a_softmax_in_higher_precision():
    m = Sketch(dtype="float16")
    y = attend(m, lambda s: m.Cast(m.Add(s, m.input(5, 7)), to=1), lambda w: m.Cast(w, to=10))
    assert the_task(m.check(y, target=CudaTarget(80), tolerance=5e-3)).dtype == "float16"


def test_scores_that_are_capped_before_their_mask():
    m = Sketch()
    y = attend(m, lambda s: m.Add(m.Mul(m.Tanh(m.Div(s, 4.0)), 3.0), m.input(5, 7)))
    task = the_task(m.check(y))
    assert (task.scale, task.cap) == (0.25, 3.0)


@pytest.mark.parametrize(("shape", "kinds"), [((1, 3, 1, 1), 1), ((2, 3, 5, 1), 2)])
def test_a_column_beside_the_scores_is_a_sink_if_it_goes_by_head(shape, kinds):
    m = Sketch()
    column = m.Expand(m.input(*shape), [2, 3, 5, 1])
    y = attend(m, lambda s: m.Concat(s, column, axis=3), lambda w: m.Slice(w, [0], [-1], [3]))
    assert len(tasks(m.check(y))) == kinds


@pytest.mark.parametrize(
    "adjust",
    [
        lambda m, s: m.Where(padding(m), s, -3.0),
        lambda m, s: m.Where(padding(m), s, m.input(5, 7)),
        lambda m, s: m.Mul(m.Where(padding(m), s, -1e9), -1.0),
        lambda m, s: m.Mul(s, m.random(3, 1, 1)),
        lambda m, s: m.Add(s, m.input(2, 2, 3, 5, 7)),
        lambda m, s: m.Add(s, s),
        lambda m, s: m.Tanh(m.Tanh(s)),
        lambda m, s: m.Tanh(m.Add(s, m.input(5, 7))),
    ],
)
def test_lookalikes_stay_as_two_products(adjust):
    m = Sketch()
    assert [task.kind for task in tasks(m.check(attend(m, lambda s: adjust(m, s))))] == [
        "batch_matmul"
    ] * 2


def test_weights_that_are_an_output_are_kept():
    m = Sketch()
    y = attend(m)
    assert work(m.check(y, m.nodes[-2].output[0])) == {"Softmax": 1}


def test_a_mask_too_large_for_float16_is_not_narrowed():
    m = Sketch(dtype="float16")
    mask = m.Where(padding(m), np.float32(0), np.float32(LOWEST))
    y = attend(m, lambda s: m.Add(m.Cast(s, to=1), mask), lambda w: m.Cast(w, to=10))
    assert len(tasks(m.check(y, tolerance=5e-3))) == 2
