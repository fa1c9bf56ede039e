"""Which lane and register hold which element, as section 9.7.14.5 of the PTX manual gives it.

The formulas here are the manual's, one for each form, and share nothing with `ir/gpu`. They are
held against the emulator, against the operands in the PTX, and against a GPU if there is one.
"""

import re
from contextlib import closing

import numpy as np
import pytest

from tests.cuda_harness import real_gpu
from tunecli.ir.gpu.emulated import EmulatedKernel
from tunecli.ir.gpu.kernel import Buffer
from tunecli.ir.gpu.mma import mma_for
from tunecli.ir.gpu.nvptx import NvptxKernel
from tunecli.targets.cuda.architectures import architecture_target
from tunecli.targets.cuda.compile import compile_for_emulator, compile_ptx
from tunecli.targets.cuda.devices import matching_gpus
from tunecli.targets.cuda.emulator import Emulation, Emulator, Region
from tunecli.targets.cuda.gpu import Gpu
from tunecli.targets.memory import aligned_zeros


# Each takes the manual's groupID, threadID_in_group and element number, and gives (row, column).
def sums_of_16_rows(g, t, i):
    return g if i < 2 else g + 8, t * 2 + (i & 1)


HALVES_K16 = (
    lambda g, t, i: (g if i < 2 or 4 <= i < 6 else g + 8, t * 2 + (i & 1) + (8 if i >= 4 else 0)),
    lambda g, t, i: (t * 2 + (i & 1) + (8 if i >= 2 else 0), g),
    sums_of_16_rows,
)
HALVES_K8 = (
    lambda g, t, i: (g if i in (0, 1) else g + 8, t * 2 + (i & 1)),
    lambda g, t, i: (t * 2 + i, g),
    sums_of_16_rows,
)
TF32_K8 = (
    lambda g, t, i: (g if i in (0, 2) else g + 8, t if i in (0, 1) else t + 4),
    lambda g, t, i: (t if i == 0 else t + 4, g),
    sums_of_16_rows,
)
BYTES_K32 = (
    lambda g, t, i: (g if i < 4 or 8 <= i < 12 else g + 8, t * 4 + (i & 3) + (16 if i >= 8 else 0)),
    lambda g, t, i: (t * 4 + (i & 3) + (16 if i >= 4 else 0), g),
    sums_of_16_rows,
)
BYTES_K16 = (
    lambda g, t, i: (g, t * 4 + i),
    lambda g, t, i: (t * 4 + i, g),
    lambda g, t, i: (g, t * 2 + i),
)
FORMS = {
    "m16n8k16.row.col.f32.f16.f16.f32": (80, "float16", "float16", HALVES_K16),
    "m16n8k16.row.col.f32.bf16.bf16.f32": (80, "bfloat16", "bfloat16", HALVES_K16),
    "m16n8k8.row.col.f32.tf32.tf32.f32": (80, "float32", "float32", TF32_K8),
    "m16n8k32.row.col.s32.u8.s8.s32": (80, "uint8", "int8", BYTES_K32),
    "m16n8k32.row.col.s32.s8.s8.s32": (80, "int8", "int8", BYTES_K32),
    "m16n8k8.row.col.f32.f16.f16.f32": (75, "float16", "float16", HALVES_K8),
    "m8n8k16.row.col.s32.u8.s8.s32": (75, "uint8", "int8", BYTES_K16),
    "m8n8k16.row.col.s32.s8.s8.s32": (75, "int8", "int8", BYTES_K16),
}
WORDS = 10
"""For each lane, in `x` and in `y`: at most four of `a`, two of `b` and four sums."""


def built(builder, capability, body):
    k = builder([Buffer(name, "int32", 32 * WORDS, name == "y") for name in "xy"], "k", capability)
    with k.launch(1, 32) as at:
        x, y = (k.operands[name] + at.thread for name in "xy")
        for number, word in enumerate(body(k, at.thread, lambda at: k.load(x + 32 * at))):
            k.store(y + 32 * number, word)
    return k


def in_the_emulator(capability, body, words):
    k = built(EmulatedKernel, capability, body)
    x, y = aligned_zeros(2 * words.nbytes).view(np.int32).reshape(2, WORDS, 32)
    x[:] = words.T
    regions = [Region("words", one.ctypes.data, one.nbytes, one is y) for one in (x, y)]
    emulation = Emulation(k.launches, k.piece_bytes)
    with closing(Emulator(compile_for_emulator(k.module.text), emulation)) as emulator:
        emulator.run(regions, {})
    return y.T


def on_a_gpu(capability, body, words):
    target, k, x = real_gpu(), built(NvptxKernel, capability, body), words.T.copy()
    y = np.zeros_like(x)
    if target.capability < capability:
        pytest.skip(f"needs sm_{capability}")
    with closing(Gpu(matching_gpus(target)[0])) as gpu:
        addresses = [gpu.allocate(words.nbytes) for _ in range(3)]
        gpu.upload(addresses[0], x)
        ptx = compile_ptx(k.module.text, architecture_target(capability))
        gpu.launch(gpu.load(ptx.encode(), k.launches), addresses)
        gpu.download(y, addresses[1])
        gpu.wait()
    return y.T


