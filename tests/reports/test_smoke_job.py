import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "ci" / "smoke.sh"


def job(folder, trials=2):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [SCRIPT, "matmul:m=8,k=16,n=32", "--trials", str(trials), "--threads", "1"]
    environment = {**os.environ, "PATH": path}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_run_without_trials_is_no_baseline(tmp_path):
    result = job(tmp_path, trials=0)
    assert result.returncode == 2 and "timed nothing" in result.stderr
    assert not (tmp_path / ".tunecli-cache" / "baseline.jsonl").exists()


def test_the_job_caches_a_library_and_fails_on_a_regression(tmp_path):
    first = job(tmp_path)
    assert first.returncode == 0, first.stderr
    assert "matmul_8x16x32" in "".join(
        file.read_text() for file in tmp_path.glob(".tunecli-cache/library/**/*.jsonl")
    )

    # A baseline that no machine can match makes the verdict independent of the clock.
    baseline = tmp_path / ".tunecli-cache" / "baseline.jsonl"
    run, trial = map(json.loads, baseline.read_text().splitlines()[:2])
    trial |= {"times_s": [1e-12] * 5, "corrected_s": 1e-12}
    baseline.write_text(f"{json.dumps(run)}\n{json.dumps(trial)}\n")
    second = job(tmp_path)
    assert second.returncode == 1, second.stderr
    assert "REGRESSED" in second.stdout and "copied from the library" not in second.stderr
    assert "Against the baseline" in (tmp_path / "tuning-results" / "report.html").read_text()
