"""Export networks of several families to ONNX, to try tunecli on more than its benchmarks.

    pip install torch transformers onnx onnxscript
    python examples/export_models.py FOLDER [NAME ...]

Each model gets `NAME.EXPORTER.onnx` and sample inputs in `NAME.EXPORTER.npz`. `minilm`, `resnet50`,
`distilgpt2` and `whisper` download published weights; the others are built with seeded ones.
"""

import argparse
import shutil
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
import numpy as np
import torch
import transformers
from torch import nn

Inputs = dict[str, torch.Tensor]
Network = tuple[nn.Module, Inputs]
TORCHSCRIPT, DYNAMO = "torchscript", "dynamo"


class FirstOutput(nn.Module):
    """A transformers model that takes its inputs by position and returns one tensor."""

    def __init__(self, model: nn.Module, names: list[str], **fixed: torch.Tensor) -> None:
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[0]


class UNet(nn.Module):
    """A segmentation network with dilated and transposed convolutions, for odd image sizes."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([self.block(3, 24), self.block(24, 48)])
        self.middle = nn.Sequential(self.block(48, 96, dilation=2), self.block(96, 96, dilation=4))
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(96, 48, 3, stride=2), nn.ConvTranspose2d(48, 24, 2, stride=2)]
        )
        self.up = nn.ModuleList([self.block(96, 48), self.block(48, 24)])
        self.classify = nn.Conv2d(24, 21, 1)

    @staticmethod
    def block(inputs: int, outputs: int, dilation: int = 1) -> nn.Module:
        layers: list[nn.Module] = []
        for channels in (inputs, outputs):
            convolution = nn.Conv2d(channels, outputs, 3, padding=dilation, dilation=dilation)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for grow, block, skip in zip(self.grow, self.up, reversed(skips), strict=True):
            x = grow(x)
            missing = (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2])
            x = block(torch.cat([nn.functional.pad(x, missing), skip], dim=1))
        return self.classify(x)


def wrap(model: nn.Module, **inputs: torch.Tensor) -> Network:
    return FirstOutput(model, list(inputs)), inputs


def seeded_classifier(model: nn.Module) -> Network:
    """An image model whose activations keep their size, as a trained one's do."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        elif isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.8, 1.2)
            nn.init.normal_(module.bias, std=0.1)
    return wrap(model, pixel_values=torch.randn(1, 3, 224, 224))


def resnet50() -> Network:
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return wrap(model, pixel_values=torch.randn(1, 3, 224, 224))


def distilgpt2() -> Network:
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False)
    mask = (torch.arange(128) < 100).long()[None]
    return wrap(model, input_ids=torch.randint(50257, (1, 128)), attention_mask=mask)


def llama() -> Network:
    config = transformers.LlamaConfig(
        vocab_size=4000,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_key_value_heads=2,
        use_cache=False,
    )
    # With no padding, the attention mask is a constant causal one.
    mask = torch.ones(1, 512, dtype=torch.int64)
    model = FirstOutput(transformers.LlamaForCausalLM(config), ["input_ids"], attention_mask=mask)
    return model, {"input_ids": torch.randint(4000, (1, 512))}


def whisper() -> Network:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny")
    return wrap(model.encoder, input_features=torch.randn(1, 80, 3000))


def wav2vec2() -> Network:
    config = transformers.Wav2Vec2Config(
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=4,
        conv_dim=(256,) * 7,
        attn_implementation="eager",
    )
    return wrap(transformers.Wav2Vec2Model(config), input_values=torch.randn(1, 48000))


def unet() -> Network:
    return UNet(), {"image": torch.randn(1, 3, 143, 191)}


def convnext() -> Network:
    config = transformers.ConvNextConfig(
        hidden_sizes=[48, 96, 192, 384], depths=[2, 2, 6, 2], layer_scale_init_value=0.5
    )
    return seeded_classifier(transformers.ConvNextForImageClassification(config))


def regnet() -> Network:
    config = transformers.RegNetConfig(
        hidden_sizes=[48, 104, 208, 440], depths=[1, 3, 6, 6], groups_width=8, num_labels=1000
    )
    return seeded_classifier(transformers.RegNetForImageClassification(config))


def efficientnet() -> Network:
    config = transformers.EfficientNetConfig(
        width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, num_labels=1000
    )
    return seeded_classifier(transformers.EfficientNetForImageClassification(config))


NETWORKS: dict[str, tuple[Callable[[], Network], tuple[str, ...]]] = {
    "unet": (unet, (TORCHSCRIPT, DYNAMO)),
    "llama": (llama, (TORCHSCRIPT, DYNAMO)),
    "wav2vec2": (wav2vec2, (TORCHSCRIPT, DYNAMO)),
    "resnet50": (resnet50, (TORCHSCRIPT,)),
    "convnext": (convnext, (TORCHSCRIPT,)),
    "regnet": (regnet, (TORCHSCRIPT,)),
    "efficientnet": (efficientnet, (TORCHSCRIPT,)),
    "whisper": (whisper, (TORCHSCRIPT, DYNAMO)),
    "distilgpt2": (distilgpt2, (TORCHSCRIPT, DYNAMO)),
}


def export(name: str, folder: Path) -> None:
    build, exporters = NETWORKS[name]
    torch.manual_seed(0)
    model, inputs = build()
    for exporter in exporters:
        path = folder / f"{name}.{exporter}.onnx"
        with torch.no_grad():
            torch.onnx.export(
                model.eval(),
                tuple(inputs.values()),
                path,
                input_names=list(inputs),
                output_names=["output"],
                dynamo=exporter == DYNAMO,
                opset_version=20 if exporter == DYNAMO else 17,
                verbose=False,
            )
        np.savez(path.with_suffix(".npz"), **{key: value.numpy() for key, value in inputs.items()})
        print(path, flush=True)


def download_minilm(folder: Path) -> None:
    """The published file, whose shapes are symbolic: batch_size=1, sequence_length=128."""
    path = folder / "minilm.published.onnx"
    published = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shutil.copyfile(published, path)
    tokens = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    np.savez(
        path.with_suffix(".npz"),
        input_ids=tokens,
        attention_mask=(np.arange(128) < 100).astype(np.int64)[None],
        token_type_ids=np.zeros_like(tokens),
    )
    print(path, flush=True)


def main() -> None:
    names = ["minilm", *NETWORKS]
    parser = argparse.ArgumentParser(description="Export sample networks to ONNX.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no network is named {', '.join(sorted(unknown))}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or names:
        if name == "minilm":
            download_minilm(arguments.folder)
        else:
            export(name, arguments.folder)


if __name__ == "__main__":
    main()
