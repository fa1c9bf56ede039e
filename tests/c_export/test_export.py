import shutil
import subprocess

import numpy as np
import pytest

from tests import models
from tests.c_export.c_programs import build_example, run_example
from tests.models import FLOAT, assert_close, compiled, expected_outputs, inputs_of, node
from tunecli.compiler.compile import compile_program
from tunecli.errors import UnsupportedError, UsageError
from tunecli.runtime.model import load
from tunecli.targets.cpu.host import host_target

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@needs_compiler
@pytest.mark.parametrize("link", [("model.o",), ("-L.", "-lmodel", "-Wl,-rpath,$ORIGIN")])
def test_the_example_program_matches_onnxruntime(link, tmp_path):
    model = compiled(models.dense)
    names = [path.name for path in model.export_c(tmp_path)]
    assert names == ["model.weights", "model.o", "model.h", "libmodel.so"]
    build_example(tmp_path, link=link)
    process, outputs = run_example(tmp_path, model, inputs_of(model))
    assert process.stdout == "y: float32 5x7\nhidden: float32 5x20\n"
    assert_close(outputs, expected_outputs(models.dense(), inputs_of(model)))


@needs_compiler
def test_bad_indices_and_wrong_weights_are_errors_in_c(tmp_path):
    model = compiled(models.lookup)
    model.export_c(tmp_path / "model.h")
    build_example(tmp_path)

    def error(inputs):
        process, _ = run_example(tmp_path, model, inputs)
        assert process.returncode == 1
        return process.stderr

    assert "out of range" in error({"ids": np.full(6, 50)})
    weights = tmp_path / "model.weights"
    data = weights.read_bytes()
    for wrong in (data[:-1], data + b"\0", data[8:16] + data[:8] + data[16:]):
        weights.write_bytes(wrong)
        assert "another export" in error(inputs_of(model))
    weights.unlink()
    assert "cannot be opened" in error(inputs_of(model))


TWO_MODELS = r"""
#include <stdio.h>
#include "3 d*é.h"
#include "timer.h"
int main(void) {
    model_3_d_instance *first;
    model_timer_instance *second;
    if (model_3_d_create(&first, "3 d*é.weights", 1)) return 1;
    if (model_timer_create(&second, "timer.weights", 99)) return 1;
    for (int i = 0; i < MODEL_3_D_INPUT_COUNT; i++) printf("%s|", model_3_d_inputs[i].name);
    model_3_d_destroy(first);
    model_timer_destroy(second);
    model_timer_destroy(NULL);
    return MODEL_3_D_INPUT_A_B != 0 || MODEL_TIMER_OUTPUT_HIDDEN != 1;
}
"""


@needs_compiler
def test_odd_names_stay_text_and_two_models_link_into_one_program(tmp_path):
    names = ["a/b", "a:b", "count", '*/"\n#error ??/\\', "数据1", "A_B_1", "int"]
    proto = models.make_model(
        [node("Sum", names, ["é"])], dict.fromkeys(names, (FLOAT, [2])), {"é": (FLOAT, [2])}
    )
    target = host_target(1)
    compile_program(models.program_of(proto, target), target).export_c(tmp_path / "3 d*é")
    compiled(models.dense).export_c(tmp_path / "timer.so")
    assert (tmp_path / "timer.so").exists()
    (tmp_path / "both.c").write_text(TWO_MODELS, encoding="utf-8")
    command = ["cc", "-std=c99", "-pedantic", "-Wall", "-Werror", "both.c", "3 d*é.o", "timer.o"]
    subprocess.run([*command, "-lpthread", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.check_output("./a.out", cwd=tmp_path).decode() == "|".join([*names, ""])


def test_without_a_linker_the_rest_is_still_written(tmp_path, monkeypatch, caplog):
    model = compiled(models.dense)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [path.suffix for path in model.export_c(tmp_path / "net")] == [".weights", ".o", ".h"]
    assert "no shared library" in caplog.text


def test_what_cannot_be_exported_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(UnsupportedError, match="Det, NonZero"):
        compiled(models.with_fallbacks).export_c(tmp_path / "out" / "model")
    compiled(models.dense).save(tmp_path / "model.tcm")
    with pytest.raises(UsageError, match="compile its ONNX file again"):
        load(tmp_path / "model.tcm").export_c(tmp_path / "out" / "model")
    assert not (tmp_path / "out").exists()
