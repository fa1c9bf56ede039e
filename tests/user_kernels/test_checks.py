"""What passes and what does not, for C kernels and for functions."""

from pathlib import Path

import numpy as np
import pytest

import tunecli
from tests.user_kernels.harness import VALUES, kernel, trials_of
from tunecli.errors import BuildError
from tunecli.measure.device import WrongAnswerError
from tunecli.measure.user.answers import Answer

MISTAKES = """
void twice(float *y, float *x, int n) {
    for (int i = 0; i < (BUG == 1 ? 0 : BUG == 2 ? n - 1 : n); i++) y[i] = 2 * x[i];
    if (BUG == 3) y[n] = 0;
    if (BUG == 4) { float first = x[0]; x[0] = x[1]; x[1] = first; }
}
"""


@pytest.mark.parametrize("expected", [None, [2 * VALUES, None, None]], ids=["default", "given"])
@pytest.mark.parametrize("before", [0 * VALUES, 2 * VALUES], ids=["zeros", "already right"])
def test_a_skipped_element_never_passes_on_an_earlier_answer(before, expected):
    given = kernel(
        MISTAKES, parameters={"BUG": range(5)}, arguments=[before, VALUES, 64], expected=expected
    )
    with trials_of(given) as trial:
        assert trial(BUG=0).checker == "native"
        with pytest.raises(WrongAnswerError, match="values of y are wrong"):
            trial(BUG=1)
        with pytest.raises(WrongAnswerError, match=r"1 of 64 values of y are wrong: y\[63\]"):
            trial(BUG=2)


def test_a_stray_write_is_named_and_the_next_config_is_not_blamed():
    with trials_of(kernel(MISTAKES, parameters={"BUG": range(6)})) as trial:
        with pytest.raises(WrongAnswerError, match="past the end of y"):
            trial(BUG=3)
        with pytest.raises(WrongAnswerError, match=r"changed its input x.*scratch=\[1\]"):
            trial(BUG=4)
        trial(BUG=5)
    with trials_of(kernel(MISTAKES, parameters={"BUG": range(6)}, scratch=[1])) as trial:
        trial(BUG=4)


def test_every_call_meets_the_first_values_and_the_callers_array_never_changes():
    seen = Path("seen").absolute()

    def accumulate(total, items, step):
        with seen.open("a") as file:
            print(total[0], items, file=file)
        total += 1
        items.append(1)

    total, items = VALUES.copy(), [7]
    given = tunecli.Function(accumulate, parameters={"step": [1, 2]}, arguments=[total, items])
    with trials_of(given, timed=True) as trial:
        assert trial(step=2).samples[0]
    calls = seen.read_text().splitlines()
    assert len(calls) > 5 and set(calls) == {"1.0 [7]"}
    assert np.array_equal(total, VALUES) and items == [7]


def test_a_returned_value_is_checked_even_where_empty_gives_back_the_last_one():
    def twice(values, lazy):
        result = np.empty(4096, np.float32)
        if not lazy:
            result[:] = values[0]
        return result

    for expected in (None, np.ones(4096)):
        given = tunecli.Function(
            twice, parameters={"lazy": [False, True]}, arguments=[VALUES], expected=expected
        )
        with trials_of(given, timed=True) as trial:
            trial(lazy=False)
            with pytest.raises(WrongAnswerError, match="values of the result are wrong"):
                trial(lazy=True)


def test_column_major_and_repeated_arrays_reach_the_kernel_as_they_are():
    text = "void twice(double *y, double *x) { y[1] += STEP * (x == y); }"
    matrix = np.asfortranarray(np.zeros((2, 3)))
    wanted = np.array([[0, 0, 0], [1, 0, 0]])
    with trials_of(kernel(text, arguments=[matrix, matrix], expected=[wanted, None])) as trial:
        trial(STEP=1)
        with pytest.raises(WrongAnswerError, match=r"y\[1, 0\] is 2.0, not 1.0"):
            trial(STEP=2)


def test_cpp_needs_no_c_linkage_and_candidates_share_no_statics():
    Path("include").mkdir()
    Path("include/factor.h").write_text("inline int factor() { static int f = STEP; return f++; }")
    text = """
    #include <factor.h>
    namespace own {
    template <class T> void scale(T *y, const T (*x)[8], float by, bool on) {
        static int first = factor();
        for (int i = 0; i < 64; i++) y[i] = on * by * x[i / 8][i % 8] * first / STEP;
    } }
    """
    arguments = [np.zeros_like(VALUES), VALUES, 2, True]
    given = kernel(
        text,
        "scale.cpp",
        name="own::scale<float>",
        arguments=arguments,
        expected=[2 * VALUES, None, None, None],
        flags="-I include -Wall -Werror",
    )
    with trials_of(given) as trial:
        trial(STEP=1)
        trial(STEP=4)


def test_a_header_that_only_one_config_names_is_copied_too():
    Path("src").mkdir()
    for name, factor in (("two.h", 2), ("three.h", 3)):
        Path(name).write_text(f"#define FACTOR {factor}")
    text = "#include HEADER\nvoid twice(float *y, float *x, int n) { y[0] = FACTOR; }"
    headers = ['"../two.h"', '"../three.h"', '"../none.h"']
    with trials_of(kernel(text, "src/twice.c", parameters={"HEADER": headers})) as trial:
        Path("three.h").unlink()
        with pytest.raises(WrongAnswerError, match=r"is 3.0, not 2.0"):
            trial(HEADER=headers[1])
        with pytest.raises(BuildError, match=r"none\.h"):
            trial(HEADER=headers[2])


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_the_tolerance_follows_the_typical_value_and_not_an_outlier(scale):
    wanted = np.random.default_rng(0).standard_normal(5000).astype(np.float32) * np.float32(scale)
    wanted[:3] = 1e6 * scale, np.inf, np.nan
    answer = Answer("y", wanted, None, None)
    answer.require(wanted + np.float32(1e-5 * scale))
    for place, value in ((10, wanted[10] + 1e-2 * scale), (1, 0), (2, 0), (10, np.nan)):
        with pytest.raises(WrongAnswerError, match="1 of 5000"):
            answer.require(np.where(np.arange(5000) == place, np.float32(value), wanted))


def test_a_header_cannot_override_a_parameter_and_the_emitted_one_does_not():
    text = '#include "twice.tuned.h"\nvoid twice(float *y, float *x, int n) { y[0] = STEP; }'
    Path("twice.tuned.h").write_text("#ifndef ONCE\n#define ONCE\n#define STEP 1\n#endif\n")
    with trials_of(kernel(text)) as trial, pytest.raises(BuildError, match="under #ifndef STEP"):
        trial(STEP=2)
    Path("times.csv").write_text("STEP,time_ms\n1,1\n")
    tunecli.report(tunecli.tune("times.csv", output="run.jsonl").log, emit=".")
    Path("replay.tuned.h").replace("twice.tuned.h")
    with trials_of(kernel(text)) as trial, pytest.raises(WrongAnswerError, match=r"2.0, not 1.0"):
        trial(STEP=2)
