"""Write inputs for a model into MODEL.samples/, for `--samples` and the precision benchmarks.

    pip install tokenizers scikit-image
    python examples/benchmarks/samples.py minilm.onnx --tokenizer Xenova/all-MiniLM-L6-v2
    python examples/benchmarks/samples.py resnet50.onnx

With a tokenizer the inputs are passages of Python's manual, padded to --tokens. Images are crops
of the photographs that scikit-image ships. Anything else is random, like MODEL.npz if that exists.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx

SHORTEST_PASSAGE = 350
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
Sample = dict[str, np.ndarray]


def passages(repository: str, tokens: int, rng: np.random.Generator) -> Iterator[Sample]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()
    paragraphs = (one for text in topics.values() for one in text.split("\n\n"))
    prose = {" ".join(one.split()) for one in paragraphs if one[:1].isupper()}
    for text in rng.permutation(sorted(one for one in prose if len(one) >= SHORTEST_PASSAGE)):
        encoded = tokenizer.encode(str(text))
        ids = np.array(encoded.ids, np.int64)[np.array(encoded.attention_mask, bool)][:tokens]
        yield {
            "input_ids": np.pad(ids, (0, tokens - len(ids)))[None],
            "attention_mask": (np.arange(tokens) < len(ids)).astype(np.int64)[None],
            "token_type_ids": np.zeros((1, tokens), np.int64),
        }


def photograph(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    from skimage import data, transform

    image = getattr(data, rng.choice(["astronaut", "chelsea", "coffee", "rocket"]))()
    side = int(min(image.shape[:2]) * rng.uniform(0.5, 1))
    top, left = (rng.integers(size - side + 1) for size in image.shape[:2])
    crop = transform.resize(image[top : top + side, left : left + side], (height, width))
    return ((crop - MEAN) / DEVIATION).transpose(2, 0, 1)[None].astype(np.float32)


def another(like: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if like.dtype.kind != "f":
        return rng.permuted(like, axis=-1)
    if like.ndim == 4 and like.shape[:2] == (1, 3):
        return photograph(*like.shape[2:], rng)
    return rng.standard_normal(like.shape).astype(like.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--count", type=int, default=48)
    parser.add_argument("--tokenizer", help="a repository on Hugging Face")
    parser.add_argument("--tokens", type=int, default=128)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    inputs = onnx.load(options.model, load_external_data=False).graph.input
    if options.tokenizer:
        samples = passages(options.tokenizer, options.tokens, rng)
    else:
        stored = options.model.with_suffix(".npz")
        shapes = {one.name: [d.dim_value for d in one.type.tensor_type.shape.dim] for one in inputs}
        like = (
            dict(np.load(stored))
            if stored.exists()
            else {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        )
        samples = (
            {name: another(x, rng) for name, x in like.items()} for _ in range(options.count)
        )
    folder = options.model.with_suffix(".samples")
    folder.mkdir(exist_ok=True)
    for number, sample in zip(range(options.count), samples, strict=False):
        np.savez(folder / f"{number:03}.npz", **{one.name: sample[one.name] for one in inputs})


if __name__ == "__main__":
    main()
