"""Networks with seeded weights, so that the first command needs no download."""

from collections.abc import Callable

from tunecli.errors import UsageError
from tunecli.suggestions import suggestion
from tunecli.workloads.seeded_network import Network


def _resnet18() -> Network:
    """As an exporter writes it for inference, with batch norm already in the weights."""
    network = Network("resnet18")

    def conv(name: str, x: str, inputs: int, outputs: int, size: int, stride: int) -> str:
        deviation = (inputs * size * size) ** -0.5
        weight = network.weight(f"{name}.weight", (outputs, inputs, size, size), deviation)
        bias = network.weight(f"{name}.bias", (outputs,), 0.1)
        return network.node(
            "Conv", name, x, weight, bias, strides=[stride] * 2, pads=[size // 2] * 4
        )

    x = network.node(
        "Relu", "relu", conv("conv1", network.input("x", (1, 3, 224, 224)), 3, 64, 7, 2)
    )
    x = network.node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            stride = width // channels
            y = network.node(
                "Relu", f"{block}.relu1", conv(f"{block}.conv1", x, channels, width, 3, stride)
            )
            y = conv(f"{block}.conv2", y, width, width, 3, 1)
            if stride > 1:
                x = conv(f"{block}.downsample", x, channels, width, 1, stride)
            x = network.node("Relu", f"{block}.relu2", network.node("Add", f"{block}.add", y, x))
            channels = width
    x = network.node("Flatten", "flatten", network.node("GlobalAveragePool", "avgpool", x))
    weight = network.weight("fc.weight", (1000, channels), channels**-0.5)
    y = network.node("Gemm", "y", x, weight, network.weight("fc.bias", (1000,), 0.1), transB=1)
    network.output(y, (1, 1000))
    return network


_NETWORKS: dict[str, Callable[[], Network]] = {"resnet18": _resnet18}
BUILTIN_NAMES = tuple(_NETWORKS)


def builtin_network(name: str) -> Network:
    if build := _NETWORKS.get(name.strip().lower()):
        return build()
    raise UsageError(
        f"There is no built-in network {name!r}.{suggestion(name, BUILTIN_NAMES)} "
        f"The built-in ones are: {', '.join(BUILTIN_NAMES)}."
    )
