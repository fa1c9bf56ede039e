"""The emulator's native checks of memory, and its asynchronous copies.

Each function takes the state and some int64 words, and returns one.
"""

import inspect
from collections.abc import Callable

from tunecli.ir.builder import Builder
from tunecli.ir.gpu.launch import WARP
from tunecli.ir.gpu.state import (
    COPIES_PER_THREAD,
    COPY_WORDS,
    QUEUE_WORDS,
    TRACE_WORDS,
    Fault,
    Field,
    State,
)
from tunecli.ir.module import Module
from tunecli.ir.types import INDEX
from tunecli.ir.values import Index, Pointer, Value

PARTY_BITS = 12
"""A stamp is a clock reading above a party: a warp's number above a lane's."""
LANE_BITS = 6
WHOLE_WARP = WARP
"""The lane in the stamps of fragments, whose real lanes a kernel may not rely on."""

_BEGUN, _FINISHED, _GROUPS, _RING = 0, 1, 2, 4


def fail(state: State, condition: Value, fault: Index, address: Index, detail: Index = 0) -> None:
    """Keep the first fault."""
    with state.k.when(condition), state.k.when(state[Field.FAULT].eq(0)):
        state[Field.FAULT] = int(fault) if isinstance(fault, int) else fault
        state[Field.FAULT_THREAD] = state[Field.THREAD]
        state[Field.FAULT_ADDRESS] = address
        state[Field.FAULT_DETAIL] = detail


def global_access(
    state: State, address: Value, size: Value, align: Value, write: Value, site: Value
) -> Value:
    k = state.k
    fault = k.variable(Fault.READ_OUTSIDE.value + write)
    with k.loop(state[Field.REGION_COUNT]) as region:
        start, end, writable = (
            k.load(state.pointer(Field.REGIONS) + (region * 3 + at)) for at in range(3)
        )
        with k.when((start <= address) & (address + size <= end) & fault.get().ne(0)):
            fault.set(k.select(write > writable, Fault.WRITE_TO_INPUT.value, 0))
    fail(state, fault.get().ne(0), fault.get(), address, size)
    fail(state, (address & (align - 1)).ne(0), Fault.MISALIGNED, address, align)
    return k.select(state[Field.FAULT].eq(0), address, state[Field.SINK])


def shared_access(
    state: State, address: Value, size: Value, align: Value, write: Value, site: Value
) -> Value:
    return shared_access_by(state, state[Field.THREAD] % WARP, address, size, align, write, site)


def shared_access_by(
    state: State, lane: Value, address: Value, size: Value, align: Value, write: Value, site: Value
) -> Value:
    offset = address - state[Field.SHARED]
    outside = (offset < 0) | (offset + size > state[Field.SHARED_BYTES])
    fail(state, outside, Fault.READ_OUTSIDE.value + write, address, size)
    fail(state, (offset & (align - 1)).ne(0), Fault.MISALIGNED, address, align)
    _stamp(state, address, size, write, lane)
    _trace(state, address, size, site)
    return state.k.select(state[Field.FAULT].eq(0), address, state[Field.SINK])


def start_copy(
    state: State, destination: Value, source: Value, size: Value, wanted: Value, site: Value
) -> None:
    """A copy may land at any time until it is awaited: the bytes are spoilt now, and set then."""
    k = state.k
    with k.when(wanted.ne(0)):
        global_access(state, source, size, size, k.constant(0), site)
    spoilt = k.pointer(shared_access(state, destination, size, size, k.constant(1), site), "int32")
    with k.loop(size // 4) as word:
        k.store(spoilt + word, -1)
    queue = _queue(state)
    begun = k.load(queue + _BEGUN)
    full = begun - k.load(queue + _FINISHED) >= COPIES_PER_THREAD
    fail(state, full, Fault.TOO_MANY_COPIES, destination)
    for at, word in enumerate((destination, source * wanted, size, k.load(queue + _GROUPS))):
        k.store(_entry(queue, begun) + at, word)
    k.store(queue + _BEGUN, begun + 1)


def commit_copies(state: State) -> None:
    groups = _queue(state) + _GROUPS
    state.k.store(groups, state.k.load(groups) + 1)


def await_copies(state: State, but: Value) -> None:
    k, queue = state.k, _queue(state)
    with k.forever() as loop:
        finished = k.load(queue + _FINISHED)
        loop.leave_if(finished.eq(k.load(queue + _BEGUN)) | state[Field.FAULT].ne(0))
        destination, source, size, group = (k.load(_entry(queue, finished) + at) for at in range(4))
        loop.leave_if(group >= k.load(queue + _GROUPS) - but)
        _stamp(state, destination, size, k.constant(1), state[Field.THREAD] % WARP)
        with k.loop(size // 4) as word:
            copied = k.load(k.pointer(source, "int32") + word, mask=source.ne(0))
            k.store(k.pointer(destination, "int32") + word, copied)
        k.store(queue + _FINISHED, finished + 1)


FUNCTIONS = (global_access, shared_access, start_copy, commit_copies, await_copies)


def define(module: Module, function: Callable[..., Value | None]) -> str:
    """Add one of the emulator's functions to a module, and return its symbol."""
    k, symbol = Builder(), f"emulator_{function.__name__}"
    _, *names = inspect.signature(function).parameters
    words = [Value(k, INDEX, f"%{name}") for name in names]
    result = function(State(k), *words)
    parameters = ", ".join(["ptr %state", *(word.typed for word in words)])
    header = f'i64 @{symbol}({parameters}) "no-builtins"'
    module.add(symbol, header, k, k.constant(0) if result is None else result)
    return symbol


def _stamp(state: State, address: Value, size: Value, write: Value, lane: Value) -> None:
    """Note an access to shared memory, and fail if no barrier parts it from a conflicting one."""
    k, clock, shift = state.k, state[Field.CLOCK], state[Field.PIECE_SHIFT]
    warp = state[Field.THREAD] // WARP
    party = warp << LANE_BITS | lane
    offset = address - state[Field.SHARED]
    first, last = offset >> shift, (offset + size - 1) >> shift
    with k.when(state[Field.FAULT].eq(0)), k.loop(first, last + 1) as piece:
        written, read = (state.pointer(Field.STAMPS) + (piece * 2 + at) for at in range(2))
        for stamp in (k.load(written), k.load(read) * write):
            when, who = stamp >> PARTY_BITS, stamp & ((1 << PARTY_BITS) - 1)
            unordered = k.select((who >> LANE_BITS).eq(warp), clock, state[Field.BLOCK_CLOCK])
            fail(
                state,
                (when >= unordered) & who.ne(party),
                Fault.READ_RACE.value + write,
                address,
                who,
            )
        k.store(k.select(write.ne(0), written, read), clock << PARTY_BITS | party)


def _trace(state: State, address: Value, size: Value, site: Value) -> None:
    with state.k.when(state[Field.TRACE_ROOM] > 0):
        for at, word in enumerate((state[Field.THREAD], site, address - state[Field.SHARED], size)):
            state.k.store(state.pointer(Field.TRACE) + at, word)
        state[Field.TRACE] += 8 * TRACE_WORDS
        state[Field.TRACE_ROOM] -= 1


def _queue(state: State) -> Pointer:
    return state.pointer(Field.QUEUES) + state[Field.THREAD] * QUEUE_WORDS


def _entry(queue: Pointer, number: Value) -> Pointer:
    return queue + (number % COPIES_PER_THREAD * COPY_WORDS + _RING)
