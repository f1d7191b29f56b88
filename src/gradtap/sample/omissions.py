"""What a test job did not cover, so that its verdict is not taken for more than it is."""

from __future__ import annotations

from gradtap.sample.outcome import Outcome
from gradtap.sample.plan import Plan
from gradtap.text import plural
from gradtap.verify.checker import on_every_step


def omissions(plan: Plan, outcome: Outcome) -> dict[str, str]:
    """Each thing with the reason: the config's settings, the set-ups that did not run, and what the run missed."""
    return plan.left_out | _setups(plan) | _missed(plan, outcome)


def _setups(plan: Plan) -> dict[str, str]:
    found = {}
    if plan.device == "cpu":
        found["GPUs and NCCL"] = "the ranks ran on the CPU, with gloo"
    if plan.ranks == 1:
        found["reduction over ranks"] = "there was one rank; --ranks sets more"
    else:
        found["other numbers of ranks"] = f"there were {plan.ranks}; --ranks sets it"
    if plan.accumulation == 1:
        found["accumulation"] = "each step had one micro-batch; --accumulation sets more"
    if not plan.model:
        found["your model"] = "the built-in one ran; --model takes yours"
    if plan.trainer:
        found["your Trainer's subclass, callbacks and data"] = "a plain Trainer ran"
    else:
        found["your training loop or trainer"] = "the check drove the engine with a loop of its own"
    found["the optimizer's moments, weight decay and the schedule"] = "Adam ran without them"
    found["model parallelism, and resuming from a checkpoint"] = "check runs neither; use save and diff on the real run"
    return found


def _missed(plan: Plan, outcome: Outcome) -> dict[str, str]:
    found, done = {}, len(outcome.steps)
    if done < plan.steps:
        found[f"{plural(plan.steps - done, 'step')} of {plan.steps}"] = "the check ends at the first finding"
    if not any(step.clipped for step in outcome.steps):
        found["clipping"] = "no step that was compared was clipped"
    if plan.precision == "fp16" and not any(step.overflows for step in outcome.steps):
        found["skipping a step that overflows"] = "no step that was compared followed an overflow"
    for name in on_every_step([step.small_gradients for step in outcome.steps]):
        found[f"the gradient of {name}"] = "too small beside the largest to be told from rounding"
    for name in on_every_step([step.small_updates for step in outcome.steps]):
        found[f"the update of {name}"] = "too small to be told from rounding, such as that of the stored weights"
    return found
