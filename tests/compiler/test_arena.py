from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from tests.programs import Sketch
from tunecli.artifact.plan import ALIGNMENT
from tunecli.compiler.arena import buffer_uses, plan_arena, plan_open_arenas
from tunecli.graph.program import LoopStep
from tunecli.sizes import Symbol, substitute

NAMES = "abcdefghijkl"


@given(
    st.fixed_dictionaries({name: st.integers(0, 2000) for name in NAMES}),
    st.lists(st.lists(st.sampled_from(NAMES), max_size=3), max_size=25),
)
def test_buffers_that_live_together_never_overlap(sizes, steps):
    offsets, total = plan_arena(sizes, steps)
    assert offsets.keys() == {name for step in steps for name in step}
    for name, offset in offsets.items():
        assert offset % ALIGNMENT == 0 and 0 <= offset <= total - sizes[name]
    for now in range(len(steps)):
        live = set().union(*steps[: now + 1]) & set().union(*steps[now:])
        blocks = sorted((offsets[name], offsets[name] + sizes[name]) for name in live)
        assert all(first[1] <= second[0] for first, second in pairwise(blocks))


A, B, LATE = (Symbol(name).size for name in ("a", "b", "late"))


@given(
    st.fixed_dictionaries(
        {name: st.sampled_from([A, 9 * B, A * B, A * A + 70, LATE, LATE * A - 5]) for name in NAMES}
    ),
    st.lists(st.lists(st.sampled_from(NAMES), max_size=3), max_size=25),
    st.fixed_dictionaries(dict.fromkeys(("a", "b", "late"), st.integers(0, 3000))),
)
def test_open_buffers_that_live_together_overlap_at_no_size(sizes, steps, values):
    for arena in plan_open_arenas(sizes, steps, given={"a", "b"}):
        assert len({"late" in str(block.nbytes) for block in arena.blocks}) == 1
        offsets, total = arena.at(values)
        ends = {name: at + max(substitute(sizes[name], values), 0) for name, at in offsets.items()}
        assert max(ends.values()) <= total
        for now in range(len(steps)):
            live = set().union(*steps[: now + 1]) & set().union(*steps[now:]) & offsets.keys()
            blocks = sorted((offsets[name], ends[name]) for name in live)
            assert all(first[1] <= second[0] for first, second in pairwise(blocks))


def test_an_open_chain_takes_two_blocks_at_every_size():
    steps = [(NAMES[at], NAMES[at + 1]) for at in range(len(NAMES) - 1)]
    (arena,) = plan_open_arenas(dict.fromkeys(NAMES, 64 * A), steps, given={"a"})
    assert [arena.at({"a": size})[1] for size in (0, 1, 1000)] == [0, 128, 128_000]


def test_only_data_that_enters_leaves_or_goes_round_a_loop_lives_through_it():
    sketch = Sketch()
    enters, leaves, goes_round, passing = (sketch.temporary(1) for _ in range(4))
    pairs = [(enters, passing), (goes_round, leaves), (passing, goes_round)]
    loop = LoopStep(Symbol("trip"), 3, None, tuple(sketch.product(*one) for one in pairs), "loop")
    uses = buffer_uses([sketch.product("x", enters), loop], results=[leaves])
    for at_an_end in (uses[1], uses[-2]):
        assert {enters, leaves, goes_round, passing} - set(at_an_end) == {passing}


def test_a_chain_alternates_between_two_blocks():
    steps = [(NAMES[at], NAMES[at + 1]) for at in range(len(NAMES) - 1)]
    assert plan_arena(dict.fromkeys(NAMES, 640), steps)[1] == 2 * 640


def test_the_block_freed_last_is_taken_before_a_lower_one():
    steps = [("low", "kept", "high"), ("high",), ("kept", "new")]
    offsets, _ = plan_arena(dict.fromkeys(("low", "kept", "high", "new"), 64), steps)
    assert offsets["new"] == offsets["high"] > offsets["low"]


def test_names_without_a_size_are_not_placed():
    assert plan_arena({"a": 1}, [("input", "a"), ("a", "output")]) == ({"a": 0}, ALIGNMENT)
