"""A decoder's samples, made from plain text."""

import codecs
import gc
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from tunecli.errors import InputError, UsageError
from tunecli.graph.loading.inputs.flags import Dims
from tunecli.targets.parse import parse_target
from tunecli.workloads.resolve import load_program
from tunecli.workloads.samples.decoder import Decoder
from tunecli.workloads.samples.sources import Sample, Samples

StrPath: TypeAlias = str | os.PathLike[str]

_TOKENIZER = "tokenizer.json"
FEWEST_CONTEXTS, MOST_CONTEXTS = 12, 32
_SHORTEST, _LONGEST = 64, 512
"""The tokens in a context. A short text is cut finer, so that there are enough to compare."""
_PROMPT, _GENERATED = 256, 256
"""The request that kernels are tuned for."""
_MOST_BYTES = 64 << 20
_PIECE = 16 * _LONGEST
"""In characters. Of a long text, only `MOST_CONTEXTS` such pieces are tokenised."""
_LEAST_USED_SHARE, _PADDED_MULTIPLE = 0.95, 8
"""A model may have more logits than there are tokens, to make their number round."""


@dataclass(frozen=True)
class Text(Samples):
    """Each sample is one context as a prompt. The shapes are those of generating from one."""

    decoder: Decoder = field(kw_only=True)


def find_tokenizer(model: str | bytes, named: StrPath | None) -> Path | None:
    """A folder stands for the `tokenizer.json` in it."""
    if named is not None:
        return Path(named, _TOKENIZER) if os.path.isdir(named) else Path(named)
    if isinstance(model, bytes):
        raise UsageError("a model in memory has no tokenizer beside it; name one with `tokenizer=`")
    folder = Path(os.path.abspath(model)).parent
    return next(filter(Path.is_file, (folder / _TOKENIZER, folder.parent / _TOKENIZER)), None)


def text_files(
    model: str | bytes, text: StrPath | None, tokenizer: StrPath | None
) -> tuple[Any, ...]:
    """Those that `read_text` reads."""
    return () if text is None else (text, find_tokenizer(model, tokenizer))


def read_text(
    model: str | bytes, text: StrPath, named_tokenizer: StrPath | None, dims: Dims
) -> Text:
    """The contexts keep to the ranges in `dims`. A fixed size is for the build alone."""
    ranges = {name: size for name, size in dims.items() if not isinstance(size, int)}
    decoder = Decoder.of(load_program(model, None, ranges, parse_target("llvm"), open_axes=True))
    # The importer's objects form cycles, which would keep the weights for a long time yet.
    gc.collect()
    path, tokenizer_path = Path(text), find_tokenizer(model, named_tokenizer)
    if tokenizer_path is None:
        raise UsageError(
            f"--text needs the model's tokenizer, and there is no {_TOKENIZER} beside {model!s} or "
            "in the folder above; name one with --tokenizer"
        )
    tokenizer = read_tokenizer(tokenizer_path)
    _check_vocabulary(tokenizer, tokenizer_path, decoder.vocabulary)
    longest = min(decoder.positions, _LONGEST)
    contexts = _contexts(_characters(path), tokenizer, longest, path)
    if (largest := max(map(max, contexts))) >= decoder.vocabulary:
        raise InputError(
            f"{path} holds the token {tokenizer.id_to_token(largest)!r}, which the model lacks; "
            "take it out of the text, or name the model's own tokenizer with --tokenizer"
        )
    prompt = decoder.prompt(np.zeros((1, min(_PROMPT, longest)), np.int64))
    shapes = (
        {name: array.shape for name, array in prompt.items()},
        decoder.token_shapes(longest - 1),
    )
    digest = xxhash.xxh3_64_hexdigest(np.array(contexts, "<i8").tobytes())
    return Text(
        context_samples(decoder, contexts), shapes, digest, (1, _GENERATED), decoder=decoder
    )


def context_samples(decoder: Decoder, contexts: Sequence[Sequence[int]]) -> tuple[Sample, ...]:
    return tuple(
        Sample(f"context {number}", decoder.prompt(np.array([ids])))
        for number, ids in enumerate(contexts, 1)
    )


def _characters(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES)
    except OSError as error:
        raise UsageError(
            f"cannot read --text {path}: {error.strerror}; give a file of plain text"
        ) from error
    try:
        # This decoder passes over a last character that the limit has cut in two.
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(content)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(
            f"{path} is not UTF-8 text: it may be UTF-16, Latin-1 or compressed; save it as UTF-8"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_tokenizer(path: Path) -> Any:
    import tokenizers

    try:
        settings = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
        tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
        # Version 1 has this step, and transformers 4 holds its users to version 0.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises plain exceptions.
        cause = getattr(error, "strerror", None) or "it is no tokenizer.json"
        raise UsageError(
            f"cannot read the tokenizer {path}: {cause}; give --tokenizer the file that "
            "transformers' save_pretrained writes under that name"
        ) from error


def _check_vocabulary(tokenizer: Any, path: Path, logits: int) -> None:
    own, size = tokenizer.get_vocab_size(False), tokenizer.get_vocab_size(True)
    padded = logits % _PADDED_MULTIPLE == 0 and size >= _LEAST_USED_SHARE * logits
    if own > logits or (size < logits and not padded):
        raise UsageError(
            f"the tokenizer {path} has a vocabulary of {size:,} tokens, and the model has one of "
            f"{logits:,}; name the model's own with --tokenizer"
        )


def _contexts(text: str, tokenizer: Any, longest: int, path: Path) -> list[tuple[int, ...]]:
    """Runs of tokens of one length from all over the text, which neither overlap nor repeat."""
    pieces = [text]
    if len(text) > MOST_CONTEXTS * _PIECE:
        starts = np.linspace(0, len(text) - _PIECE, MOST_CONTEXTS, dtype=int)
        pieces = [text[start : start + _PIECE] for start in starts]
    ids = [
        token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False).ids
    ]
    opening = _opening(tokenizer, text[:_PIECE])
    shortest = min(_SHORTEST, longest)
    length = min(max(len(ids) // MOST_CONTEXTS, shortest), longest) - len(opening)
    count = min(len(ids) // length, MOST_CONTEXTS)
    starts = np.arange(count) * (len(ids) // max(count, 1))
    contexts = list(dict.fromkeys((*opening, *ids[start : start + length]) for start in starts))
    if count < FEWEST_CONTEXTS:
        raise InputError(
            f"{path} is too short to keep some of it aside: it has {len(ids):,} tokens, and --text "
            f"needs {FEWEST_CONTEXTS * length:,}; give about {MOST_CONTEXTS * longest:,} or more"
        )
    if len(contexts) < FEWEST_CONTEXTS:
        raise InputError(f"{path} repeats itself, so none of it can be kept aside; give more text")
    return contexts


def _opening(tokenizer: Any, text: str) -> list[int]:
    """The tokens that the tokenizer puts before every text."""
    whole, plain = (tokenizer.encode(text, add_special_tokens=added).ids for added in (True, False))
    return list(whole[: whole.index(plain[0])]) if plain else []
