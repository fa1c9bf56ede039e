from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.kernel_harness import assert_matches_reference, host_targets, random_config, run_kernel
from tests.schedules.cpu.strategies import epilogues, sizes
from tests.schedules.cpu.test_templates import EXAMPLES
from tunecli.ops.blockwise import BlockwiseMatmul, RotatedGather, RotatedMatmul
from tunecli.ops.codec import decode_task, encode_task
from tunecli.ops.epilogue import Epilogue
from tunecli.schedules.registry import space_for
from tunecli.schedules.render import packers_for
from tunecli.sizes import Symbol

HOST = host_targets()[0]
WITHOUT_VNNI = replace(HOST, features=tuple(name for name in HOST.features if "vnni" not in name))
TARGETS = list(dict.fromkeys((*host_targets(), WITHOUT_VNNI)))
on_every_width = pytest.mark.parametrize("target", host_targets(), ids=lambda one: str(one.lanes))
ROWS = Symbol("rows", 0, 4096, 64).size
tasks = st.builds(
    BlockwiseMatmul,
    sizes,
    sizes | st.sampled_from([256, 509]),
    sizes,
    st.sampled_from([4, 8]),
    st.sampled_from([32, 16, 64, 256]),
    st.sampled_from(["none", "uint8", "float32"]),
    st.booleans(),
    epilogues(),
)


def default_of(task, target):
    return space_for(task, target).defaults[0]


@on_every_width
@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(task=tasks, threads=st.sampled_from([2, 1, 3]), seed=st.integers(0, 1000))
def test_random_configs_match_the_reference(target, task, threads, seed):
    target = replace(target, threads=threads)
    config = random_config(task, target, "blockwise", seed)
    assert space_for(task, target).features(config).estimate_s > 0
    assert decode_task(encode_task(task)) == task
    assert_matches_reference(task, config, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_rotated_weights_match_the_reference_at_any_number_of_rows(target, bits):
    task = RotatedMatmul(ROWS, 128 + 7 * (bits - 4), 37, bits, epilogue=Epilogue(bias=True))
    config = random_config(task, target, "blockwise", bits)
    assert decode_task(encode_task(task)) == task
    for rows in (0, 1, 5, 9, 10, 29, 101):
        assert_matches_reference(task, config, target, at={"rows": rows})
    for rows in (2, 14):
        inputs = task.at({"rows": rows}).sample_inputs(np.random.default_rng(0))
        # One channel of a block becomes 64 equal values, so every product is the largest.
        inputs["x"][:], inputs["x"][:, ::64] = inputs["x_mean"], [[9], [-9]] * (rows // 2)
        inputs["weight"][:], inputs["weight"][:, ::2] = 2**bits - 1, 0
        assert_matches_reference(task, config, target, inputs, at={"rows": rows})


@on_every_width
@pytest.mark.parametrize(("bits", "ids"), [(4, "int64"), (5, "int32"), (6, "int64"), (8, "int64")])
def test_a_gather_reads_the_matmuls_own_packing(target, bits, ids):
    task = RotatedGather(ROWS, 128 + 7 * (bits - 4), 37, bits, ids)
    ours, theirs = (
        packers_for(one, default_of(one, target), target) for one in (task, task.matmul)
    )
    assert all(theirs[name] == packer for name, packer in ours.items())
    assert_matches_reference(task, default_of(task, target), target, at={"rows": 90})


@on_every_width
@pytest.mark.parametrize("rounds_input", [False, True])
def test_one_kernel_serves_every_number_of_rows(target, rounds_input):
    task = BlockwiseMatmul(ROWS, 150, 70, zero_points="uint8", rounds_input=rounds_input)
    config = {**default_of(task, target), "tiles": 4}
    for rows in [*range(27), 29, 61]:
        assert_matches_reference(task, config, target, at={"rows": rows})


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_codes_do_not_saturate(target, bits):
    task = BlockwiseMatmul(2, 256, 5, bits, 256, rounds_input=True)
    inputs = task.sample_inputs(np.random.default_rng(0))
    inputs["weight"][:], inputs["x"][:] = 2**bits - 1, [[1], [-1]]
    assert_matches_reference(task, default_of(task, target), target, inputs)


@pytest.mark.parametrize("rounds_input", [False, True])
@pytest.mark.parametrize("rows", [3, 20])
def test_a_row_that_is_zero_or_not_finite_stays_so_and_leaves_the_others(rows, rounds_input):
    task, target = BlockwiseMatmul(ROWS, 70, 9, rounds_input=rounds_input), HOST
    at = {"rows": rows}
    inputs = task.at(at).sample_inputs(np.random.default_rng(0))
    inputs["x"][0, 40], inputs["x"][1, 69], inputs["x"][2] = np.nan, np.inf, 0
    y = run_kernel(task, default_of(task, target), target, inputs, at)["y"]
    assert np.isnan(y[0]).all() and not np.isfinite(y[1]).any()
    assert not y[2].any() and np.isfinite(y[2:]).all()


def test_int4_codes_are_stored_in_half_a_byte():
    task, target = BlockwiseMatmul(1, 64, 192), HOST
    pack = packers_for(task, default_of(task, target), target)["weight"]
    assert pack(np.zeros((64, 192), np.uint8)).nbytes == 64 * 192 // 2


def test_an_instruction_that_no_test_runs_is_no_default():
    target = replace(HOST, features=("avx", "avx2", "fma", "avxvnni"))
    for rows, bits in [(1, 4), (1, 8), (200, 4), (200, 8)]:
        space = space_for(BlockwiseMatmul(rows, 512, 512, bits, rounds_input=True), target)
        assert "avx_vnni" in space.families["blockwise"].knobs["dot"]
        assert space.defaults[0]["dot"] != "avx_vnni"
