"""The thread pool, written in the kernel IR over pthreads.

    int64 tunecli_pool_start(void *pool, int64 threads)    the threads that it could start
    void  tunecli_pool_run(void *pool, Step *steps, int64 count, int64 repeats, int64 *times)
    void  tunecli_pool_stop(void *pool)

`pool` is `pool_bytes(threads)` zeroed bytes, aligned to 128. A step is two addresses: a kernel and
its arguments. The caller is thread 0, and every thread walks the whole table, so the only cost
between two kernels is one barrier. `times` is null, or has each step's nanoseconds added to it.

A kernel starts by asking for a team, which is the first so many threads. The others skip it and
its barriers, and wait at the next kernel that wants them. A kernel that asks for none has them all.

A compiled model's kernels are run by later releases, so the words of a member that they read never
change.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tunecli.ir.builder import Builder, Exit
from tunecli.ir.module import Module
from tunecli.ir.types import INDEX, INT32
from tunecli.ir.values import Pointer, Scalar, Value
from tunecli.targets.cpu.float_mode import float_mode
from tunecli.targets.cpu.kernel import VOTE_BITS, Member
from tunecli.targets.target import CpuTarget

START, RUN, STOP = "tunecli_pool_start", "tunecli_pool_run", "tunecli_pool_stop"
_CLAIM, _JOIN = "tunecli_pool_claim", "tunecli_pool_join"
_WORK, _WORKER = "tunecli_pool_work", "tunecli_pool_worker"

# Offsets in 8-byte words. What different threads write lies a line apart; a line is 128 bytes
# because neighbouring 64-byte lines are fetched in pairs.
_LINE = 16
_JOB, _STEPS, _COUNT, _REPEATS, _TIMED, _STOPPING, _SLEEPERS = range(7)
_THREADS, _GROWN, _MUTEX, _CONDITION, _MEMBERS = (line * _LINE for line in range(1, 6))
_POOL, _TURN, _GROWTHS, _VISITED, _HANDLE = range(len(Member), len(Member) + 5)
_TAKEN, _ARRIVED, _RELEASED, _MEMBER_WORDS = (line * _LINE for line in range(1, 5))
"""The last member of a team holds its barrier, so teams of different sizes never share one."""

# A barrier's word counts the arrivals in its lowest bits, then the votes, and then its uses.
_GENERATION = 1 << 3 * VOTE_BITS
_MOST_ON_ONE_LINE = 4
"""So few threads are released sooner through the line that they arrive on."""

_LINUX_MONOTONIC, _MACOS_UPTIME_RAW = 1, 8
_IDLE_SPIN_NS = 500_000
_SPINS_BEFORE_YIELD = 256
_RANGES_VISITED = 8


def pool_bytes(threads: int) -> int:
    return 8 * (_MEMBERS + threads * _MEMBER_WORDS)


def nanoseconds(k: Builder, target: CpuTarget) -> Value:
    """A monotonic clock. On macOS, CLOCK_MONOTONIC counts only whole microseconds."""
    clock = _MACOS_UPTIME_RAW if "apple" in target.triple else _LINUX_MONOTONIC
    time = k.local("int64", 2)
    k.call("clock_gettime", INT32, k.constant(clock, INT32), time)
    return k.load(time) * 1_000_000_000 + k.load(time + 1)


class _Code(Builder):
    """A builder with atomics, the clock, and the instructions that differ between chips."""

    def __init__(self, target: CpuTarget) -> None:
        super().__init__()
        self._arm = target.architecture == "aarch64"
        self.target = target

    def words(self, name: str) -> Pointer:
        return Pointer(self, "int64", name)

    def integer(self, name: str) -> Value:
        return Value(self, INDEX, name)

    def atomic_load(self, word: Pointer) -> Value:
        return self.emit(INDEX, f"load atomic i64, {word.typed} seq_cst, align 8")

    def atomic_store(self, word: Pointer, value: Value) -> None:
        self.statement(f"store atomic {value.typed}, {word.typed} release, align 8")

    def atomic_add(self, word: Pointer, amount: Scalar) -> Value:
        """Returns the value before."""
        added = self.coerce(amount, INDEX)
        return self.emit(INDEX, f"atomicrmw add {word.typed}, {added.typed} seq_cst")

    def now(self) -> Value:
        return nanoseconds(self, self.target)

    @contextmanager
    def spin(self) -> Iterator[Exit]:
        """A waiting loop. It soon starts to yield, in case the awaited thread needs this core."""
        spins = self.variable(0)
        with self.forever() as loop:
            yield loop
            if self._arm:
                self.call("llvm.aarch64.hint", None, self.constant(1, INT32))
            else:
                self.call("llvm.x86.sse2.pause", None)
            spins.set(spins.get() + 1)
            with self.when(spins.get() > _SPINS_BEFORE_YIELD):
                self.call("sched_yield", INT32)

    @contextmanager
    def locked(self, pool: Pointer) -> Iterator[None]:
        self.call("pthread_mutex_lock", INT32, pool + _MUTEX)
        yield
        self.call("pthread_mutex_unlock", INT32, pool + _MUTEX)

    def announce_job(self, pool: Pointer) -> None:
        self.atomic_add(pool + _JOB, 1)
        with self.when(self.atomic_load(pool + _SLEEPERS) > 0), self.locked(pool):
            self.call("pthread_cond_broadcast", INT32, pool + _CONDITION)


def _member(pool: Pointer, thread: Value | int) -> Pointer:
    return pool + _MEMBERS + thread * _MEMBER_WORDS


def _claim(k: _Code, module: Module) -> None:
    """The calling thread's next item of a parallel loop, or -1 once all threads are done."""
    member, count = k.words("%member"), k.integer("%count")
    pool, thread = k.load_pointer(member + _POOL, "int64"), k.load(member + Member.THREAD)
    threads, turn = k.load(member + Member.TEAM), k.load(member + _TURN)
    item = k.variable(-1)
    with k.forever() as search:
        visited = k.load(member + _VISITED)
        search.leave_if(visited.eq(k.minimum(threads, _RANGES_VISITED)))
        owner = (thread + visited) % threads
        begin, end = count * owner // threads, count * (owner + 1) // threads
        with k.when(begin < end):
            # One word counts the items taken from the front, by the owner, and from the back.
            word = _member(pool, owner) + _TAKEN + turn
            taken = k.atomic_add(word, k.select(visited.eq(0), 1, 1 << 32))
            front, back = begin + (taken & 0xFFFFFFFF), end - 1 - (taken >> 32)
            item.set(k.select(front <= back, k.select(visited.eq(0), front, back), -1))
        search.leave_if(item.get() >= 0)
        k.store(member + _VISITED, visited + 1)
    with k.when(item.get() < 0):
        # Loops use two words in turn, so nobody is looking at the one that is cleared here.
        k.store(member + _TAKEN + (turn ^ 1), 0)
        k.store(member + _VISITED, 0)
        k.store(member + _TURN, turn ^ 1)
        _barrier(k, member, _member(pool, threads - 1), threads)
    module.add(_CLAIM, f"internal i64 @{_CLAIM}(ptr %member, i64 %count) nounwind", k, item.get())


