import platform
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunecli.errors import TargetError
from tunecli.records.target_keys import target_key
from tunecli.targets.cpu.compile import compile_assembly
from tunecli.targets.cpu.cores import usable_cores
from tunecli.targets.cpu.features import probe_features
from tunecli.targets.cpu.host import host_target, why_not_runnable
from tunecli.targets.parse import parse_target, split_target, target_text

X86 = "llvm -mtriple=x86_64-linux-gnu"
ARM = "llvm -mtriple=aarch64-linux-gnu"


def test_the_default_is_this_machine():
    target = parse_target("llvm")
    assert target == host_target(usable_cores())
    assert why_not_runnable(target) is None
    assert parse_target("llvm -mcpu=native") == target


@pytest.mark.parametrize(
    ("text", "lanes", "has", "lacks"),
    [
        (f"{X86} -mcpu=haswell", 8, {"avx2", "fma", "f16c"}, {"avx512f", "clflushopt"}),
        (f"{X86} -mcpu=znver5", 16, {"avx512f", "avx512bf16", "sse4a"}, {"avx512fp16"}),
        (f"{X86} -mcpu=znver5 -mattr=-avx512f", 8, {"avx2"}, {"avx512f", "avx512vl"}),
        (f"{ARM} -mcpu=neoverse-n1", 4, {"neon", "dotprod", "fullfp16"}, {"sve", "bf16"}),
        (f"{ARM} -mcpu=neoverse-n1 -mattr=+sve", 4, {"neon", "sve"}, {"sve2"}),
    ],
)
def test_a_named_cpu_has_its_own_features_and_its_text_parses_back(text, lanes, has, lacks):
    target = parse_target(text, threads=3)
    assert (target.lanes, target.threads) == (lanes, 3)
    assert has <= set(target.features) and not lacks & set(target.features)
    assert parse_target(target_text(target)) == target


def test_the_baseline_cpus_have_nothing_optional():
    assert probe_features("x86_64-unknown-linux-gnu", "x86-64") == ("sse2",)
    assert probe_features("aarch64-unknown-linux-gnu", "generic") == ("neon",)


def test_a_feature_that_is_off_stays_out_of_the_code():
    module = """define <16 x float> @add(<16 x float> %x) "min-legal-vector-width"="512" {
        %y = fadd <16 x float> %x, %x
        ret <16 x float> %y }"""
    assert "zmm" in compile_assembly(parse_target(f"{X86} -mcpu=znver5"), module)
    assert "zmm" not in compile_assembly(
        parse_target(f"{X86} -mcpu=znver5 -mattr=-avx512f"), module
    )


def test_keys_differ_by_chip_features_and_threads():
    targets = [
        parse_target(f"{X86} -mcpu=znver5", 2),
        parse_target(f"{X86} -mcpu=znver5", 4),
        parse_target(f"{X86} -mcpu=znver5 -mattr=-avx512f", 2),
        parse_target(f"{X86} -mcpu=haswell", 2),
    ]
    assert len(set(map(target_key, targets))) == len(targets)


@pytest.mark.parametrize(
    "text",
    [
        "llvm -mcpu=haswell -num-cores=4",
        "  LLVM   -MCPU = Haswell\t-num-cores=04 ",
        "llvm --mcpu haswell -num_cores 4 -mcpu=haswell",
    ],
)
def test_spaces_and_case_do_not_matter(text):
    assert split_target(text) == ("llvm", {"mcpu": "haswell", "num-cores": "4"})


def test_cuda_needs_no_gpu_when_its_architecture_is_named():
    assert target_text(parse_target("CUDA -arch = SM_90")) == "cuda -arch=sm_90"


@pytest.mark.parametrize(
    ("text", "threads", "message"),
    [
        ("", None, "unknown target"),
        ("lvm", None, "did you mean llvm"),
        ("llvm -mcpu", None, "-name=value"),
        ("llvm -mcpu=", None, "-name=value"),
        ("llvm -mcpu= -num-cores=2", None, "cannot read"),
        ("llvm haswell", None, "cannot read 'haswell'"),
        ("llvm -cpu=haswell", None, "did you mean -mcpu"),
        ("llvm -arch=sm_90", None, "no option -arch"),
        ("llvm -num-cores=0", None, "from 1 to"),
        ("llvm -num-cores=two", None, "from 1 to"),
        ("llvm", -1, "from 1 to"),
        ("llvm -num-cores=2", 4, "keep one"),
        ("llvm -mtriple=riscv64-linux-gnu", None, "x86_64 or aarch64"),
        ("llvm -mcpu=help", None, "cannot read"),
        ('llvm -mattr=+a"b', None, "cannot read"),
        (f"{X86} -mcpu=pentium9", None, "no CPU called 'pentium9'"),
        (f"{ARM} -mcpu=haswell", None, "no CPU called 'haswell'"),
        (f"{X86} -mcpu=i386", None, "64-bit"),
        (f"{ARM} -mcpu=generic -mattr=+warp", None, "no feature"),
        (f"{ARM} -mcpu=generic -mattr=-neon", None, "need neon"),
        ("cuda -arch=sm_999", None, "sm_999"),
        ("cuda -arch=hopper", None, "sm_90"),
        ("cuda -arch=sm_90", 2, "--threads"),
        ("llvm" + " " * 5000, None, "characters"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_target_gets_a_clear_error(text, threads, message):
    with pytest.raises(TargetError, match=message):
        parse_target(text, threads)


def test_says_why_a_target_cannot_run_here():
    other = X86 if platform.machine() in ("aarch64", "arm64") else ARM
    assert "this machine is" in why_not_runnable(parse_target(other))
    assert "lacks warp" in why_not_runnable(replace(host_target(), features=("warp",)))


WORDS = ["llvm", "cuda", " ", " -", "-", "=", ",", "+", "mcpu", "mattr", "mtriple", "num-cores"]
WORDS += ["arch", "sm_", "9", "0", "²", "\0", "\n", "'", "native", "linux", "İ"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3)).map("".join))
def test_any_text_gives_options_or_an_error(text):
    try:
        kind, options = split_target(f"llvm {text}")
    except TargetError as error:
        assert "\n" not in str(error)
    else:
        again = " ".join([kind, *(f"-{name}={value}" for name, value in options.items())])
        assert split_target(again) == (kind, options)


@settings(max_examples=25)
@given(
    st.sampled_from(
        ["llvm -mtriple", "llvm -num-cores", "cuda -arch", "llvm -mcpu", "llvm -mattr"]
    ),
    st.text(min_size=1, max_size=8),
)
def test_any_value_gives_a_target_or_an_error(option, value):
    try:
        target = parse_target(f"{option}={value}")
    except TargetError as error:
        assert "\n" not in str(error)
    else:
        assert parse_target(target_text(target)) == target
