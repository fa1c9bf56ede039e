"""The bench for a decoder on text: the error is that of whole contexts, and the time a token's."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import structs

from tunecli.comparison.latency import Feed, wall_time
from tunecli.errors import ModelError
from tunecli.graph.precision.calibration import Calibration
from tunecli.ops.formats import BLOCK_FORMATS, CACHE_FORMATS
from tunecli.ops.task import Array, numpy_type
from tunecli.records.precision import LayerList
from tunecli.runtime.model import Model
from tunecli.tuning.precision.bench import Bench, Job, run_sample
from tunecli.tuning.precision.choice import calibrate
from tunecli.tuning.precision.divergence import logits_of
from tunecli.tuning.precision.division import Division
from tunecli.tuning.precision.error import Outputs
from tunecli.workloads.samples.decoder import IDS, MERGED
from tunecli.workloads.samples.sources import Sample
from tunecli.workloads.samples.text import FEWEST_CONTEXTS

_FLOAT32_SHARE = 0.12
"""Of the stage's time, for running every context once as the model is given."""
_MOST_SCORED = 1 << 27
"""Logits, whose probabilities are kept. Beyond that only every few positions are scored."""
_PROBED_TOKENS, _TIMED_PAST = 256, 1024


class DecoderBench(Bench):
    def __init__(self, job: Job) -> None:
        assert job.decoder is not None
        if MERGED in job.decoder.inputs:
            raise ModelError(
                f"--max-kl measures prompts, and this decoder's {MERGED} runs other layers for its "
                "tokens; export it as one graph that takes an empty cache, or leave out --max-kl"
            )
        self._decoder = job.decoder
        self._length = job.samples[0].feed[IDS].shape[1]
        super().__init__(job)

    @cached_property
    def _calibration(self) -> Calibration:
        return calibrate(self._layers, self._rounding, self._compile, covariances=True)

    def _stored_calibration(self) -> dict[str, Any]:
        """None, as `compile` measures it again on the contexts."""
        return {}

    def _divided_samples(self) -> Division:
        contexts = self._job.samples
        if earlier := self._job.earlier:
            count = earlier.rounding + earlier.samples + earlier.held_out
        else:
            context_s = self._sample_s(self._prefix(contexts[0])) * self._length / self._probed
            affordable = min(_FLOAT32_SHARE * self._job.seconds / context_s, len(contexts))
            count = max(int(affordable), FEWEST_CONTEXTS)
        # Each part is spread over the whole text.
        spread = [contexts[at * len(contexts) // count] for at in range(count)]
        rounding, measured = spread[::2], spread[1::2]
        chosen_on = [sample for at, sample in enumerate(measured) if at % 3 != 1]
        return Division(rounding, chosen_on, measured[1::3], [])

    def _allowed(self) -> tuple[str, ...]:
        """A token's time goes to reading weights and the cache, which these make smallest."""
        return self._job.allowed or (*BLOCK_FORMATS, *CACHE_FORMATS)

    def _layers_run(self, sample: Sample) -> set[str]:
        return super()._layers_run(self._prefix(sample, 2))

    def _list_layers(self) -> LayerList:
        probe = self._prefix(self._samples[0])
        ids, logits = probe.feed[IDS][0], logits_of(run_sample(self._float32, probe))[0]
        if len(logits) != len(ids):
            raise ModelError(
                "--max-kl needs the logits of every position, and this decoder gives the last; "
                "export it with all of them, and later compile it with --last-logits"
            )
        logits = logits[:-1].astype(np.float32) - logits[:-1].max(1, keepdims=True)
        losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]]
        return structs.replace(
            super()._list_layers(),
            sizes=(),
            contexts=tuple(tuple(sample.feed[IDS][0].tolist()) for sample in self._rounding),
            probe_s=round(self._sample_s(probe), 6),
            guesses=bool(losses.mean() > 0.9 * math.log(self._decoder.vocabulary)),
        )

    def _shortened(self, sample: Sample) -> Sample:
        prefix = self._prefix(sample)
        if prefix.name not in self._references:
            self._references[prefix.name] = self._reference(prefix)
        return prefix

    def _logits(self, outputs: Outputs) -> Array:
        contexts = len(self._samples) + len(self._held_out)
        stride = math.ceil(contexts * self._length * self._decoder.vocabulary / _MOST_SCORED)
        return logits_of(outputs)[0, ::-stride]

    def _timed_feeds(self, model: Model) -> list[Feed]:
        """One token after a past that this model returned, and so appends to in place."""
        decoder, token = self._decoder, self._job.samples[0].feed[IDS][:, :1]
        past = min(decoder.positions, _TIMED_PAST) - 2
        shapes = decoder.token_shapes(past)
        blank = {
            present: np.zeros(shapes[name], numpy_type(decoder.inputs[name][1]))
            for name, present in decoder.presents.items()
        }
        outputs = run_sample(model, Sample("a token", decoder.following(token, past, blank)))
        return [decoder.following(token, past + 1, outputs)]

    @property
    def _probed(self) -> int:
        return min(self._length, _PROBED_TOKENS)

    def _prefix(self, sample: Sample, tokens: int = _PROBED_TOKENS) -> Sample:
        feed = self._decoder.prompt(sample.feed[IDS][:, :tokens])
        return Sample(f"the start of {sample.name}", feed)

    def _sample_s(self, sample: Sample) -> float:
        return min(wall_time(run_sample, self._float32, sample) for _ in range(2))
