"""The rules, on series made to order."""

import math
import random

import pytest

from gradtap.findings.finding import Finding
from gradtap.logs.judge import Judge, findings_of
from gradtap.logs.record import Largest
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
    assert (asleep.names, asleep.when, set(asleep.ended)) == (["asleep"], "steps 5 to 19", {"asleep"})
    assert (dead.names, dead.when, set(dead.ended)) == (["dead"], "steps 30 to 44", set())


def test_a_short_run_still_names_what_never_had_a_gradient():
    assert found(record(step, FINE, absent=("c",), zero=("d",) * (step < 2)) for step in range(4)) == [("absent", 0, 3)]


def spiking(heights, largest):
    return [record(step, {"a": heights.get(step, 1.0)}, largest=largest.get(step)) for step in range(30)]


@pytest.mark.parametrize(
    ("largest", "words"),
    [
        (Largest(3, 1, 80.0, 0.5), "It came from rank 3, micro-batch 1, with 160 times the norm of the others."),
        (Largest(3, 1, 80.0, 0.0), "It came from rank 3, micro-batch 1, with the others at zero."),
        (Largest(3, 1, 11.0, 10.0), "No one micro-batch stands out: the largest was rank 3, micro-batch 1, with 1.1"),
        (Largest(0, 0, 20.0, math.nan), "rank 0, micro-batch 0, the step's only contribution."),
    ],
)
def test_a_spike_blames_a_micro_batch_only_if_it_stands_out(largest, words):
    (spike,) = findings_of(spiking({20: 20.0}, {20: largest}))
    assert words in str(spike)


def test_a_long_spike_is_blamed_on_the_batch_that_began_it():
    largest = {20: Largest(0, 0, 1.1, 1.0), 21: Largest(3, 1, 9.0, 1.0), 22: Largest(2, 0, 500.0, 90.0)}
    (spike,) = findings_of(spiking({20: 8.0, 21: 9.0, 22: 90.0}, largest))
    assert spike.peak == 22 and "It came from rank 3, micro-batch 1 at step 21" in str(spike)


@pytest.mark.parametrize(
    ("largest", "words"),
    [
        (Largest(2, 5, math.nan, 1.0), "It came first from rank 2, micro-batch 5."),
        (Largest(0, 0, math.nan, math.nan), "No contribution was finite"),
        (Largest(2, 5, 6e4, 1.0), "Every contribution was finite"),
    ],
)
def test_a_nan_names_its_first_micro_batch(largest, words):
    (nan,) = findings_of([record(0, PARTLY, largest=largest), record(1, NAN, largest=Largest(0, 0, math.nan, 1.0))])
    assert words in str(nan)


@pytest.mark.parametrize("scale", [1, 1024])
def test_a_nan_that_spreads_keeps_its_origin(scale):
    (nan,) = findings_of(record(step, norms, loss_scale=scale) for step, norms in enumerate([FINE, PARTLY, NAN, NAN]))
    assert "at steps 1 to 3, in 2 parameters by step 2. It began in 1 of them; in backward order: a." in str(nan)
    assert (nan.kind, nan.names) == ("nonfinite", ["a", "b"]) and "Look at the first one named" in str(nan)


def test_what_a_lower_loss_scale_cured_is_not_counted():
    (nan,) = findings_of(record(step, norms, loss_scale=4 >> step) for step, norms in enumerate([NAN, NAN, PARTLY]))
    assert "in 1 parameter; in backward order: a." in str(nan)


def test_a_spike_has_all_rows_that_rose_at_any_of_its_steps():
    risen = {20: {"big": 900.0, "small": 0.006}, 21: {"big": 700.0, "late": 0.1}}
    usual = {"big": 1.0, "small": 0.001, "late": 0.001, "steady": 0.5}
    (spike,) = findings_of(record(step, usual | risen.get(step, {})) for step in range(30))
    assert spike.names == ["big", "small", "late"]


def routed(step, silent, whole=()):
    norms = [float(at not in silent) for at in range(6)]
    zero = (*whole, *(f"{name}[{at}]" for name in ("up", "down") for at in silent))
    return record(step, FINE, zero=zero, experts={"up": norms, "down": norms})


def test_dead_experts_are_found_and_unrouted_ones_are_not():
    def silent(step):
        return (0,) * (step % 3 > 0) + (2,) * (5 <= step < 17) + (4,) * (step >= 5)

    (dead,) = findings_of(routed(step, silent(step)) for step in range(20))
    assert str(dead).startswith("Dead experts at steps 5 to 19, with no gradient: 2 of 6 (numbers 2, 4) in up, down.")
    assert (dead.kind, dead.ended) == ("expert", {"up[2]": 16, "down[2]": 16})
    assert findings_of(routed(step, (2,)) for step in range(4)) == [], "a short run proves nothing of an expert"


def test_the_experts_of_an_unused_parameter_are_not_named_again():
    (zero,) = findings_of(routed(step, range(6), whole=("up", "down")) for step in range(12))
    assert (zero.kind, zero.names) == ("zero", ["up", "down"])


def test_skips_and_the_audit_are_listed_once_and_not_warned_of_again():
    reasons = {2: "the norm is 9.5", 3: "the norm is 1e+03", 4: "skip_step() was called", 8: "the norm is 7"}
    records = [record(step, FINE, skipped=reasons.get(step, "")) for step in range(9)]
    for one in records[::4]:
        one.findings = (
            Finding("replicas", f"weights differ by {one.step}.5.", ("a",)),
            Finding("replicas", "loss scales differ."),
        )
    assert list(map(str, findings_of(records))) == [
        "Skipped 2 steps, from 2 to 3: the norm is 9.5.",
        "Skipped step 4: skip_step() was called.",
        "Skipped step 8: the norm is 7.",
        "Audit (replicas) at steps 0 to 8, 3 times: weights differ by 0.5.",
        "Audit (replicas) at steps 0 to 8, 3 times: loss scales differ.",
    ]
    judge = Judge()
    assert not any(judge.see(one) for one in records)


def test_a_jump_of_the_loss_is_a_spike_and_a_norm_that_rises_alone_in_the_warm_up_is_none():
    def records(loss, norm):
        noise = random.Random(0).gauss
        for step in range(120):
            usual, is_odd = 2.7 + 2 * 0.95**step + noise(0, 0.03), step == 80
            yield record(step, {"a": norm if is_odd else 1.0}, loss=usual + loss * is_odd, lr=(1e-5 * (step + 1),))

    assert found(records(0.9, 1.0)) == [("spike", 80, 80)]
    assert found(records(0.0, 8.0)) == found(records(0.0, 1.0)) == []


def test_a_spike_that_overflows_is_told_by_its_loss():
    def records(loss):
        noise = random.Random(0).gauss
        for step in range(40):
            yield record(
                step, PARTLY if step == 30 else FINE, loss=noise(1, 0.03) * (loss if step == 30 else 1), loss_scale=1024
            )

    assert found(records(1)) == [("overflow", 30, 30)]
    spike, overflow = findings_of(records(200))
    assert (spike.kind, overflow.kind, spike.first) == ("spike", "overflow", 30)
    assert spike.times == pytest.approx(200, rel=0.1)


@pytest.mark.parametrize(
    ("step", "norm", "is_spike"), [(3, 500, True), (9, 500, True), (2, 500, False), (5, 90, False)]
)
def test_in_the_first_steps_only_a_huge_norm_is_a_spike(step, norm, is_spike):
    records = [record(at, {"a": norm if at == step else 1.0}) for at in range(12)]
    assert found(records) == [("spike", step, step)] * is_spike