def _barrier(k: _Code, member: Pointer, holder: Pointer, threads: Value) -> None:
    """Wait for the team, and learn the sum of its votes.

    Threads spin on another word than the one that they add to, so an arrival does not have to take
    its line back from all who wait.
    """
    arrived = holder + _ARRIVED
    released = k.select(threads > _MOST_ON_ONE_LINE, holder + _RELEASED, arrived + 1)
    own = (k.load(member + Member.VOTES) << VOTE_BITS) + 1
    total = k.atomic_add(arrived, own) + own
    following = (total & -_GENERATION) + _GENERATION
    with k.when((total & ((1 << VOTE_BITS) - 1)).eq(threads)):
        k.atomic_store(arrived, following)
        k.atomic_store(released, total + _GENERATION)
    with k.spin() as wait:
        seen = k.atomic_load(released)
        wait.leave_if((seen & -_GENERATION).eq(following))
    k.store(member + Member.TALLY, (seen - following) >> VOTE_BITS)
    k.store(member + Member.VOTES, 0)


def _join(k: _Code, module: Module) -> None:
    """Form the next kernel's team, of at most `wanted` threads. 1 if this thread is in it."""
    member, wanted = k.words("%member"), k.integer("%wanted")
    pool, thread = k.load_pointer(member + _POOL, "int64"), k.load(member + Member.THREAD)
    before = k.load(member + Member.TEAM)
    team = k.maximum(k.minimum(wanted, k.load(pool + _THREADS)), 1)
    k.store(member + Member.TEAM, team)
    with k.when(team > before):
        # Those who come back have run ahead. Thread 0 is in every team, and tells them when it has
        # caught up, and whose turn it is of the two words that count the items taken.
        growth = k.load(member + _GROWTHS) + 1
        k.store(member + _GROWTHS, growth)
        with k.when(thread.eq(0)):
            with k.loop(before, team) as returning:
                k.store(_member(pool, returning) + _TAKEN, k.vector([0, 0], "int64"))
            k.atomic_store(pool + _GROWN, growth * 2 + k.load(member + _TURN))
        with k.when(thread < team):
            with k.spin() as wait:
                grown = k.atomic_load(pool + _GROWN)
                wait.leave_if(grown >> 1 >= growth)
            k.store(member + _TURN, grown & 1)
    header = f"internal i64 @{_JOIN}(ptr %member, i64 %wanted) nounwind"
    module.add(_JOIN, header, k, k.cast(thread < team, "int64"))


