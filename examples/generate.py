"""Generate text with a decoder that has `past_key_values.*` inputs and `present.*` outputs.

    pip install 'tokenizers>=1'
    python examples/generate.py smollm2/model.onnx smollm2/tokenizer.json "Once upon a time"

export_decoder.py writes both files. The loop is the one that ONNX Runtime's users have: it runs
unchanged on a session of either.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import tunecli


def greedy_tokens(session: Any, prompt: Sequence[int]) -> Iterator[int]:
    """The likeliest token at each step, without end. The first costs the whole prompt."""
    inputs = {one.name: one for one in session.get_inputs()}
    cache = {
        name: np.zeros(
            (1, one.shape[1], 0, one.shape[3]), np.float16 if "16" in one.type else np.float32
        )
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
    from tokenizers import DecodeStream, Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="an .onnx or .tcm file")
    parser.add_argument("tokenizer", help="its tokenizer.json")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--stop", default="<|endoftext|>", help="the token that ends a text")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(options.tokenizer).compile()
    prompt = list(tokenizer.encode(options.prompt).ids)
    if not prompt or options.tokens < 1:
        parser.error("give a prompt, and ask for at least one token")
    session = tunecli.InferenceSession(options.model)

    print(options.prompt, end="", flush=True)
    stream, times = DecodeStream(tokenizer, prompt), [time.perf_counter()]
    for token in itertools.islice(greedy_tokens(session, prompt), options.tokens):
        times.append(time.perf_counter())
        if (text := stream.step(token)) == options.stop:
            break
        print(text or "", end="", flush=True)
    first, *others = np.diff(times) * 1e3
    rest = f", then {np.median(others):.1f} ms a token" if others else ""
    print(f"\n\n{first:.0f} ms for the prompt{rest}", file=sys.stderr)


if __name__ == "__main__":
    main()
