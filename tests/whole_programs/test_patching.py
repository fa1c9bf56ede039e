"""What libraries ask of a session, under `patch_onnxruntime` and under the swap of the module."""

import subprocess

import pytest

ASKED = """
import sys, tunecli
from onnxruntime import InferenceSession
version = ort.__version__
{patch}
import onnxruntime as ort
import onnxruntime.transformers
from onnxruntime import SessionIOBinding
assert ort.__version__ == version

class Wrapper(ort.InferenceSession):
    def __init__(self, path):
        super().__init__(path, providers=[("CPUExecutionProvider", dict(device_id=1))])
        self.tasks, self.model = self.model.tasks, "mine"

ort.set_seed(1)
session = Wrapper("small.onnx")
assert session._providers == ["CPUExecutionProvider"] and session._provider_options
assert len({{*session.get_inputs(), *session._inputs_meta}}) == 1
(expected,) = session.run(None, X, ort.RunOptions())
binding = ort.IOBinding(session)
assert isinstance(binding, ort.IOBinding)
binding.bind_cpu_input("x0", X["x0"])
binding.bind_output("x1")
session.run_with_iobinding(binding)
assert len(binding.get_outputs_as_ortvaluevector()) == 1
assert np.array_equal(binding.get_outputs()[0].numpy(), expected)
assert np.allclose(session._sess.run(["x1"], X, None)[0], expected, atol=1e-5)
ort.InferenceSession("small.onnx", providers=["CPUExecutionProvider"], provider_options=[])
try:
    session.run(None, dict())
except ValueError:
    print("served")
"""


@pytest.mark.parametrize(
    "patch",
    [
        "tunecli.patch_onnxruntime()\nassert InferenceSession is ort.InferenceSession",
        "sys.modules['onnxruntime'] = tunecli",
    ],
    ids=["patched", "swapped"],
)
def test_a_library_finds_what_it_asks_for(program, patch):
    code = ASKED.format(patch=patch)
    result = subprocess.run(program(code), capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("served\n", "")
