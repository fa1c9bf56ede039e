"""Timing PyTorch inside a CUDA graph, and what the GPU benchmarks share besides."""

import sys
from pathlib import Path

import torch

from tunecli.errors import TunecliError
from tunecli.targets.cuda.devices import detect_target, matching_gpus


def start(parser):
    """The options and the target. PyTorch is set to the same GPU, and to sums in float32."""
    parser.add_argument(
        "--logs", type=Path, default=Path("gpu-logs"), help="the folder that keeps every trial"
    )
    options = parser.parse_args()
    try:
        target = detect_target()
    except TunecliError as error:
        sys.exit(str(error))
    if not torch.cuda.is_available():
        sys.exit("this PyTorch cannot use the GPU; install a CUDA build of it")
    torch.cuda.set_device(matching_gpus(target)[0])
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    options.logs.mkdir(parents=True, exist_ok=True)
    print(f"{target.device}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}\n")
    return options, target


def new_log(folder, name):
    """An earlier run's log is kept."""
    paths = (folder / f"{name}-{number}.jsonl" for number in range(1, sys.maxsize))
    return next(path for path in paths if not path.exists())


def graph_sampler(call, launches=1, busy=False):
    """A function that gives the seconds of one call, from a replay between two events.

    If `busy`, the GPU is kept at work while the host submits the graph that is timed.
    """
    # Algorithms are chosen, and workspaces made, outside the capture and on another stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(launches):
            call()

    def sample():
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if busy:
            graph.replay()
        begin.record()
        graph.replay()
        end.record()
        end.synchronize()
        return begin.elapsed_time(end) / 1e3 / launches

    return sample
