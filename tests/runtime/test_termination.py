import os
import signal
import threading

import numpy as np
import pytest
from onnx import parser

import tunecli

BODIES = {"native": "Mul(v, one)", "fallback": "Mul(v, determinant)"}


def counting_loop(kind):
    determinant = "m = Reshape(v, square) d = Det(m) z = Sub(d, d) determinant = Add(z, one)"
    return parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 19]>
        g (int64 trips, float[1] x) => (float[1] y)
        <bool go = {{1}}, float[1] one = {{1}}, int64[2] square = {{1, 1}}> {{
          y = Loop(trips, go, x) <body = b (int64 i, bool c, float[1] v) => (bool e, float[1] w) {{
            e = Identity(c)
            {determinant if kind == "fallback" else ""}
            u = {BODIES[kind]}
            w = Add(u, one)
          }}>
        }}""")


def feed(trips):
    return {"trips": np.array(trips), "x": np.zeros(1, np.float32)}


@pytest.mark.parametrize("kind", BODIES)
def test_an_endless_loop_is_ended_by_terminate_and_by_ctrl_c(kind):
    session, options = tunecli.InferenceSession(counting_loop(kind)), tunecli.RunOptions()
    assert bool(session.model.fallback_ops) == (kind == "fallback")
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(tunecli.TunecliError, match="terminate"):
        session.run(None, feed(1 << 62), options)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            session.run(None, feed(1 << 62))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert session.run(None, feed(5))[0] == 5


def test_a_loop_that_pauses_on_every_trip_gives_the_same_answer(monkeypatch):
    monkeypatch.setattr("tunecli.runtime.frame.POLL_S", 1e-9)
    assert tunecli.InferenceSession(counting_loop("native")).run(None, feed(1000))[0] == 1000
