"""The emulator's native scheduler, which runs the threads of one block."""

from tunecli.ir.gpu.emulator_memory import fail
from tunecli.ir.gpu.launch import WARP
from tunecli.ir.gpu.state import QUEUE_WORDS, Fault, Field, State, Stop
from tunecli.ir.types import INDEX
from tunecli.ir.values import Index, Value


def run_block(state: State, kernel: Value) -> None:
    """Each warp in turn runs all the way to the block's next barrier, and each lane to the warp's.

    No GPU is further from lockstep, so this is the hardest order for a missing barrier to survive.
    """
    k, threads, frames = state.k, state[Field.THREADS], state.pointer(Field.FRAMES)
    with k.loop(threads) as thread:
        k.store(frames + thread, k.call(k.pointer(kernel, "uint8"), INDEX, state.base))
        k.store(state.pointer(Field.QUEUES) + thread * QUEUE_WORDS, k.vector([0] * 4, "int64"))
    with k.forever() as loop:
        state[Field.CLOCK] += 1
        state[Field.BLOCK_CLOCK] = state[Field.CLOCK]
        stop = k.variable(0)
        with k.loop(threads // WARP) as turn, k.when(state[Field.FAULT].eq(0)):
            _run_warp(state, _in_order(state, turn, threads // WARP))
            fail(state, (turn > 0) & state[Field.STOP].ne(stop.get()), Fault.DIVERGENCE, 0)
            stop.set(state[Field.STOP])
        loop.leave_if(_is(stop.get(), Stop.END) | state[Field.FAULT].ne(0))
    with k.loop(threads) as thread:
        k.call("free", None, k.pointer(k.load(frames + thread), "uint8"))


def _run_warp(state: State, warp: Value) -> None:
    k = state.k
    with k.forever() as loop:
        stop = k.variable(0)
        with k.loop(WARP) as turn:
            state[Field.THREAD] = thread = warp * WARP + _in_order(state, turn, WARP)
            frame = k.pointer(k.load(state.pointer(Field.FRAMES) + thread), "uint8")
            k.call("llvm.coro.resume", None, frame)
            fail(state, (turn > 0) & state[Field.STOP].ne(stop.get()), Fault.DIVERGENCE, 0)
            stop.set(state[Field.STOP])
        state[Field.ROUND] += 1
        waits = _is(stop.get(), Stop.END) | _is(stop.get(), Stop.BLOCK_BARRIER)
        loop.leave_if(waits | state[Field.FAULT].ne(0))
        # An exchange does not order memory.
        state[Field.CLOCK] += k.cast(_is(stop.get(), Stop.WARP_BARRIER), "int64")


def _in_order(state: State, turn: Value, count: Index) -> Value:
    return state.k.select(state[Field.BACKWARDS].ne(0), count - 1 - turn, turn)


def _is(stop: Value, kind: Stop) -> Value:
    return (stop % len(Stop)).eq(kind.value)