each_device = pytest.mark.parametrize(
    "run", [in_the_emulator, pytest.param(on_a_gpu, marks=pytest.mark.gpu)]
)


def shares(matrix, place):
    """Each lane's elements, from low to high, as its 32-bit registers."""
    lanes = [
        [matrix[place(lane >> 2, lane % 4, i)] for i in range(matrix.size // 32)]
        for lane in range(32)
    ]
    return np.array(lanes, matrix.dtype).view(np.int32)


def product(name):
    """A kernel of one instruction, the words that it reads, and those that it has to write."""
    capability, a_dtype, b_dtype, places = FORMS[name]
    m, n, depth = map(int, re.findall(r"\d+", name)[:3])
    rng, sum_dtype = np.random.default_rng(0), "int32" if "s32" in name else "float32"
    a = rng.integers(-128, 128, (m, depth)).astype(a_dtype)
    b = rng.integers(-128, 128, (depth, n)).astype(b_dtype)
    c = rng.integers(-128, 128, (m, n)).astype(sum_dtype)
    d = (a.astype(np.float64) @ b.astype(np.float64) + c).astype(sum_dtype)
    parts = [shares(matrix, place) for matrix, place in zip((a, b, c), places, strict=True)]

    def body(k, lane, word):
        numbers = iter(range(WORDS))
        a, b, c = (k.joined([word(next(numbers)) for _ in part[0]]) for part in parts)
        form = mma_for(a_dtype, b_dtype, capability)
        (d,) = k.multiply(form, [a], [b], [k.bitcast(c, sum_dtype)])
        return k.lanes(k.bitcast(d, "int32"))

    return capability, body, np.hstack(parts), shares(d, places[2])


@each_device
@pytest.mark.parametrize("name", FORMS)
def test_mma_multiplies_what_the_manual_says(run, name):
    capability, body, given, expected = product(name)
    words = np.pad(given, ((0, 0), (0, WORDS - given.shape[1])))
    np.testing.assert_array_equal(run(capability, body, words)[:, : expected.shape[1]], expected)


def loading(transposed):
    def body(k, lane, word):
        shared = k.shared(32 * 4, "int32")
        k.store(shared + lane * 4, k.joined([word(at) for at in range(4)]))
        k.warp_barrier()
        # Rows need not be in order.
        return k.lanes(*k.load_matrices([shared + (31 - lane) * 4], transposed))

    return body


@each_device
@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_deals_out_rows_as_the_manual_says(run, transposed):
    elements = np.arange(32 * WORDS * 2, dtype=np.int16).reshape(32, -1)
    # Threads 0 to 7 give the rows of the first matrix, 8 to 15 of the second, and so on.
    matrices = elements[::-1, :8].reshape(4, 8, 8)
    # Four consecutive threads load a row, or a column under `.trans`.
    expected = [
        shares(one.T if transposed else one, lambda g, t, i: (g, 2 * t + i)) for one in matrices
    ]
    got = run(75, loading(transposed), elements.view(np.int32))
    np.testing.assert_array_equal(got[:, :4], np.hstack(expected))


def words_in_ptx(capability, body, instruction):
    """Which words of `y` an instruction's results are, and which of `x` its other registers."""
    k = built(NvptxKernel, capability, body)
    ptx = compile_ptx(k.module.text, architecture_target(capability))
    loads = re.findall(r"ld\.global\S+\s+(%\w+), \[%\w+\+?(\d*)\]", ptx)
    stores = re.findall(r"st\.global\S+\s+\[%\w+\+?(\d*)\], (%\w+)", ptx)
    offsets = dict(loads) | {register: offset for offset, register in stores}
    (operands,) = re.findall(rf"{re.escape(instruction)}\s([^;]+);", ptx)
    vectors = (re.findall(r"%\w+", one) for one in re.findall(r"\{(.*?)\}", operands))
    return [[int(offsets[register] or 0) // 128 for register in vector] for vector in vectors]


@pytest.mark.parametrize("name", FORMS)
def test_the_ptx_names_the_form_and_its_registers_in_order(name):
    capability, body, given, expected = product(name)
    d, a, b, c = words_in_ptx(capability, body, f"mma.sync.aligned.{name}")
    assert d == list(range(expected.shape[1]))
    assert a + b + c == list(range(given.shape[1]))


@pytest.mark.parametrize("transposed", [False, True])
def test_the_ptx_of_ldmatrix_gives_its_matrices_in_order(transposed):
    instruction = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    assert words_in_ptx(75, loading(transposed), instruction) == [[0, 1, 2, 3]]
