"""Whatever a log holds, its text stays text and every report is a result or a clear error."""

import csv
import json
import random
import re
from pathlib import Path

import pytest

from tests.made_up_logs import encoded, failed, header, timed, tunecli, whole_run, write_log
from tests.records.test_tvm import auto_scheduler, autotvm, meta_schedule, old_autotvm
from tests.reports.test_html import Page, searched_run
from tunecli.records.types import End, Options
from tunecli.reports.text import file_stem, printable, spreadsheet_cell

HOSTILE = '=cmd()[/bold][red]:smile:\x1b]0;title\x07\x9b2J\r\u202e</pre>"><script>x</script>'
PRECISION_LOG = Path(__file__).parents[1] / "records" / "samples" / "log-v2.jsonl"
VIEWS = [[], ["--failures"], ["--trial", "3"], ["--json", "--failures", "--trial", "3"]]


@pytest.fixture
def log(tmp_path):
    knobs = {"template": HOSTILE, HOSTILE: HOSTILE}
    run = header(
        [(HOSTILE, 1, 100)],
        options=Options(workload=HOSTILE),
        target=HOSTILE,
        command=HOSTILE,
        environment={HOSTILE: {HOSTILE: [HOSTILE]}},
        untuned_ops={HOSTILE: 1},
    )
    records = [
        run,
        timed(1, HOSTILE, 2.0, worker=HOSTILE),
        timed(2, HOSTILE, 1.0, config=knobs),
        failed(3, HOSTILE, message=HOSTILE, traceback=HOSTILE),
        End(status="interrupted", reason=HOSTILE),
    ]
    return write_log(tmp_path / "[red]\x1b[2J\udcff.jsonl", records)


def test_no_text_acts_on_the_terminal(log):
    commands = [["report", log, *flags] for flags in VIEWS[:3]]
    commands += [["report", log, log, "--baseline", log], ["describe", log]]
    commands += [["describe", log, "--diff"], ["report", HOSTILE], ["describe", log, HOSTILE]]
    for command in commands:
        output = tunecli(*command).output
        assert "[/bold][red]:smile:\\x1b]0;title\\x07" in output
        assert not re.search("[\x00-\x09\x0b-\x1f\x80-\x9f\u202e]", output)


def test_json_keeps_the_text_exactly(log):
    output = tunecli("report", log, log, "--json").stdout
    assert output.isascii()
    assert json.loads(output)["runs"][0]["tasks"][0]["name"] == HOSTILE


def test_no_text_becomes_html(log, tmp_path):
    tunecli("report", log, log, "--baseline", log, "--html", tmp_path / "run.html")
    page = Page(tmp_path / "run.html")
    assert "script" not in {tag for tag, _ in page.elements}
    assert printable(HOSTILE) in page.texts


def test_the_names_of_layers_and_formats_stay_text(tmp_path):
    log, page = tmp_path / "run.jsonl", tmp_path / "run.html"
    hostile = json.dumps(HOSTILE)
    log.write_text(PRECISION_LOG.read_text().replace('"x1"', hostile).replace('"int16"', hostile))
    output = tunecli("report", log, "--html", page).stdout
    assert output.count(printable(HOSTILE)) > 2 and "\x1b" not in output
    assert "script" not in {tag for tag, _ in Page(page).elements}


def test_no_text_becomes_a_formula(log, tmp_path):
    tunecli("report", log, "--csv", tmp_path / "run.csv")
    with open(tmp_path / "run.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))
    assert len(rows) == 4 and f"'{printable(HOSTILE)}" in rows[3]
    assert not any(cell.startswith(tuple("=+-@\t\r")) for row in rows for cell in row)
    assert [spreadsheet_cell(one) for one in ("+1", " @a", "-x", "\t=1", "a=1")] == [
        "'+1", "' @a", "'-x", "\\t=1", "a=1"
    ]  # fmt: skip


def test_no_text_becomes_a_path():
    assert [file_stem(one) for one in ("../../etc/x", "..", "C:\\a b", "a" * 999)] == [
        "etc_x", "unnamed", "C_a_b", "a" * 120
    ]  # fmt: skip


ODD_VALUES = [
    None, True, 0, -1, 2, 10**400, 1e308, -1e308, 5e-324, 1e-14, 1e8, "", "ok", HOSTILE,
    [], [0], [1e308, 1e308], [[]], {}, {"template": {}},
]  # fmt: skip


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(rng):
    if rng.random() < 0.25:
        records = [json.loads(line) for line in PRECISION_LOG.read_text().splitlines()]
    elif rng.random() < 0.2:
        forms = (autotvm, old_autotvm, auto_scheduler, meta_schedule)
        records = json.loads(json.dumps([form([1.0, 2.0]) for form in forms]))
    else:
        text = encoded(rng.choice([whole_run, searched_run])())
        records = [json.loads(line) for line in text.splitlines()]
    for _ in range(rng.randint(1, 8)):
        holder, key = rng.choice(list(places(records)))
        # A value of the same type gets past the decoder, and so tests the code behind it.
        alike = [one for one in ODD_VALUES if type(one) is type(holder[key])]
        holder[key] = json.loads(json.dumps(rng.choice(rng.choice([alike, alike, ODD_VALUES]))))
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize("seed", range(3))
def test_fuzzed_values_give_reports_or_clear_errors(tmp_path, seed):
    rng = random.Random(seed)
    log, baseline = tmp_path / "run.jsonl", write_log(tmp_path / "main.jsonl", whole_run())
    reported = 0
    for _ in range(40):
        log.write_text(mutated(rng))
        files = ["--html", "/dev/null", "--baseline", baseline]
        for flags in (files, ["--csv", "/dev/null", *rng.choice(VIEWS)]):
            result = tunecli("report", log, *flags)
            assert result.exit_code == 0 or "error: " in result.stderr
            reported += result.exit_code == 0
        assert tunecli("describe", log).exit_code in (0, 2)
    assert reported > 40
