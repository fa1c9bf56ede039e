"""Export a Hugging Face language model with its cache, for generate.py and the decoding benchmark.

    pip install torch transformers onnx onnxscript
    python examples/export_decoder.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2/

The folder gets `model.onnx` and the tokenizer. The inputs and outputs have the names that
Optimum gives them, so its exports serve as well.
"""

import argparse
from pathlib import Path

import torch
import transformers


class WithFlatCache(torch.nn.Module):
    """Takes and returns each layer's keys and values as plain tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        result = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        present = [one for layer in cache.layers for one in (layer.keys, layer.values)]
        return result.logits, *present


def export(model: torch.nn.Module, path: Path) -> None:
    ids = torch.ones((2, 3), dtype=torch.int64)
    decoder = WithFlatCache(model).eval()
    _, *past = decoder(torch.ones((2, 5), dtype=torch.int64), None, None)
    mask, positions = torch.ones((2, 8), dtype=torch.int64), torch.arange(5, 8).repeat(2, 1)
    names = [f"{layer}.{kind}" for layer in range(len(past) // 2) for kind in ("key", "value")]
    new, old = "sequence_length", "past_sequence_length"
    inputs = {
        "input_ids": {1: new},
        "attention_mask": {1: f"{old} + {new}"},
        "position_ids": {1: new},
        **{f"past_key_values.{name}": {2: old} for name in names},
    }
    outputs = {"logits": {1: new}, **{f"present.{name}": {2: f"{old} + {new}"} for name in names}}
    torch.onnx.export(
        decoder,
        (ids, mask, positions, *past),
        path,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes={name: {0: "batch_size", **axes} for name, axes in (inputs | outputs).items()},
        opset_version=18,
        dynamo=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    with torch.no_grad():
        export(model, options.folder / "model.onnx")
    transformers.AutoTokenizer.from_pretrained(options.model).save_pretrained(options.folder)


if __name__ == "__main__":
    main()
