from dataclasses import replace

import pytest

from tests.simulation import layers_model
from tunecli.configs.traffic import FIXED, traffic_bands
from tunecli.ops.conditions import Condition
from tunecli.ops.matmul import Matmul
from tunecli.records.types import Calls
from tunecli.targets.cpu.host import host_target
from tunecli.workloads.resolve import load_program


def program_of(rows):
    model = layers_model("open.onnx", (64, 64), rows="rows")
    return load_program(str(model), None, {"rows": rows}, host_target(1))


def shares(rows):
    return {one.sizes["rows"]: one.share for one in traffic_bands(program_of(rows), {"rows": rows})}


def test_a_fixed_model_has_one_call():
    assert traffic_bands(program_of(8), {"rows": 8}) == FIXED


def test_a_range_is_cut_into_bands_of_equal_ratio():
    bands = shares("1..512")
    assert list(bands) == pytest.approx([2, 10, 49, 235], rel=0.15)
    assert list(bands.values()) == pytest.approx([0.25] * 4, abs=0.03)
    assert len(shares("100..128")) == 1 and shares("0..1") == {1: 1.0}


def test_every_listed_size_is_tuned():
    assert list(shares("1,8,9,32,33,500")) == [1, 8, 9, 32, 33, 500]


def test_samples_weigh_the_bands():
    assert shares("any:" + "12," * 7 + "300") == {12: 7 / 8, 300: 1 / 8}


def test_rare_calls_with_an_empty_axis_have_a_band_of_their_own():
    dims, traffic = {"rows": "any:0,1,1"}, (Calls({"rows": 0}, 1), Calls({"rows": 1}, 19))
    program = program_of(dims["rows"])
    idle = replace(program.kernels()[0], task=Matmul(1500, 64, 64))
    bands = traffic_bands(replace(program, steps=(*program.steps, idle)), dims, traffic)
    assert [(band.sizes["rows"], band.share) for band in bands] == [(0, 0.05), (1, 0.95)]


def test_sizes_too_large_to_time_are_left_out():
    assert max(shares("1..2000000000")) < 2e7


def test_calls_meet_the_models_conditions():
    program = program_of("32..640")
    rows = program.buffers["x0"].shape[0]
    program = replace(program, conditions=(Condition(rows // 32 * 32, "==", rows, "a join"),))
    bands = traffic_bands(program, {"rows": "32..640"})
    assert {call["rows"] % 32 for band in bands for call in (band.sizes, *band.calls)} == {0}
