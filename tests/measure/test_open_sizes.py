import math
import threading
from contextlib import closing

from tunecli.measure.connect import open_measurer
from tunecli.measure.open_sizes import at_other_sizes, typical_sizes
from tunecli.measure.protocol import Candidate, MeasureOptions
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.matmul import Matmul
from tunecli.sizes import Symbol

PLUGIN = """
from tunecli.ir.types import Type
from tunecli.plugin import Template, register

@register
class Rows(Template):
    name = "rows"
    open_sizes = True

    def supports(self, task, target):
        return task.kind == "matmul"

    def knobs(self, task, target):
        return {"fault": ["none", "typical_only", "never_empty", "reads_on"]}

    def emit(self, k, task, config, target):
        x, weight, y = (k.operands[name] for name in ("x", "weight", "y"))
        rows = {
            "typical_only": k.minimum(k.size(task.m), task.typical.m),
            "never_empty": k.maximum(k.size(task.m), 1),
        }.get(config["fault"], task.m)
        with k.parallel(rows) as row, k.loop(task.n) as column:
            total = k.variable(0, Type("float32"))
            with k.loop(task.k) as at:
                product = k.load(x + (row * task.k + at)) * k.load(weight + (at * task.n + column))
                total.set(total.get() + product)
            k.store(y + (row * task.n + column), total.get())
            if config["fault"] == "reads_on":
                k.emit(Type("float32"), f"load volatile float, {(x + (row + 1) * task.k).typed}")
"""


def checked(task):
    return [tuple(typical_sizes(other).values()) for other in at_other_sizes(task)]


def test_the_other_sizes_lie_in_the_range_and_can_be_called():
    assert checked(Matmul(4, 8, 8)) == []
    assert checked(Matmul(Symbol("m", typical=16).size, 8, 8)) == [(7,), (0,), (1,), (17,)]
    assert checked(Matmul(Symbol("m", 2, 16, 16).size, 8, 8)) == [(7,), (2,)]
    assert checked(Conv(1, (Axis(Symbol("w", typical=32).size, 5),), 4, 4)) == [(7,), (33,)]


def test_a_kernel_that_is_right_only_at_the_timed_size_fails(tmp_path):
    (tmp_path / "rows.py").write_text(PLUGIN)
    options = MeasureOptions(plugins=(str(tmp_path / "rows.py"),))
    task = Matmul(Symbol("m", typical=16).size, 8, 4)
    candidates = [
        Candidate(task, {"template": "rows", "version": 1, "fault": fault})
        for fault in ("none", "typical_only", "never_empty", "reads_on")
    ]
    with closing(open_measurer("llvm", 1, options, threading.Event())) as measurer:
        right, short, never_empty, reads_on = measurer.measure(candidates, math.inf)
    assert right.status == "ok" and right.times_s, right.error
    assert short.status == "wrong_answer" and short.error.message.startswith("at m=17: ")
    assert never_empty.error.signal and reads_on.error.signal
