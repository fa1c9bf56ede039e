"""A matmul template of which half the configs fail on purpose, each in another way.

    tunecli tune matmul:m=24,k=64,n=48 --plugin examples/plugins/faulty.py \\
        --build-timeout 2 --run-timeout 1 --no-library --verbose

Workers really crash and hang. The run goes on, and ends with a correct kernel.
"""

import os
import signal
import time

from tunecli.plugin import Features, Matmul, Template, Type, apply_epilogue, register

STATUSES = {
    "none": "ok",
    "raises": "invalid_schedule",
    "aborts_llvm": "build_error",
    "killed_building": "build_error",
    "bad_packer": "build_error",
    "missing_symbol": "build_error",
    "hangs_building": "build_timeout",
    "segfaults": "run_error",
    "exits": "run_error",
    "hangs_running": "run_timeout",
    "does_nothing": "wrong_answer",
    "skips_a_row": "wrong_answer",
    "drops_a_term": "wrong_answer",
    "never_zeroes": "wrong_answer",
    "reads_stale_scratch": "wrong_answer",
    "changes_input": "wrong_answer",
    "changes_packed_weight": "wrong_answer",
    "writes_past_output": "wrong_answer",
    "writes_past_scratch": "wrong_answer",
}
"""What a trial's status should be, by its `fault` knob."""

INT32 = Type("int32")


@register
class FaultyMatmul(Template):
    name = "faulty_matmul"
    exclusive = True

    def supports(self, task, target):
        return isinstance(task, Matmul) and task.dtype == "float32"

    def knobs(self, task, target):
        return {"fault": list(STATUSES), "columns": list(range(1, len(STATUSES)))}

    def rejects(self, task, config, target):
        if config["fault"] != "none" and config["columns"] != 1:
            return "one config for each fault is enough"
        return None

    def features(self, task, config, target):
        # The lowest estimate is the default, which has to work.
        return Features(estimate_s=task.flops * (1e-9 if config["fault"] == "none" else 2e-9))

    def packers(self, task, config, target):
        if config["fault"] == "bad_packer":
            return {"weight": lambda weight: weight.reshape(task.k + 1, task.n)}
        return {"weight": transposed}

    def emit(self, k, task, config, target):
        fault = config["fault"]
        misbehave_while_building(k, fault)
        if fault == "does_nothing":
            return
        scratch = k.shared_scratch(16)
        rows = task.m - (fault == "skips_a_row")
        with k.parallel(rows) as row, k.loop(0, task.n, config["columns"]) as first:
            for offset in range(config["columns"]):
                with k.when(first + offset < task.n):
                    emit_element(k, task, fault, scratch, row, first + offset)
        with k.parallel(1):
            misbehave_while_running(k, task, fault, scratch)


def transposed(weight):
    return weight.T.copy()


def emit_element(k, task, fault, scratch, row, column):
    place = row * task.n + column
    total = k.variable(0.0)
    if fault == "never_zeroes":
        total.set(k.load(k.operands["y"] + place))
    elif fault == "reads_stale_scratch":
        total.set(k.load(scratch))
    with k.loop(task.k - (fault == "drops_a_term")) as step:
        x = k.load(k.operands["x"] + (row * task.k + step))
        total.set(k.fma(x, k.load(k.operands["weight"] + (column * task.k + step)), total.get()))
    if task.epilogue.bias:
        total.set(total.get() + k.load(k.operands["bias"] + column))
    residual = k.load(k.operands["residual"] + place) if "residual" in k.operands else None
    k.store(k.operands["y"] + place, apply_epilogue(k, task.epilogue, total.get(), residual))


def misbehave_while_building(k, fault):
    if fault == "raises":
        raise ValueError("this schedule cannot be applied, on purpose")
    if fault == "aborts_llvm":
        # No CPU has a GPU's thread index, and LLVM ends the process when it meets one.
        index = k.call("llvm.nvvm.read.ptx.sreg.tid.x", INT32)
        k.store(k.operands["y"], k.cast(index, "float32"))
    elif fault == "killed_building":
        os.kill(os.getpid(), signal.SIGKILL)  # As the system does when memory runs out.
    elif fault == "hangs_building":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while True:
            time.sleep(1)


def misbehave_while_running(k, task, fault, scratch):
    if fault == "missing_symbol":
        k.call("a_function_that_no_library_has", None)
    elif fault == "segfaults":
        k.store(k.operands["y"] + (1 << 52), 0.0)
    elif fault == "exits":
        k.call("_exit", None, k.constant(3, INT32))
    elif fault == "hangs_running":
        with k.forever():
            k.call("sleep", INT32, k.constant(1, INT32))
    elif fault == "changes_input":
        k.store(k.operands["x"], 7.0)
    elif fault == "changes_packed_weight":
        k.store(k.operands["weight"], 7.0)
    elif fault == "writes_past_output":
        k.store(k.operands["y"] + task.m * task.n, 0.0)
    elif fault == "writes_past_scratch":
        k.store(scratch + 16, 0.0)
