from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.amx_emulation import emulate_amx
from tests.kernel_harness import assert_matches_reference, host_targets, random_config
from tests.schedules.cpu.test_narrow import EXAMPLES, narrow_tasks
from tunecli.ops.blockwise import RotatedMatmul
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import Formats, narrowed
from tunecli.schedules.registry import space_for
from tunecli.schedules.render import render_cpu
from tunecli.sizes import Symbol
from tunecli.targets.cpu.compile import compile_assembly
from tunecli.targets.target import CpuTarget

AMX = ("amx-bf16", "amx-int8", "amx-tile")
VECTORS = ("avx", "avx2", "avx512bf16", "avx512bw", "avx512f", "avx512vl", "avx512vnni", "fma")
CHIP = CpuTarget("x86_64-linux-gnu", "sapphirerapids", (*AMX, *VECTORS), 2)
FORMATS = {"int8": Formats("int8", "tensor"), "bfloat16": Formats("bfloat16")}


@pytest.fixture
def tiled(monkeypatch):
    """This machine. If it has no AMX, those instructions are in portable code."""
    host = host_targets()[0]
    if set(AMX) <= set(host.features):
        return host
    if host.architecture != "x86_64":
        pytest.skip("LLVM knows AMX's features only on x86")
    emulate_amx(monkeypatch)
    return replace(host, features=(*host.features, *AMX))


@pytest.mark.parametrize("precision", FORMATS)
@settings(
    max_examples=2 * EXAMPLES,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(data=st.data())
def test_random_configs_match_the_reference(tiled, precision, data):
    task = data.draw(narrow_tasks(precision).filter(lambda task: getattr(task, "groups", 1) == 1))
    config = random_config(task, tiled, "amx", data.draw(st.integers(0, 1000)))
    assert space_for(task, tiled).features(config).estimate_s > 0
    assert_matches_reference(task, config, tiled)


@pytest.mark.parametrize("formats", [Formats("int8", "rows"), Formats("bfloat16")])
def test_a_matmul_of_any_size(tiled, formats):
    task = narrowed(Matmul(Symbol("m", 0, 999, 128).size, 70, 50, Epilogue(True)), formats)
    config = {"template": "amx", "version": 1, "blocks": 2, "panels": 1}
    for rows in (0, 1, 15, 16, 17, 31, 32, 33, 64, 65, 131):
        assert_matches_reference(task, config, tiled, at={"m": rows})


@pytest.mark.parametrize("channels", [3, 68])
def test_a_padded_convolution_of_any_size(tiled, channels):
    axes = tuple(Axis(Symbol(name, 1, 99, 20).size, 3, 1, 1, 1) for name in "hw")
    task = narrowed(Conv(2, axes, channels, 33, epilogue=Epilogue(True)), FORMATS["int8"])
    config = random_config(task, tiled, "amx", 0)
    for height, width in [(1, 1), (5, 7)]:
        assert_matches_reference(task, config, tiled, at={"h": height, "w": width})


@pytest.mark.parametrize(("precision", "product"), [("int8", "tdpbusd"), ("bfloat16", "tdpbf16ps")])
def test_the_real_instructions_are_a_large_matmuls_default(precision, product):
    task = narrowed(Matmul(512, 1024, 1024), FORMATS[precision])
    amx, usual = space_for(task, CHIP).defaults
    assert (usual["template"], amx["template"]) == ("narrow", "amx")
    assembly = compile_assembly(CHIP, render_cpu(task, amx, CHIP).text)
    assert f"{product}\t%tmm7, %tmm5, %tmm3" in assembly
    for name in ("ldtilecfg", "tilerelease"):
        assert assembly.count(name) == 1
    assert all(name in assembly for name in ("tilezero", "tileloadd", "tilestored"))


def test_a_stored_config_does_not_apply_where_amx_is_withheld():
    task = narrowed(Matmul(64, 64, 64), FORMATS["int8"])
    config = random_config(task, CHIP, "amx", 0)
    assert space_for(task, replace(CHIP, features=VECTORS)).current(config) is None


@pytest.mark.parametrize(("bits", "k"), [(4, 64), (5, 100), (5, 130), (6, 320), (8, 192)])
def test_rotated_weights(tiled, bits, k):
    if tiled.lanes != 16:
        pytest.skip("the kernel's vectors are as wide as a tile")
    rows = Symbol("rows", 0, 4096, 64).size
    task = RotatedMatmul(rows, k, 32 + bits**2, bits, epilogue=Epilogue(True, "times", "silu"))
    config = {**random_config(task, tiled, "blockwise_amx", bits), "tiles": 2}
    for count in (0, 1, 12, 13, 32, 70):
        assert_matches_reference(task, config, tiled, at={"rows": count})
