"""Three ordinary programs on ONNX Runtime, which know nothing of tunecli. `programs.py` times them.

    echo 0 64 | python examples/benchmarks/program.py embed sentence-transformers/all-MiniLM-L6-v2

Each line of standard input is a range of sentences from Python's manual. For each, it prints the
seconds that the library took, and the results, as JSON. With `--unchanged FILE` it prints only the
share of the results that equal those in the file, which is a score for `tunecli tune --score`.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

Work = Callable[[list[str]], Callable[[], list[Any]]]
"""It prepares some sentences, and gives the call that is timed."""


def sentences() -> list[str]:
    prose = " ".join(" ".join(topics.values()).replace('"', "").split())
    found = re.findall(r"(?<=[.] )[A-Z][\w,\u2019\- ]{25,220}[a-z]{3}[.](?= [A-Z])", prose)
    distinct = sorted(set(found))
    random.Random(0).shuffle(distinct)
    return distinct


def embed(model: str) -> Work:
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(model, backend="onnx")
    return lambda texts: lambda: encoder.encode(texts, batch_size=16)


def transcribe(model: str) -> Work:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(model)
    whisper = ORTModelForSpeechSeq2Seq.from_pretrained(model, use_merged=True)

    def tokens(audio: np.ndarray) -> list[int]:
        features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
        return whisper.generate(features, language="en", max_new_tokens=96)[0].tolist()

    def prepare(texts: list[str]) -> Callable[[], list[Any]]:
        clips = list(map(spoken, texts))
        return lambda: list(map(tokens, clips))

    return prepare


def spoken(text: str) -> np.ndarray:
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["flite", "-voice", "slt", "-t", text, "-o", file.name], check=True)
        with wave.open(file.name) as audio:
            return np.frombuffer(audio.readframes(audio.getnframes()), np.int16) / np.float32(32768)


def translate(model: str) -> Work:
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    t5 = ORTModelForSeq2SeqLM.from_pretrained(model, use_merged=True)
    # optimum divides the model's width by its heads, which is not the size of Flan-T5's heads.
    t5.decoder.embed_size_per_head = t5.config.d_kv

    def tokens(text: str) -> list[int]:
        prompt = tokenizer(f"translate English to German: {text}", return_tensors="pt")
        return t5.generate(**prompt, max_new_tokens=48)[0].tolist()

    return lambda texts: lambda: list(map(tokens, texts))


def main() -> None:
    programs = {program.__name__: program for program in (embed, transcribe, translate)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", choices=programs)
    parser.add_argument("model", help="a folder, or a repository on Hugging Face")
    parser.add_argument("--unchanged", type=Path, metavar="FILE", help="an earlier run's output")
    options = parser.parse_args()
    prepare, texts = programs[options.program](options.model), sentences()
    if options.unchanged:
        earlier = json.loads(options.unchanged.read_text())
        results = prepare(texts[slice(*earlier["range"])])()
        print(np.mean([new == old for new, old in zip(results, earlier["results"], strict=True)]))
        return
    for line in sys.stdin:
        start, end = map(int, line.split())
        work = prepare(texts[start:end])
        started = time.perf_counter()
        results = work()
        answer = {"range": (start, end), "seconds": time.perf_counter() - started}
        print(json.dumps({**answer, "results": results}, default=np.ndarray.tolist), flush=True)


if __name__ == "__main__":
    main()
