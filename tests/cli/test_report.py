import csv
import gzip
import json

import pytest

from tests.made_up_logs import TRACEBACK, encoded, failed, header, tunecli, whole_run, write_log
from tunecli.cli.summary import show_summary
from tunecli.records.summary import summarize
from tunecli.records.types import Failure, Fault, ModelTiming, TaskEnd, TaskInModel


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "run.jsonl", whole_run())


def words(result):
    return " ".join(result.stdout.split())


def test_the_table_gives_each_task_and_the_totals(log):
    text = words(tunecli("report", log))
    assert "conv 4 3 1 2.00 ms 1.00 ms 2.00x 2.00 25% 89% tiled v1: rows=4" in text
    assert "6 in 2 tasks: 3 ok, 3 failed (2 build_error, 1 run_timeout)" in text
    assert "import 1.0s, search 0.8s, build 1.5s, run 3.5s" in text
    assert "Estimate" not in text
    assert "Whole model 10.0 ms default, 5.00 ms tuned (2.00x), measured" in text


def test_only_an_operator_is_promised_a_gain_that_no_model_has_shown(log):
    write_log(log, whole_run()[:-2])
    assert "Estimate 8.50 ms default, 4.50 ms tuned (1.89x)" in words(tunecli("report", log))
    write_log(log, whole_run(whole_model=True)[:-2])
    assert "Estimate 4.50 ms for the tasks, each timed alone" in words(tunecli("report", log))


def test_configs_that_made_the_model_slower_are_dropped_aloud(log):
    slower = ModelTiming(default_times_s=(0.0096,), tuned_times_s=(0.01,))
    text = words(tunecli("report", write_log(log, [*whole_run()[:-2], slower])))
    assert "(0.96x), measured; no clear gain, so the defaults are kept" in text
    assert "rows=1" in text and "rows=4" not in text


def test_times_in_the_model_replace_those_alone(log):
    times = TaskInModel(default_times_s=(2.2e-3,), tuned_times_s=(2e-3,))
    write_log(log, [*whole_run()[:-2], ModelTiming(tasks={"conv": times})])
    assert "conv 4 3 1 2.20 ms 2.00 ms 1.10x" in words(tunecli("report", log))


def test_standard_input_gives_the_same_summary_and_warnings_stay_off_stdout(log):
    result = tunecli("report", "-", "--json", stdin=gzip.compress(log.read_bytes() + b"oops\n"))
    assert result.stdout == tunecli("report", log, "--json").stdout
    assert result.stderr.startswith("warning: standard input: skipped line 11")


def test_a_log_that_is_being_written_is_reported(log):
    log.write_bytes(encoded(whole_run()[:4])[:-5])
    result = tunecli("report", log)
    assert result.exit_code == 0
    assert "2 in 2 tasks" in words(result) and "still being written" in result.stdout


def test_failures_are_grouped_by_cause_with_one_example_each(log):
    fault = Fault(error=Failure("fit", "the labels are all equal"))
    write_log(log, [*whole_run(), failed(7, "conv", message="LLVM aborted", traceback=""), fault])
    result = tunecli("report", log, "--failures")
    assert "5 failures, 4 causes 2 x build_error, stage build in 2 tasks" in words(result)
    assert words(result).count(" ".join(TRACEBACK.split())) == 1
    assert "LLVM aborted" in result.stdout and "labels are all equal" in result.stdout
    causes = json.loads(tunecli("report", log, "--failures", "--json").stdout)["causes"]
    assert [cause["count"] for cause in causes] == [2, 1, 1, 1]
    assert causes[0]["tasks"] == {"conv": 1, "dense": 1}
    assert causes[0]["example"]["error"]["traceback"] == TRACEBACK


def test_a_trial_is_found_by_its_number_even_after_a_lost_line(log):
    write_log(log, [record for index, record in enumerate(whole_run()) if index != 2])
    assert "Trial 4: ok task conv config tiled v1: rows=4 time 900 us" in words(
        tunecli("report", log, "--trial", 4)
    )
    assert 'File "mine.py", line 7' in tunecli("report", log, "--trial", 3).stdout
    trial = json.loads(tunecli("report", log, "--trial", 5, "--json").stdout)["trial"]
    assert (trial["status"], trial["error"]["message"]) == ("run_timeout", "took over 5 s")
    absent = tunecli("report", log, "--trial", 0)
    assert absent.exit_code == 2 and "holds trials 1 to 6" in absent.stderr


def test_logs_and_concatenated_runs_are_set_side_by_side(log, tmp_path):
    faster = write_log(tmp_path / "faster.jsonl", whole_run(0.5))
    both = write_log(tmp_path / "both.jsonl", whole_run() + whole_run(0.5))
    for logs in ([log, faster], [both]):
        assert "conv 1.00 ms 500 us (2.00x)" in words(tunecli("report", *logs))
        runs = json.loads(tunecli("report", *logs, "--json").stdout)["runs"]
        assert [run["tasks"][0]["best_s"] for run in runs] == [1e-3, 5e-4]


def test_the_csv_has_a_row_a_trial(log, tmp_path):
    tunecli("report", log, "--csv", tmp_path / "trials.csv")
    with open(tmp_path / "trials.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["trial"] for row in rows] == list("123456")
    assert (rows[1]["task"], rows[1]["time_s"], rows[1]["gflops"]) == ("dense", "0.0005", "2.0")
    assert json.loads(rows[1]["config"])["rows"] == 2
    assert (rows[2]["time_s"], rows[2]["error_message"]) == ("", "no row 3")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--html", "run.jsonl"], "would replace a log"),
        (["--csv", "other.jsonl"], "would replace a log"),
        (["--html", "out", "--csv", "out"], "the file of --html"),
        (["--csv", "-"], "give the file a name"),
        (["--html", "."], "it is a folder"),
        (["--csv", "run.jsonl/x.csv"], "no writable folder"),
        (["--max-regression", "5"], "add --baseline"),
        (["-", "--baseline", "-"], "only once"),
        (["--baseline", "absent.jsonl"], "absent.jsonl: No such file"),
    ],
)
def test_bad_usage_is_refused_and_no_log_is_harmed(log, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    other = write_log(tmp_path / "other.jsonl", whole_run())
    result = tunecli("report", log, *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert log.read_bytes() == other.read_bytes() == encoded(whole_run())


def test_the_closing_summary_explains_a_task_in_which_nothing_worked(log, capsys):
    hopeless = TaskEnd(task="dense", ending="hopeless", rejections={"too many registers": 9})
    write_log(log, [header(), failed(1, "conv"), failed(2, "conv"), hopeless])
    show_summary(summarize(log), as_json=True)
    out, err = capsys.readouterr()
    assert json.loads(out)["failures"] == {"build_error": 2}
    assert "2 build_error" in err and "9 too many registers" in err
    assert err.count('File "mine.py", line 7') == 1
