import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunecli.errors import UsageError
from tunecli.reports.units import format_duration, format_time, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90), ("90s", 90), (" 10 M ", 600), ("2H", 7200), ("1h 30min", 5400),
        ("1.5 minutes", 90), (".5s", 0.5), ("250ms", 0.25), ("1d", 86400),
    ],
)  # fmt: skip
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "s", "0", "-5s", "1h30", "1 2", "1,5m", "10x", "nan", "inf", "1e9s", "9" * 400]
)
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(UsageError, match="such as 90s"):
        parse_duration(text)


@given(st.lists(st.sampled_from([*"019.smhd eE-+,\n\u0663\u00b2", "min", "inf"])).map("".join))
def test_fuzzed_durations_are_positive_or_refused(text):
    try:
        assert 0 < parse_duration(text) < 1e30
    except UsageError as error:
        assert "not a duration" in str(error)


@given(st.floats(0.1, 1e6))
def test_a_printed_duration_can_be_given_back(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.02, abs=0.06)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (4.2e-8, "42.0 ns"),
        (3.124e-4, "312 us"),
        (9.997e-4, "1.00 ms"),
        (12.34, "12.3 s"),
        (None, "-"),
    ],
)
def test_times_have_three_figures(seconds, text):
    assert format_time(seconds) == text
