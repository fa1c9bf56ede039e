import llvmlite.binding as llvm
import numpy as np
import pytest

from tunecli.measure.buffers import GuardedBuffer
from tunecli.targets.cpu.cache_code import FLUSH, REWRITE, SWEEP, cache_modules
from tunecli.targets.cpu.compile import compile_assembly, compile_object
from tunecli.targets.cpu.host import host_target
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import Pool, StepTable, pool_object
from tunecli.targets.target import CpuTarget


def test_cache_kernels_change_no_byte():
    target, symbols = host_target(2), [FLUSH, SWEEP, REWRITE]
    library = LoadedCode([compile_object(target, *cache_modules(target))], symbols)
    pool = Pool(pool_object(target), 2)
    for size in (0, 1, 65, 100_003):
        buffer = GuardedBuffer.holding(np.arange(size).astype(np.uint8))
        pool.run(StepTable([(library[one], [buffer.address, size, 0]) for one in symbols]))
        assert buffer.damage("buffer") is None
    pool.close()


@pytest.mark.parametrize(
    ("features", "instruction"), [((), "clflush\t"), (("clflushopt",), "clflushopt")]
)
def test_x86_flushes_with_what_the_cpu_has(features, instruction):
    target = CpuTarget("x86_64-unknown-linux-gnu", "x86-64", ("sse2", *features), 2)
    assert instruction in compile_assembly(target, *cache_modules(target))


def test_the_aarch64_flush_is_valid_ir():
    # llvmlite assembles inline instructions for the host's architecture only.
    flush, *_ = cache_modules(CpuTarget("aarch64-unknown-linux-gnu", "generic", ("neon",), 2))
    module = llvm.parse_assembly(flush)
    module.verify()
    assert "dc civac" in str(module)
