"""The rules, on series made to order."""

import math
import random

import pytest

from gradtap.monitor.findings import findings_of
from tests.monitor.common import record

FINE, PARTLY, NAN = {"a": 1.0, "b": 1.0}, {"a": math.nan, "b": 1.0}, {"a": math.nan, "b": math.nan}


def found(records):
    return [(finding.kind, finding.first, finding.last) for finding in findings_of(records)]


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ([(PARTLY, 1)], [("nonfinite", 0, 0)]),
        ([(NAN, 2.0**power) for power in range(32, 16, -1)] + [(FINE, 2**16)], [("overflow", 0, 15)]),
        ([(FINE, 1024), (PARTLY, 1024), (PARTLY, 1024), (FINE, 512)], [("overflow", 1, 2)]),
        ([(FINE, 1024), (NAN, 2048), (FINE, 1024)], [("overflow", 1, 1)]),
        ([(FINE, 1024), (NAN, 1024), (FINE, 512)], [("nonfinite", 1, 1)]),
        ([(FINE, 2**16)] + [(PARTLY, 2**power) for power in range(16, 7, -1)], [("nonfinite", 1, 9)]),
        ([(NAN, 4), (NAN, 2), (NAN, 1)], [("nonfinite", 0, 2)]),
        ([(PARTLY, 128)] * 5, [("nonfinite", 0, 4)]),
    ],
    ids=["unscaled", "search", "hysteresis", "growth", "bad-batch", "futile", "from-the-start", "fixed-scale"],
)
def test_overflow_or_real(series, expected):
    assert found(record(step, norms, loss_scale=scale) for step, (norms, scale) in enumerate(series)) == expected


@pytest.mark.parametrize("shape", [lambda step: 1, lambda step: step + 1, lambda step: 0.98**step])
def test_noise_warm_up_and_decay_are_no_spikes(shape):
    noise = random.Random(0).lognormvariate
    assert found(record(step, {"a": shape(step) * noise(0, 0.4), "b": noise(-9, 0.7)}) for step in range(500)) == []


def test_a_spike_in_a_small_parameter_is_found_though_the_total_hides_it():
    (spike,) = findings_of(record(step, {"a": 1.0, "b": 0.05 if step == 20 else 0.001}) for step in range(30))
    assert str(spike) == "Spike at step 20: the norm of b reached 50 times its recent median."


def test_a_spike_of_several_steps_is_one_and_hides_no_later_one():
    heights = {20: 8.0, 21: 90.0, 22: 9.0, 40: 7.0}
    first, second = findings_of(record(step, {"a": heights.get(step, 1.0), "b": 0.001}) for step in range(50))
    assert str(first).startswith("Spike at steps 20 to 22: the total norm reached 90,") and first.names == ["a"]
    assert second.first == 40


def test_idle_parameters_are_flagged_once_they_stay_so():
    def zero(step):
        return ("lora_A",) * (step < 2) + ("asleep",) * (5 <= step < 20) + ("dead",) * (step >= 30)

    asleep, dead = findings_of(record(step, FINE, zero=zero(step)) for step in range(45))
    assert (asleep.names, asleep.when, asleep.recovered) == (["asleep"], "steps 5 to 19", {"asleep"})
    assert (dead.names, dead.when, dead.recovered) == (["dead"], "steps 30 to 44", set())


def test_a_short_run_still_names_what_never_had_a_gradient():
    assert found(record(step, FINE, absent=("c",), zero=("d",) * (step < 2)) for step in range(4)) == [("absent", 0, 3)]
