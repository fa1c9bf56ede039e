from dataclasses import replace

import numpy as np
import pytest

from tests.kernel_harness import assert_matches_reference, host_targets, run_kernel
from tunecli.ops.attention import Attention
from tunecli.ops.codec import decode_task, encode_task
from tunecli.schedules.cpu.attention import nest as attention_nest
from tunecli.schedules.registry import space_for
from tunecli.sizes import Symbol
from tunecli.targets.cpu.dots import dot_named

HOST = host_targets()[0]
ROUNDINGS = ["float32", "bfloat16", "int16", "int8"]


def attention(queries, keys, depth=8, **others):
    dense = (0, 0, depth)
    return Attention(1, 1, queries, keys, depth, depth, 0.3, dense, dense, dense, **others)


def samples(task):
    return task.sample_inputs(np.random.default_rng(0))


def default(task):
    return space_for(task, HOST).defaults[0]


@pytest.mark.parametrize("zero_masked_rows", [False, True])
@pytest.mark.parametrize("queries", [4, 5])
def test_whole_key_blocks_and_whole_rows_masked(queries, zero_masked_rows):
    task = attention(queries, 150, mask_strides=(0, 0, 150, 1), zero_masked_rows=zero_masked_rows)
    for config in space_for(task, HOST).defaults:
        config = {**config, "key_tiles": 4} if "key_tiles" in config else config
        for blocked in (-np.inf, -1e4):
            inputs = samples(task)
            mask = inputs["mask"].reshape(queries, 150)
            mask[1, :140], mask[2, 3:], mask[3] = blocked, blocked, -np.inf
            assert_matches_reference(task, config, HOST, inputs)


@pytest.mark.parametrize("by_query", [False, True])
@pytest.mark.parametrize("rounding", ["float32", "int8"])
def test_the_last_keys_are_skipped_only_where_they_have_no_weight(rounding, by_query):
    task = attention(20, 70, mask_strides=(0, 0, 70 * by_query, 1), rounding=rounding)
    lowest = np.finfo(np.float32).min
    for visible in (0, 1, 9, 33, 69):
        inputs = samples(task)
        mask = inputs["mask"].reshape(-1, 70)
        mask[:, visible:] = lowest
        assert_matches_reference(task, default(task), HOST, inputs)
        # A row with nothing else weighs all its keys alike, the last ones too.
        mask[-1] = lowest
        assert_matches_reference(task, default(task), HOST, inputs)


@pytest.mark.parametrize(
    ("queries", "rounding"), [(1, "float32"), *((20, one) for one in ROUNDINGS)]
)
@pytest.mark.parametrize("by_query", [False, True])
def test_keys_that_the_mask_drops_need_not_be_finite(queries, rounding, by_query):
    strides = (0, 0, 9 * by_query, 1)
    task = attention(queries, 9, mask_strides=strides, mask_drops=True, rounding=rounding)
    inputs = samples(task)
    inputs["k"].reshape(9, 8)[[2, 7]] = [[np.nan], [np.inf]]
    inputs["mask"].reshape(-1, 9)[:, [2, 7]] = [-np.inf, -1e30]
    with np.errstate(invalid="ignore"):
        assert np.isfinite(task.reference(inputs)["y"]).all()
        assert_matches_reference(task, default(task), HOST, inputs)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_nan_reaches_the_outputs_that_depend_on_it_and_no_others(rounding):
    task = attention(20, 20, causal=True, rounding=rounding)
    for name, row, reached in [("q", 3, np.arange(20) == 3), ("k", 6, np.arange(20) >= 6)]:
        inputs = samples(task)
        inputs[name][8 * row + 5] = np.nan
        y = run_kernel(task, default(task), HOST, inputs)["y"].reshape(20, 8)
        assert np.isnan(y[reached]).all() and np.isfinite(y[~reached]).all()


@pytest.mark.parametrize(
    ("rounding", "error"), [("bfloat16", 5e-3), ("int16", 1e-3), ("int8", 2e-2)]
)
def test_a_narrow_format_stays_near_float32(rounding, error):
    task = attention(40, 300, 64)
    inputs, narrow = samples(task), replace(task, rounding=rounding)
    y, exact = run_kernel(narrow, default(narrow), HOST, inputs)["y"], task.reference(inputs)["y"]
    assert 0 < np.linalg.norm(y - exact) < error * np.linalg.norm(exact)
    assert rounding in narrow.name and decode_task(encode_task(narrow)) == narrow


@pytest.mark.parametrize("rounding", ["int16", "int8"])
def test_integer_sums_hold_operands_that_are_all_at_their_largest(rounding):
    task = attention(5, 700, 131, rounding=rounding)
    inputs = {name: np.ones_like(one) for name, one in samples(task).items()}
    inputs["k"][:131] = -1
    assert_matches_reference(task, default(task), HOST, inputs)


def test_int8_with_an_instruction_whose_left_operand_is_signed(monkeypatch):
    portable = dot_named("int8", "portable")

    def signed(k, sums, left, right):
        offset = k.vector([0x80808080] * HOST.lanes, "int32")
        return portable.add(k, sums, left, right) - portable.add(k, sums - sums, offset, right)

    like_arm = replace(portable, add=signed, left_offset=128)
    monkeypatch.setattr(attention_nest, "dots_for", lambda *_: (like_arm,))
    task = attention(7, 133, 10, rounding="int8")
    assert_matches_reference(task, default(task), HOST)


@pytest.mark.parametrize("storage", ["", "int8"])
def test_a_decoder_goes_from_a_prompt_to_single_tokens(storage):
    new, past = Symbol("new", 1, 99, 30).size, Symbol("past", 0, 999, 30).size
    given, cached = (0, 16, 160), (0, 16 * (past + new), 16)
    task = Attention(1, 6, new, past + new, 16, 16, 0.25, given, cached, cached, causal=True)
    task = replace(task, heads_per_key=6, storage=storage)
    assert decode_task(encode_task(task)) == task
    for at in [(61, 0), (1, 0), (1, 61), (1, 63), (1, 256), (4, 510), (5, 126)]:
        assert_matches_reference(task, default(task), HOST, at={"new": at[0], "past": at[1]})


def test_a_stored_attention_that_appended_to_its_cache_is_not_taken_for_another():
    with pytest.raises(ValueError, match="cache"):
        decode_task(encode_task(attention(1, 9)) | {"cache": {"past": 8}})
