"""Memory and traffic by formula, for hardware that is not at hand. AdamW throughout."""

from __future__ import annotations

from dataclasses import dataclass

from gradtap.sample.plan import ENGINES

LEAVES_OUT = (
    "activations, which grow with the batch and the sequence and are often the largest part",
    "buckets other than DDP's, the layers that are gathered at a moment, and the optimizer's temporary copies",
    "the CUDA context, fragmentation and padding",
    "host memory, offload, frozen parameters, and tensor or pipeline parallelism",
    "time: traffic is the least that a ring must send, and much of it overlaps with compute",
)

HEADROOM = 0.7
"""The share of the memory that the state may fill in a recommendation. The rest is for all that is left out."""


@dataclass(frozen=True)
class Estimate:
    """Bytes on each rank. The gradients are the most that it holds between micro-batches or at the step."""

    engine: str
    weights: float
    gradients: float
    optimizer: float
    """Adam's two moments, and the master weights if the weights are in 16 bits."""
    traffic: float
    """Sent in a step."""

    @property
    def state(self) -> float:
        return self.weights + self.gradients + self.optimizer


def estimate(engine: str, parameters: float, ranks: int, precision: str, accumulation: int) -> Estimate:
    working = 4 if precision == "fp32" else 2
    optimizer = 8 if precision == "fp32" else 12
    # Traffic is counted in passes: a reduce-scatter or an all-gather of the whole model. An all-reduce is two.
    sent = working
    if engine in ("ddp", "colossalai-ddp"):  # autocast leaves all in fp32, and the buckets are a second gradient
        state, passes, sent = (4.0, 8.0, 8.0), 2, 4
    elif engine in ("fsdp1", "fsdp2"):  # shards stay in fp32, and are cast as they are gathered
        state, passes = (4 / ranks, 4 / ranks, 8 / ranks), 3 * accumulation
    elif engine == "gemini":  # without accumulation, the gradients overwrite the working weights
        state, passes = (working / ranks, working / ranks * (accumulation > 1), optimizer / ranks), 3 * accumulation
    else:
        stage = int(engine[-1])
        shares = [ranks if stage >= least else 1 for least in (3, 2, 1)]
        state = (working / shares[0], working / shares[1], optimizer / shares[2])
        passes = (2, 2, accumulation + 1, 3 * accumulation)[stage]
    weights, gradients, kept = (size * parameters for size in state)
    return Estimate(engine, weights, gradients, kept, passes * sent * parameters * (ranks - 1) / ranks)


def recommend(estimates: list[Estimate], memory: float) -> list[Estimate]:
    """Of those that leave headroom, the ones with the least traffic, and of those the ones with the least state."""
    fitting = [each for each in estimates if each.state <= HEADROOM * memory]
    best = min(((each.traffic, each.state) for each in fitting), default=None)
    return [each for each in fitting if (each.traffic, each.state) == best]


def engines_in(precision: str) -> list[str]:
    return [name for name, kind in ENGINES.items() if precision in kind.precisions]
