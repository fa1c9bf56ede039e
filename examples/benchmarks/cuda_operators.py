"""Tuned CUDA kernels beside cuBLAS and cuDNN, through PyTorch. It needs a GPU.

Both sides replay a CUDA graph of many launches on warm operands, in turn, and both sum in float32
with TF32 off. Convolutions are channels-last. On the fused shapes tunecli runs one task, where
PyTorch runs its layer with the bias and then a ReLU.
"""

import argparse
import statistics
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from cuda_graphs import graph_sampler, new_log, start
from torch.nn import functional

import tunecli
from tunecli.measure import cuda
from tunecli.measure.buffers import GuardedBuffer
from tunecli.measure.timing import time_in_turn
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import Matmul
from tunecli.schedules.backend import backend_for
from tunecli.schedules.render import packers_for
from tunecli.targets.cuda.devices import matching_gpus
from tunecli.workloads.operator_spec import parse_spec

PLAIN = (
    "matmul:m=4096,k=4096,n=4096",
    "matmul:m=4096,k=4096,n=4096,dtype=float16",
    "conv2d:n=32,h=28,w=28,ci=128,co=128,k=3,pad=1,dtype=float16",
)
FUSED = (
    "matmul:m=128,k=384,n=1536",
    "matmul:m=197,k=768,n=3072,dtype=float16",
    "matmul:m=1,k=2048,n=1000",
    "matmul:m=1,k=8192,n=8192,dtype=float16",
    "conv2d:h=56,w=56,ci=64,co=64,k=3,pad=1",
    "conv2d:h=7,w=7,ci=512,co=512,k=3,pad=1,dtype=float16",
    "conv2d:h=112,w=112,ci=32,co=32,k=3,pad=1,groups=32",
)
LAUNCHES = 50
# cuDNN may choose Winograd or an FFT, which round more than a direct sum does.
TOLERANCE = 1e-2


def pytorch_call(task, inputs, device):
    """A function that computes the task, with a result in the task's layout."""
    x, weight, *bias = (torch.from_numpy(inputs[one.name]).to(device) for one in task.inputs)
    finish = torch.relu_ if bias else lambda y: y
    if isinstance(task, Matmul):
        weight = weight.T.contiguous()
        return lambda: finish(functional.linear(x, weight, *bias))
    x, weight = x.permute(0, 3, 1, 2), weight.contiguous(memory_format=torch.channels_last)
    axis = task.axes[0]
    window = {"stride": axis.stride, "padding": axis.pad_before, "groups": task.groups}
    return lambda: finish(functional.conv2d(x, weight, *bias, **window)).permute(0, 2, 3, 1)


def compare(spec, target, device, options):
    task = parse_spec(spec).task
    log, budget = new_log(options.logs, task.name), options.time_budget
    summary = tunecli.tune(spec, output=log, target="cuda", time_budget=budget, library=False)
    config = summary.tasks[0].config
    if spec in FUSED:
        task = replace(task, epilogue=Epilogue(bias=True, activation="relu"))
    inputs = task.sample_inputs(np.random.default_rng(0))
    packers = packers_for(task, config, target)
    packed = inputs | {name: pack(inputs[name]) for name, pack in packers.items()}
    buffers = {name: GuardedBuffer.holding(values) for name, values in packed.items()}
    buffers["y"] = GuardedBuffer(task.outputs[0].shape, task.dtype, writable=True)
    binary = backend_for(target).build(task, config)
    call = pytorch_call(task, inputs, "cuda")
    with closing(device.bind(binary, task, buffers, weight_bytes=0)) as kernel:
        kernel.run()
        expected = call().float().cpu().numpy()
        if not np.abs(buffers["y"].array - expected).max() <= TOLERANCE * np.abs(expected).max():
            sys.exit(f"{spec}: the output differs from PyTorch's")
        samples = time_in_turn(
            [kernel.sample, graph_sampler(call, LAUNCHES, busy=True)], duration_s=1
        )
    ours, peer = map(statistics.median, samples)
    figures = (
        f"{ours * 1e6:.1f} | {peer * 1e6:.1f} | {task.flops / ours / 1e12:.1f} | {peer / ours:.2f}"
    )
    print(f"| {task.name} | {config['template']} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--time-budget", type=float, default=20, help="seconds for each operator")
    options, target = start(parser)
    print("| Task | Template | tunecli, µs | PyTorch, µs | TFLOP/s | Speed-up |")
    print("|---|---|---|---|---|---|")
    device = cuda.CudaDevice(target, matching_gpus(target)[0])
    for spec in PLAIN + FUSED:
        compare(spec, target, device, options)


if __name__ == "__main__":
    main()