def _work(k: _Code, module: Module) -> None:
    """One thread's walk through the current job."""
    member, times = k.words("%member"), k.words("%times")
    pool = k.load_pointer(member + _POOL, "int64")
    steps, count = k.load_pointer(pool + _STEPS, "int64"), k.load(pool + _COUNT)
    timed, last = k.address(times).ne(0), k.variable(0)
    with k.when(timed):
        last.set(k.now())

    def wait_for_everyone() -> None:
        k.call(_JOIN, INDEX, member, k.load(pool + _THREADS))
        k.call(_CLAIM, INDEX, member, k.constant(0))

    k.store(member + Member.TEAM, k.load(pool + _THREADS))
    with (
        float_mode(k, k.target, flush=True),
        k.loop(k.load(pool + _REPEATS)) as repeat,
        k.loop(count) as step,
    ):
        kernel, arguments = (k.load_pointer(steps + (step * 2 + word), "uint8") for word in (0, 1))
        k.call(kernel, None, arguments, member)
        with k.when(timed):
            now = k.now()
            spent = times + (repeat * count + step)
            k.store(spent, k.load(spent) + (now - last.get()))
            last.set(now)
        with k.when(k.load(pool + _TIMED).ne(0)):
            # Were the caller descheduled here, the others would do the next step off the clock.
            wait_for_everyone()
    # After this barrier no thread is inside a kernel, so the caller may unload it.
    wait_for_everyone()
    module.add(_WORK, f"internal void @{_WORK}(ptr %member, ptr %times) nounwind noinline", k)


def _worker(k: _Code, module: Module) -> None:
    member = k.words("%member")
    pool, done = k.load_pointer(member + _POOL, "int64"), k.variable(0)
    with k.forever() as life:
        idle_since = k.now()
        with k.spin() as wait:
            wait.leave_if(k.atomic_load(pool + _JOB).ne(done.get()))
            with k.when(k.now() - idle_since > _IDLE_SPIN_NS), k.locked(pool):
                k.atomic_add(pool + _SLEEPERS, 1)
                with k.forever() as sleep:
                    sleep.leave_if(k.atomic_load(pool + _JOB).ne(done.get()))
                    k.call("pthread_cond_wait", INT32, pool + _CONDITION, pool + _MUTEX)
                k.atomic_add(pool + _SLEEPERS, -1)
        done.set(done.get() + 1)
        life.leave_if(k.load(pool + _STOPPING).ne(0))
        k.call(_WORK, None, member, k.words("null"))
    module.add(_WORKER, f"internal i64 @{_WORKER}(ptr %member) nounwind", k, k.constant(0))


def _start(k: _Code, module: Module) -> None:
    pool, null, started = k.words("%pool"), k.words("null"), k.variable(0)
    k.call("pthread_mutex_init", INT32, pool + _MUTEX, null)
    k.call("pthread_cond_init", INT32, pool + _CONDITION, null)
    with k.loop(k.integer("%threads")):
        thread = started.get()
        member = _member(pool, thread)
        k.store_pointer(member + Member.CLAIM, k.words(f"@{_CLAIM}"))
        k.store_pointer(member + Member.JOIN, k.words(f"@{_JOIN}"))
        k.store(member + Member.THREAD, thread)
        k.store_pointer(member + _POOL, pool)
        error = k.variable(0, INT32)
        with k.when(thread > 0):
            worker = k.words(f"@{_WORKER}")
            error.set(k.call("pthread_create", INT32, member + _HANDLE, null, worker, member))
        started.set(k.select(error.get().eq(0), thread + 1, thread))
    k.store(pool + _THREADS, started.get())
    module.add(START, f"i64 @{START}(ptr %pool, i64 %threads) nounwind", k, started.get())


def _run(k: _Code, module: Module) -> None:
    pool = k.words("%pool")
    k.store_pointer(pool + _STEPS, k.words("%steps"))
    k.store(pool + _COUNT, k.integer("%count"))
    k.store(pool + _REPEATS, k.integer("%repeats"))
    k.store(pool + _TIMED, k.address(k.words("%times")))
    k.announce_job(pool)
    k.call(_WORK, None, _member(pool, 0), k.words("%times"))
    parameters = "ptr %pool, ptr %steps, i64 %count, i64 %repeats, ptr %times"
    module.add(RUN, f"void @{RUN}({parameters}) nounwind", k)


def _stop(k: _Code, module: Module) -> None:
    pool = k.words("%pool")
    k.store(pool + _STOPPING, 1)
    k.announce_job(pool)
    with k.loop(1, k.load(pool + _THREADS)) as thread:
        k.call("pthread_join", INT32, k.load(_member(pool, thread) + _HANDLE), k.words("null"))
    module.add(STOP, f"void @{STOP}(ptr %pool) nounwind", k)


def pool_module(target: CpuTarget) -> str:
    module = Module()
    for function in (_claim, _join, _work, _worker, _start, _run, _stop):
        function(_Code(target), module)
    return module.text
