from dataclasses import replace

import msgspec
import pytest

from tests.made_up_logs import header, timed, tunecli, write_log
from tunecli.ops.codec import encode_task
from tunecli.ops.matmul import Matmul
from tunecli.records.types import Options, TaskInfo, Trial
from tunecli.schedules.registry import space_for
from tunecli.targets.codec import encode_target
from tunecli.targets.cuda.architectures import architecture_target
from tunecli.targets.parse import parse_target

TASK = Matmul(m=8, k=16, n=32)
HASWELL = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell -num-cores=1"


def run_of(target, names, **options):
    run = header(hardware=encode_target(target), options=Options(workload="net.onnx", **options))
    tasks = tuple(TaskInfo(name=n, weight=1, flops=1, definition=encode_task(TASK)) for n in names)
    return msgspec.structs.replace(run, tasks=tasks)


def emit(tmp_path, records, *flags):
    log = write_log(tmp_path / "run.jsonl", records)
    result = tunecli("report", log, "--emit", tmp_path / "out", *flags)
    return result, {file.name: file.read_text() for file in tmp_path.glob("out/*")}


def test_each_task_gets_its_own_ir_and_assembly_inside_the_folder(tmp_path):
    target, names = parse_target(HASWELL), ["../../up", "/up"]
    config = dict(space_for(TASK, target).defaults[0])
    trials = [timed(number, name, 1.0, config=config) for number, name in enumerate(names, 1)]
    (tmp_path / "out").mkdir()
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "out" / "00-up.s").symlink_to(tmp_path / "precious")
    _, files = emit(tmp_path, [run_of(target, names), *trials])
    assert sorted(files) == ["00-up.ll", "00-up.s", "01-up.ll", "01-up.s"]
    assert "<8 x float>" in files["00-up.ll"] and "vfmadd" in files["00-up.s"]
    assert (tmp_path / "precious").read_text() == "mine"


def test_an_unmeasured_run_gives_the_ptx_of_every_kernel_built(tmp_path):
    target = architecture_target(80)
    config = dict(space_for(TASK, target).defaults[0])
    statuses = enumerate(["unmeasured", "build_timeout", "unmeasured"], 1)
    records = [run_of(target, ["dense"], measure=False)]
    records += [Trial(number=n, task="dense", config=config, status=one) for n, one in statuses]
    assert list(emit(tmp_path, records, "--trial", 3)[1]) == ["dense.trial3.ptx"]
    _, files = emit(tmp_path, records)
    assert sorted(files) == ["dense.trial1.ptx", "dense.trial3.ptx"]
    assert ".target sm_80" in files["dense.trial1.ptx"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"template": "mine"}, "never runs a plugin"), ({"version": 99}, "stale")],
)
def test_no_plugin_is_run_and_no_config_is_reinterpreted(tmp_path, change, reason):
    plugin, target = tmp_path / "plugin.py", parse_target(HASWELL)
    plugin.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {**space_for(TASK, target).defaults[0], **change}
    run = run_of(target, ["dense"], plugins=(str(plugin),))
    result, files = emit(tmp_path, [run, timed(1, "dense", 1.0, config=config)])
    assert (result.exit_code, files) == (0, {}) and reason in result.stderr
    assert tunecli("describe", tmp_path / "run.jsonl", "--diff").exit_code == 0
    assert not (tmp_path / "ran").exists()


def test_a_cpu_that_llvm_does_not_know_is_an_error_and_not_an_abort(tmp_path):
    result, _ = emit(tmp_path, [run_of(replace(parse_target(HASWELL), cpu="pentium9"), ["dense"])])
    assert result.exit_code == 2 and "pentium9" in result.stderr
