"""Generate text with a decoder that has `past_key_values.*` inputs and `present.*` outputs.

    pip install transformers
    python examples/generate.py smollm2/model.onnx smollm2 "Once upon a time"

export_decoder.py writes such a folder. The loop is the one that ONNX Runtime's users have: it runs
unchanged on a session of either. Because the presents go back as they came, tunecli appends to them
in place.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

import tunecli

DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(bfloat16)": ml_dtypes.bfloat16,
}


def greedy_tokens(session: Any, prompt: Sequence[int]) -> Iterator[int]:
    """The likeliest token at each step, without end. The first costs the whole prompt."""
    inputs = {one.name: one for one in session.get_inputs()}
    cache = {
        name: np.zeros((1, one.shape[1], 0, one.shape[3]), DTYPES[one.type])
        for name, one in inputs.items()
        if name.startswith("past_key_values.")
    }
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
    new, length = list(prompt), 0
    while True:
        length += len(new)
        step = {
            "input_ids": np.array([new], np.int64),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(length - len(new), length, dtype=np.int64)[None],
        }
        feed = {name: value for name, value in step.items() if name in inputs}
        logits, *present = session.run(wanted, feed | cache)
        cache = dict(zip(cache, present, strict=True))
        new = [int(logits[0, -1].argmax())]
        yield new[0]


def main() -> None:
    from transformers import AutoTokenizer, TextStreamer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="an .onnx or .tcm file")
    parser.add_argument("tokenizer", help="its tokenizer's folder, or its name on Hugging Face")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    prompt = tokenizer.encode(options.prompt)
    if not prompt or options.tokens < 1:
        parser.error("give a prompt, and ask for at least one token")
    session = tunecli.InferenceSession(options.model)

    printer = TextStreamer(tokenizer, skip_special_tokens=True)
    printer.put(np.array(prompt))
    times = [time.perf_counter()]
    for token in itertools.islice(greedy_tokens(session, prompt), options.tokens):
        times.append(time.perf_counter())
        if token == tokenizer.eos_token_id:
            break
        printer.put(np.array([token]))
    printer.end()
    first, *others = np.diff(times) * 1e3
    rest = f", then {np.median(others):.1f} ms a token" if others else ""
    print(f"{first:.0f} ms for the prompt{rest}", file=sys.stderr)


if __name__ == "__main__":
    main()
