import ctypes
import platform
import shutil
import subprocess

import numpy as np
import pytest

from tests import models
from tests.c_export.c_programs import build_example, run_example
from tests.graph import import_harness
from tests.graph.import_harness import Sketch
from tests.models import FLOAT, assert_close, compiled, expected_outputs, inputs_of, node
from tests.programs import TARGET, WIDTH, counted_rows, evaluated
from tunecli.c_export.cpu_check import ARM_BITS, X86_BITS
from tunecli.compiler.compile import compile_program
from tunecli.errors import UnsupportedError, UsageError
from tunecli.runtime.model import load
from tunecli.targets.cpu.features import KNOWN_FEATURES
from tunecli.targets.cpu.host import host_target
from tunecli.targets.parse import parse_targets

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


@needs_compiler
def test_open_sizes_and_sizes_from_the_data_in_c(tmp_path):
    program = counted_rows()
    model = compile_program(program, TARGET)
    model.export_c(tmp_path)
    build_example(tmp_path)
    for rows, count in ((7, 3), (0, 0), (300, 300)):
        x = np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32)
        feed = {"x": x, "count": np.array(count)}
        assert_close(run_example(tmp_path, model, feed)[1], evaluated(program, feed))
    for change, message in (
        ({"count": np.array(301)}, "count must be at most rows (too few rows) in node 'enough'"),
        ({"x": x[:, :3]}, "axis 1 of input 'x' must be 4"),
    ):
        assert message in run_example(tmp_path, model, {**feed, **change})[0].stderr


@needs_compiler
def test_seeded_noise_goes_on_from_run_to_run_in_c(tmp_path):
    m = Sketch()
    with import_harness.compiled(m.model(m.RandomUniform(shape=[4], seed=1.0))) as model:
        model.export_c(tmp_path)
        library, instance = ctypes.CDLL(str(tmp_path / "libmodel.so")), ctypes.c_void_p()
        assert not library.model_create(
            ctypes.byref(instance), bytes(tmp_path / "model.weights"), 1
        )
        for y in np.zeros((3, 4), np.float32):
            assert not library.model_run(instance, None, (ctypes.c_void_p * 1)(y.ctypes.data))
            np.testing.assert_array_equal(y, model.run(None, {})[0])
        library.model_destroy(instance)


CONTEXTS = r"""
#include <pthread.h>
#include <string.h>
#include "model.h"

static float x[64][4], expected[64][4];

static int differs(model_instance *model, int64_t rows, float (*all)[4]) {
    const int64_t shape[] = {rows, 4}, *shapes[] = {shape, NULL};
    const void *inputs[] = {x, &rows};
    void *outputs[] = {NULL, all};
    return model_set_shapes(model, shapes) || model_run(model, inputs, outputs) ||
           memcmp(model_output_data(model, MODEL_OUTPUT_SOME), expected, rows * sizeof *x);
}

static void *serve(void *context) {
    float all[64][4];
    for (int call = 0; call < 300; call++) if (differs(context, call % 65, all)) return context;
    model_destroy(context);
    return NULL;
}

int main(void) {
    model_instance *model, *contexts[3];
    pthread_t threads[3];
    const void *inputs[2] = {NULL};
    void *outputs[2] = {NULL}, *failed;
    for (int row = 0; row < 64; row++) x[row][row % 4] = row;
    if (model_create(&model, "model.weights", 0)) return 1;
    if (model_run(model, inputs, outputs) != TUNECLI_BAD_SIZE) return 2;
    if (!strstr(model_error(model), "axis 0 of input 'x' (rows)")) return 3;
    differs(model, 64, expected);
    memcpy(expected, model_output_data(model, MODEL_OUTPUT_SOME), sizeof expected);
    if (*model_error(model)) return 4;
    for (int i = 0; i < 3; i++) if (model_create_context(&contexts[i], model, 1)) return 5;
    model_destroy(model);
    for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, serve, contexts[i]);
    for (int i = 0; i < 3; i++) if (pthread_join(threads[i], &failed) || failed) return 6;
    return 0;
}
"""


@needs_compiler
def test_contexts_run_side_by_side_and_outlive_their_model(tmp_path):
    compile_program(counted_rows(), TARGET).export_c(tmp_path)
    (tmp_path / "serve.c").write_text(CONTEXTS)
    subprocess.run(["cc", "serve.c", "model.o", "-lpthread", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.run("./a.out", cwd=tmp_path).returncode == 0


@needs_compiler
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64"
)
def test_a_cpu_that_lacks_an_instruction_set_gets_an_error_in_c(tmp_path):
    (target,) = parse_targets(["llvm -mcpu=x86-64-v3"], 1)
    model = compile_program(models.program_of(models.dense(), target), target)
    model.export_c(tmp_path)
    build_example(tmp_path)
    for cpu, fits in (("Haswell", True), ("Nehalem", False), ("Haswell,-fma", False)):
        process, _ = run_example(tmp_path, model, inputs_of(model), ("qemu-x86_64", "-cpu", cpu))
        assert (process.returncode, "this CPU lacks" in process.stderr) == (1 - fits, not fits)


def test_the_check_of_the_cpu_knows_every_feature():
    x86 = [entry.partition(":")[0] for entries in X86_BITS.values() for entry in entries.split()]
    assert {"x86_64": tuple(sorted(x86)), "aarch64": tuple(sorted(ARM_BITS))} == KNOWN_FEATURES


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
    with pytest.raises(UnsupportedError, match="for Det, and C"):
        compiled(models.with_fallbacks).export_c(tmp_path / "out" / "model")
    compiled(models.dense).save(tmp_path / "model.tcm")
    with pytest.raises(UsageError, match="compile its ONNX file again"):
        load(tmp_path / "model.tcm").export_c(tmp_path / "out" / "model")
    assert not (tmp_path / "out").exists()
