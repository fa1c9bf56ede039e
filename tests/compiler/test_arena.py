from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from tunecli.artifact.plan import ALIGNMENT
from tunecli.compiler.arena import plan_arena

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


def test_a_chain_alternates_between_two_blocks():
    steps = [(NAMES[at], NAMES[at + 1]) for at in range(len(NAMES) - 1)]
    assert plan_arena(dict.fromkeys(NAMES, 640), steps)[1] == 2 * 640


def test_the_block_freed_last_is_taken_before_a_lower_one():
    steps = [("low", "kept", "high"), ("high",), ("kept", "new")]
    offsets, _ = plan_arena(dict.fromkeys(("low", "kept", "high", "new"), 64), steps)
    assert offsets["new"] == offsets["high"] > offsets["low"]


def test_names_without_a_size_are_not_placed():
    assert plan_arena({"a": 1}, [("input", "a"), ("a", "output")]) == ({"a": 0}, ALIGNMENT)
