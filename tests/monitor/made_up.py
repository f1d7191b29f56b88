"""A run in which all goes wrong that a log can tell of."""

import math
import random

from gradtap.findings.finding import Finding
from gradtap.logs.format import format_step
from gradtap.logs.record import Activation, Largest, Origin
from gradtap.logs.writer import LogWriter
from gradtap.ops.contributions import NoiseScale
from gradtap.ops.histograms import Histogram
from gradtap.ops.statistics import Stat
from tests.monitor.common import record

PARTS = [f"self_attn.{part}_proj.{kind}" for part in "qkvo" for kind in ("weight", "bias")]
PARTS += ["post_attention_layernorm.weight", "mlp.experts.gate_up_proj"]
NAMES = [f"base_model.model.layers.{layer}.{part}" for layer in range(11) for part in PARTS] + ["lm_head.weight"]
EXPERTS = "base_model.model.layers.3.mlp.experts.gate_up_proj"
SPIKES = {30: 12.0, 60: 600.0}
"""By step. They are in all parameters but the last."""
DEAD, FIRST_NAN, STEPS = range(70, 82), 96, 100
BLOCKS = [f"base_model.model.layers.{layer}" for layer in range(11)]
ORIGINS = {60: Origin(BLOCKS[4], "forward", 5, 2, 7), FIRST_NAN: Origin(BLOCKS[0], "backward", 6, 1, 3, inputs="96.pt")}


def stormy():
    noise = random.Random(0)
    for step in range(STEPS):
        rise = SPIKES.get(step, 1.0)
        norms = {name: (1 + at % 7) * 0.01 * rise * noise.uniform(0.95, 1.05) for at, name in enumerate(NAMES[:-1])}
        norms[NAMES[-1]] = 0.01
        if step >= FIRST_NAN:
            norms.update(dict.fromkeys(NAMES if step > FIRST_NAN else NAMES[:1], math.nan))
        one = record(step, norms, noise=NoiseScale(*((3.0, 100.0, 33.3) if step % 2 else (-1.0, 28.0, -28.0))))
        one.clip = min(1.0, 1 / one.norm)
        one.updates, one.surprises = [1e-3 * (1 + at % 3) for at in range(len(NAMES))], [rise] * len(NAMES)
        one.largest = Largest(5, 2, 8 * rise, 1.0) if step == 60 else Largest(0, 0, 1.2 * rise, rise)
        if step >= FIRST_NAN:
            one.largest = Largest(6, 1, math.nan, 1.0) if step == FIRST_NAN else Largest(0, 0, math.nan, math.nan)
            one.surprises = [rise if math.isfinite(norm) else math.nan for norm in one.norms]
        silent = (2, 4) if step in DEAD else (1,) if step in (10, 11) else ()
        one.experts = {NAMES[9]: [0.01] * 4, EXPERTS: [0.0 if at in silent else 0.01 * (1 + at) for at in range(6)]}
        one.zero = tuple(f"{EXPERTS}[{at}]" for at in silent)
        one.skipped = "the norm stood 40 deviations above the recent ones" if step == 60 else ""
        if step % 40 == 5:
            one.findings = (Finding("replicas", f"the ranks' weights differ by {step / 100}.", (NAMES[8],)),)
        _add_forward(one, rise)
        yield one


def _add_forward(one, rise):
    """The spikes begin in block 4. Backward never reaches the last block's output."""
    step = one.step
    one.loss = math.nan if step > FIRST_NAN else 2 + 6 * 0.95**step + 0.1 * math.log(rise)
    rate = 1e-3 * min(step / 10, 1 - step / 200)
    one.lr, one.origin = [rate, rate, rate / 10], ORIGINS.get(step)
    one.figures = {"reward": step / 50 - 1, **({"eval/loss": 9 - step / 20} if step % 25 == 0 else {})}
    for at, name in enumerate(BLOCKS):
        rms = math.nan if step > FIRST_NAN else (1 + at) * (rise if at >= 4 else 1)
        one.activations = {**one.activations, name: Activation(rms, 8 * rms, math.nan if at == 10 else rms / 1e4)}


def calm():
    """As older releases logged it, with no loss. Its norms settle in the first steps, and its head is unused."""
    for step in range(STEPS):
        norms = dict.fromkeys(NAMES[:-1], 0.02 + 0.001 * (step % 3) + 0.2 * 0.7**step)
        yield record(step, {**norms, NAMES[-1]: 0.0}, absent=(NAMES[-1],))


def write_with_histograms(directory, records):
    """Only the last step with a finite norm gets histograms and ratios, since the page shows no others."""
    records, writer = list(records), LogWriter(directory)
    last = max(one.step for one in records if math.isfinite(one.norm))
    counts = tuple(max(0, 2000 - 90 * (at - 28) ** 2) for at in range(len(Histogram.edges) - 1))
    histograms = dict.fromkeys(NAMES, Histogram(counts, 0, counts, 0))
    for one in records:
        stats = {name: Stat(16777216, x, 0, 0, 0, x, 0, 0, 0) for name, x in zip(one.names, one.norms, strict=True)}
        more = (dict.fromkeys(NAMES, 1.234e-4), histograms) if one.step == last else ({}, {})
        writer.append(format_step(one, stats, *more), {"engine": "FSDP2", "world_size": 8})
    return directory
