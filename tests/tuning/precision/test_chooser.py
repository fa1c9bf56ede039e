"""The search, on made-up models whose layers' errors and times are known."""

import itertools
import math
import time

import numpy as np
import pytest
from msgspec import structs

from tunecli.records.precision import (
    ComparedVariant,
    LayerList,
    PrecisionState,
    Sensitivity,
    Variant,
    VariantTimes,
)
from tunecli.tuning.precision.chooser import Chooser


class MadeUp:
    """Errors add as the given power, where the chooser takes them to add as squares."""

    def __init__(self, layers=8, seed=0, power=2.0, unseen=1.0):
        rng = np.random.default_rng(seed)
        self.names = [f"layer{at}" for at in range(layers)]
        self.errors, self.savings_s = {}, {}
        for name in self.names:
            error, time_s = 0.005 * rng.lognormal(0, 1), rng.uniform(1, 3)
            self.errors |= {(name, "int8"): error, (name, "int16"): error / 30}
            self.savings_s |= {(name, "int8"): 0.7 * time_s, (name, "int16"): 0.4 * time_s}
        self.float32_s, self.power, self.unseen = 3.0 * layers, power, unseen
        self.events, self.luck = [], lambda formats: 1.0
        self.state = PrecisionState()
        formats = dict.fromkeys(self.names, ("int16", "int8"))
        self.state.add(
            LayerList(formats=formats, calibration={}, samples=8, held_out=4, samples_digest="")
        )

    def error(self, formats):
        return sum(self.errors[pair] ** self.power for pair in formats.items()) ** (1 / self.power)

    def saving_s(self, formats):
        return sum(self.savings_s[pair] for pair in formats.items())

    def times_s(self, formats):
        return (self.float32_s - self.saving_s(formats),) * 7

    def measure(self, formats):
        return self.record(
            Variant(
                formats=formats,
                error=self.error(formats),
                held_out_error=self.unseen * self.error(formats),
                times_s=tuple(self.luck(formats) * one for one in self.times_s(formats)),
                float32_times_s=self.times_s({}),
            )
        )

    def compare(self, variants, by_layer, seconds=0.0):
        timed = tuple(
            ComparedVariant(
                formats,
                self.times_s(formats),
                {pair[0]: self.savings_s[pair] for pair in formats.items() if by_layer},
            )
            for formats in variants
        )
        float32_times_s = self.times_s({})
        self.record(
            VariantTimes(variants=timed, float32_times_s=float32_times_s, final=not by_layer)
        )

    def probe(self, name, layers, samples):
        error = self.error(dict.fromkeys(layers, name))
        return self.record(Sensitivity(layers=tuple(layers), format=name, error=error))

    def record(self, event):
        self.events.append(event)
        self.state.add(event)
        return event

    def choose(self, max_error, seconds=1e6):
        Chooser(self.state, self, max_error, time.monotonic() + seconds).search()
        return self.state.fastest_within(max_error)

    def best_saving_s(self, max_error):
        mixes = itertools.product(("int16", "int8"), repeat=len(self.names))
        choices = (dict(zip(self.names, mix, strict=True)) for mix in mixes)
        return max(self.saving_s(one) for one in choices if self.error(one) <= max_error)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("power", [1.0, 2.0, 3.0])
def test_the_choice_is_within_the_error_and_near_the_best_there_is(seed, power):
    model = MadeUp(seed=seed, power=power)
    chosen = model.choose(0.012)
    assert model.error(chosen) <= 0.012
    assert model.saving_s(chosen) >= 0.92 * model.best_saving_s(0.012)
    assert len(model.state.variants) <= 12


def test_a_guilty_layer_is_spared_and_so_is_one_that_gets_slower():
    model = MadeUp()
    model.errors["layer2", "int8"] = 0.5
    model.savings_s |= {("layer5", "int8"): -0.1, ("layer5", "int16"): -0.1}
    chosen = model.choose(0.1)
    assert chosen == {**dict.fromkeys({*model.names} - {"layer5"}, "int8"), "layer2": "int16"}


def test_a_layer_that_overflows_is_never_lowered():
    model = MadeUp()
    model.errors["layer2", "int8"] = model.errors["layer2", "int16"] = math.inf
    assert model.choose(0.1) == dict.fromkeys({*model.names} - {"layer2"}, "int8")


def test_the_samples_kept_aside_can_reject_a_choice():
    model = MadeUp(unseen=1.6)
    assert 0.005 < 1.6 * model.error(model.choose(0.012)) <= 0.012


def test_a_lucky_first_timing_does_not_decide():
    steady, lucky = MadeUp(), MadeUp()
    lucky.luck = lambda formats: 1.0 if "int8" in formats.values() else 0.5
    assert lucky.choose(0.012) == steady.choose(0.012)


def test_nothing_is_lowered_for_no_error_or_for_no_gain():
    assert MadeUp().choose(0.0) == {}
    slower = MadeUp()
    slower.savings_s = dict.fromkeys(slower.savings_s, -0.1)
    assert slower.choose(1.0) == {}
    assert slower.state.summary(1.0).layers == {"float32": 8}


def test_without_time_layers_are_probed_in_groups_and_the_error_still_holds():
    model = MadeUp(layers=60)
    chosen = model.choose(0.03, seconds=0)
    assert len(model.state.sensitivities) <= 6
    assert "int8" in chosen.values() and model.error(chosen) <= 0.03


def test_a_search_that_is_cut_anywhere_goes_on_without_measuring_anything_twice():
    whole = MadeUp()
    chosen = whole.choose(0.012)
    for cut in range(len(whole.events)):
        resumed = MadeUp()
        for event in whole.events[:cut]:
            resumed.record(event)
        assert resumed.choose(0.012) == chosen
        assert resumed.events == whole.events


def test_a_gain_that_noise_hides_is_timed_for_longer():
    class Noisy(MadeUp):
        steady = False

        def times_s(self, formats):
            swings = (1,) * 7 if self.steady or not formats else (0.3, 0.4, 0.5, 1, 2.5, 3, 4)
            return tuple(np.multiply(super().times_s(formats), swings).tolist())

        def compare(self, variants, by_layer, seconds=0.0):
            self.steady = seconds > 0
            super().compare(variants, by_layer)

    model = Noisy()
    Chooser(model.state, model, 0.01, time.monotonic() + 1000).search()
    assert model.steady and "int8" in model.state.fastest_within(0.01).values()


def test_a_decoders_variants_are_ranked_by_their_layers_savings():
    model = MadeUp()
    model.state.add(structs.replace(model.state.layers, contexts=((1, 2),)))
    chosen, model.luck = model.choose(1.0), lambda formats: 0.1
    lucky = model.measure({**chosen, "layer0": "int16"})
    assert lucky.speedup > model.state.variant(chosen).speedup
    assert model.state.fastest_within(1.0) == chosen == dict.fromkeys(model.names, "int8")
