"""Moving a factor must not take a float16 value out of range when the model's own stay in it."""

import numpy as np
import pytest

from tests.graph.import_harness import Sketch


def tiny_factor(m):
    return m.Mul(m.MatMul(m.feed(m.random(4, 64) * 1000), m.random(64, 8) / 100), 1e-5)


def tiny_alpha(m):
    return m.Gemm(m.input(4, 64), m.random(64, 8) * 1000, alpha=1e-6)


def huge_product(m):
    return m.Gemm(m.feed(m.random(4, 64) * 200), m.feed(m.random(64, 8) * 200), alpha=1e-3)


def huge_norm_scale(m):
    x = m.feed(np.float16([[0.1, -0.1, 1, -1]]))
    return m.Mul(m.LayerNormalization(x, np.float16([300, 300, 1, 1])), 300.0)


@pytest.mark.parametrize("build", [tiny_factor, tiny_alpha, huge_product, huge_norm_scale])
def test_factors_keep_float16_in_range(build):
    m = Sketch(dtype="float16")
    m.check(build(m), tolerance=2e-3)
