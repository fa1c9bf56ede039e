"""Whole models in float16 on a GPU, beside eager PyTorch and `torch.compile`.

    python examples/benchmarks/cuda_models.py resnet50 minilm decoder

Each side replays a CUDA graph whose tensors are on the GPU, in turn, between two events. ResNet-50
and MiniLM run at batch 1 and 32. The decoder has 1.2 billion parameters and runs one token.
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import cuda_networks
import numpy as np
import torch
from cuda_graphs import graph_sampler, new_log, start
from peers import largest_error

import tunecli
from tunecli.comparison.latency import wall_time
from tunecli.errors import TunecliError
from tunecli.measure.timing import time_in_turn
from tunecli.runtime.cuda import open_executor
from tunecli.runtime.model import Model

MODELS = ("resnet50", "minilm", "decoder")
DEVICE = "cuda"
TOLERANCE = 2e-2
COLUMNS = "Model", "tunecli, ms", "Eager, ms", "torch.compile, ms", "Speed-up", "Error"


def tuned(name, module, inputs, options, folder, axes=None):
    """The executor of a module that is exported and tuned. `axes` are open, and tuned as given."""
    path, log = folder / "model.onnx", new_log(options.logs, name)
    names = {"input_names": list(inputs), "dynamic_axes": axes}
    torch.onnx.export(
        module, tuple(inputs.values()), str(path), opset_version=18, dynamo=False, **names
    )
    common = {"target": "cuda", "library": False}
    # Two sizes keep the axis open, as a cache that is appended to needs.
    dims = axes and {"past": f"{options.past - 1},{options.past}"}
    tunecli.tune(path, output=log, time_budget=options.time_budget, dims=dims, **common)
    model = tunecli.compile(path, records=[log], fallback=False, **common)
    return open_executor(model.artifact)


def compare(name, executor, model, feed, module, inputs, seconds):
    """Prints a row, and gives tunecli's seconds. Speed-up is over the faster PyTorch."""

    def sample():
        with executor.timing_graphs() as times_s:
            model.run(None, feed)
        return sum(times_s)

    # A graph is recorded on the second run.
    for _ in range(2):
        output = model.run(None, feed)[0]
    error = largest_error([np.float32(output)], [module(*inputs).float().cpu().numpy()])
    torch.compiler.reset()
    peers = module, torch.compile(module, fullgraph=True, dynamic=False)
    samplers = [sample, *(graph_sampler(partial(peer, *inputs)) for peer in peers)]
    ours, *theirs = map(statistics.median, time_in_turn(samplers, seconds))
    times = " | ".join(f"{time_s * 1e3:.3f}" for time_s in (ours, *theirs))
    print(f"| {name} | {times} | {min(theirs) / ours:.2f} | {error:.0e} |", flush=True)
    if not error <= TOLERANCE:
        sys.exit(f"{name}: the output differs from PyTorch's")
    return ours


def measure_network(name, batch, options, folder):
    module, x = getattr(cuda_networks, name)(batch)
    module, feed, x = module.half().eval().to(DEVICE), {"x": x.numpy()}, x.to(DEVICE)
    with closing(tuned(f"{name}-batch{batch}", module, {"x": x}, options, folder)) as executor:
        model = Model(executor.artifact, lambda _: executor)
        x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        compare(f"{name}, batch {batch}", executor, model, feed, module, [x], options.seconds)


def measure_decoder(sizes, options, folder):
    with torch.device(DEVICE):
        module = cuda_networks.Decoder(sizes).half().eval()
        token = {"ids": torch.tensor([[7]]), "positions": torch.tensor([[options.past]])}
        shape = 1, sizes.key_heads, options.past - 1, sizes.depth
        past = {f"past{at}": torch.randn(shape).half() for at in range(2 * sizes.layers)}
    axes = {name: {2: "past"} for name in past}
    with closing(tuned("decoder", module, token | past, options, folder, axes)) as executor:
        model = Model(executor.artifact, lambda _: executor)
        feed = {name: value.cpu().numpy() for name, value in (token | past).items()}
        # A past that the model itself returned stays on the GPU.
        feed |= zip(past, model.run(None, feed)[1:], strict=True)
        module.in_place = True
        caches = (np.pad(feed[name], ((0, 0), (0, 0), (0, 1), (0, 0))) for name in past)
        inputs = [*token.values(), *(torch.from_numpy(cache).to(DEVICE) for cache in caches)]
        name = f"decoder, one token after {options.past}"
        time_s = compare(name, executor, model, feed, module, inputs, options.seconds)
        whole_s = statistics.median(wall_time(model.run, None, feed) for _ in range(20))
    read = sum(tensor.nbytes for tensor in (*module.parameters(), *inputs))
    block = torch.zeros(read // 4, device=DEVICE)
    sum_s = min(time_in_turn([graph_sampler(block.sum, busy=True)], 0.2)[0])
    print(f"\nThe token reads {read / time_s / 1e9:.0f} GB/s.")
    print(f"That is {sum_s / time_s:.0%} of the rate of PyTorch's sum over as many bytes.")
    print(f"A whole call from Python takes {whole_s * 1e3:.2f} ms.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--time-budget", type=float, default=90, help="seconds for each row")
    parser.add_argument("--seconds", type=float, default=2, help="of timing, for each row")
    parser.add_argument("--past", type=int, default=512, help="the decoder's earlier tokens")
    options, _ = start(parser)
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        try:
            for name in sorted(set(options.models), key=MODELS.index):
                if name == "decoder":
                    measure_decoder(cuda_networks.DecoderSizes(), options, Path(folder))
                for batch in () if name == "decoder" else (1, 32):
                    measure_network(name, batch, options, Path(folder))
        except TunecliError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
