import codecs
import gzip
import json
import os
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.made_up_logs import encoded, header, timed, whole_run
from tunecli.errors import LogError
from tunecli.records import lines
from tunecli.records.reader import UNKNOWN_RUN, read_records

RECORDS = whole_run(command="tunecli tune réseau-网络.onnx")
LOG = encoded(RECORDS)
LINES = LOG.splitlines(keepends=True)


@pytest.fixture
def read(tmp_path):
    def records_and_warnings(data, purpose=None):
        (tmp_path / "run.jsonl").write_bytes(data)
        warnings = []
        return list(read_records(tmp_path / "run.jsonl", purpose, warnings.append)), warnings

    return records_and_warnings


FORMS = {
    "plain": LOG,
    "crlf": LOG.replace(b"\n", b"\r\n"),
    "cr": LOG.replace(b"\n", b"\r"),
    "bom": codecs.BOM_UTF8 + LOG,
    "no last line end": LOG.rstrip(),
    "comments": b"# from CI\n\n" + LOG.replace(b"\n", b"\n \t\n  # note\n// note\n"),
    "padded": LOG.replace(b"\n", b"  \n\t") + b"\0\0\0\x1a",
    "gzip": gzip.compress(LOG),
    "gzip in members": gzip.compress(LOG[:2]) + gzip.compress(LOG[2:]),
    "gzip of utf-16": gzip.compress(LOG.decode().replace("\n", "\r\n").encode("utf-16")),
    "other spacing and order": b"\n".join(
        json.dumps(json.loads(line), sort_keys=True).encode() for line in LINES
    ),
    **{name: f"\ufeff{LOG.decode()}".encode(name) for name in ("utf-16-le", "utf-16-be")},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_gives_the_same_records(read, form):
    assert read(FORMS[form]) == (RECORDS, [])


def test_utf_16_that_is_cut_inside_a_character_keeps_its_whole_lines(read):
    records, (warning,) = read(FORMS["utf-16-le"][:-9])
    assert records == RECORDS[:-1] and "UTF-16 text is cut" in warning


def test_a_log_cut_at_any_byte_keeps_its_whole_lines(tmp_path):
    path = tmp_path / "run.jsonl"
    path.write_bytes(LOG)
    for size in reversed(range(len(LOG))):
        os.truncate(path, size)
        whole = LOG[: size + 1].count(b"\n")
        if not whole:
            with pytest.raises(LogError):
                next(read_records(path))
            continue
        warnings = []
        assert list(read_records(path, warn=warnings.append)) == RECORDS[:whole]
        cut = b"\n" not in LOG[size - 1 : size + 1]
        assert [f"line {whole + 1}, which is incomplete" in one for one in warnings] == [True] * cut


def test_cut_gzip_keeps_what_came_before_the_cut(read):
    records = [header(), *(timed(number, "conv", 1 / number) for number in range(1, 400))]
    packed = gzip.compress(encoded(records))
    kept, warnings = read(packed[: len(packed) * 3 // 4])
    assert len(kept) > 200 and kept == records[: len(kept)]
    assert "gzip" in warnings[0]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (b'{"type":"trial","task":"co', "damaged"),
        (b"\xff\xfe\x80", "not UTF-8"),
        (LINES[1].strip().replace(b'"conv"', b'"c\xf6nv"'), "not UTF-8"),
        (b"[1, 2]", "damaged"),
        (LINES[1].strip().replace(b'"trial"', b'"trjal"'), "trjal"),
        (b'{"type":"End ","status":"complete"}', "End "),
        (b'{"type":"trial","task":"conv","config":{},"status":"ok","times_s":[NaN]}', "damaged"),
        (b'{"type":"trial","task":5,"config":{},"status":"ok"}', "$.task"),
        (b"[" * 100_000, "nested deeper than the limit of 100"),
        (b"x" * 200_001, "longer than the limit"),
        (b"x" * 500_000, "longer than the limit"),
    ],
    ids=range(11),
)
def test_a_damaged_line_is_skipped_with_its_number(read, monkeypatch, damage, reason, line_end):
    monkeypatch.setattr(lines, "LONGEST_LINE", 200_000)
    data = b"".join([b"# note\n", *LINES[:2], damage + b"\n", *LINES[2:]])
    records, (warning,) = read(data.replace(b"\n", line_end))
    assert records == RECORDS
    assert "line 4," in warning and reason in warning


def test_brackets_inside_text_are_not_nesting(read):
    records = [header(command='\\"' + "[{" * 500)]
    assert read(encoded(records)) == (records, [])


def test_many_damaged_lines_give_few_warnings(read):
    _, warnings = read(LOG + b"oops\n" * 1000)
    assert len(warnings) == 21
    assert "980 more, the last of them line 1010" in warnings[-1]


def test_events_and_fields_of_a_later_release_are_passed_over(read):
    data = LOG.replace(b'"status"', b'"novel":[1],"status"') + b'{"type":"novel","x":1}\n'
    assert read(data) == (RECORDS, [])


@pytest.mark.parametrize("before", [b"", LOG, LOG[:-9]], ids=["first", "second", "glued"])
@pytest.mark.parametrize(
    "newer",
    [b'{"type":"run","format_version":99,"options":7}\n', encoded([header(format_version=99)])],
    ids=["changed", "alike"],
)
def test_a_newer_format_asks_for_an_upgrade(read, before, newer):
    with pytest.raises(LogError, match=r"version 3.*upgrade tunecli"):
        read(before + newer)


def test_concatenated_logs_keep_their_runs_apart(read):
    marked = codecs.BOM_UTF8 + LOG
    assert read(marked + marked) == (RECORDS * 2, [])
    assert read(LOG.rstrip() + marked) == (RECORDS * 2, [])
    records, (warning,) = read(LOG[:-9] + LOG)
    assert records == RECORDS[:-1] + RECORDS and "line 10" in warning


def test_trials_after_a_lost_header_are_never_given_to_another_run(read):
    data = LOG + LINES[0][:50] + b"\n" + b"".join(LINES[1:])
    records, warnings = read(data)
    assert records == [*RECORDS, UNKNOWN_RUN, *RECORDS[1:]]
    assert "line 11" in warnings[0] and "no `run` line" in warnings[1]
    for headless in (data, b"".join(LINES[1:])):
        with pytest.raises(LogError, match="compile cannot tell"):
            read(headless, "compile")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"# only a comment\n", "is empty"),
        (random.Random(0).randbytes(100_000), "not a tuning log"),
        (LOG.decode().encode("utf-16-le"), "UTF-16 with a byte order mark"),
        (LOG.decode().encode("utf-32"), "UTF-16 with a byte order mark"),
        (b'{"name": "something else"}\n', "not a tuning log"),
        (json.dumps(json.loads(LINES[0]), indent=2).encode(), "jq -c"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (LINES[0][:40], "cut or damaged"),
        (b'{"a":' * 5000, "nested deeper"),
    ],
    ids=range(10),
)
def test_what_is_no_log_is_named(read, data, message):
    with pytest.raises(LogError, match=message):
        read(data)


def test_paths_that_hold_no_log_are_refused(tmp_path):
    for path, message in [
        (tmp_path / "absent", "No such file"),
        (tmp_path, "directory"),
        ("/dev/zero", "longer than the limit of 16 MiB"),
    ]:
        with pytest.raises(LogError, match=message):
            list(read_records(path))


@settings(max_examples=150)
@given(
    form=st.sampled_from(sorted(FORMS)),
    edits=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 40), st.binary(max_size=6))),
)
def test_fuzzed_bytes_give_records_or_a_clear_error(tmp_path_factory, form, edits):
    data = bytearray(FORMS[form])
    for place, removed, inserted in edits:
        start = int(place * len(data))
        data[start : start + removed] = inserted
    path = tmp_path_factory.getbasetemp() / "fuzzed.jsonl"
    path.write_bytes(data)
    try:
        records = list(read_records(path, warn=lambda message: None))
    except LogError as error:
        assert str(path) in str(error)
    else:
        assert type(records[0]) is type(RECORDS[0])
