"""The engines that the task runs on, and what a user does with gradtap meanwhile."""

import json
import math
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist

import gradtap
from tests.harness.job import TOLERANCE
from tests.harness.run import assert_all_close
from tests.setups.deepspeed import make_config
from tests.trainers.task import CLIP, EDITED, OVERFLOWED, RECIPE, SKIPPED, STEPS, batch_size, norm_of, one_process


@dataclass(frozen=True)
class Engine:
    kind: str
    name: str
    """What gradtap must call it, which proves that it really ran."""
    ranks: int = 3
    precision: str = "fp32"

    def __str__(self):
        return self.kind if self.precision == "fp32" else f"{self.kind}-{self.precision}"

    @property
    def is_deepspeed(self):
        return self.kind.startswith("zero")

    def deepspeed_config(self):
        config = make_config(RECIPE, int(self.kind[-1]), self.precision)
        return {**config, "gradient_clipping": CLIP, "train_micro_batch_size_per_gpu": batch_size()}


ONE = Engine("one", "PyTorch", ranks=0)
DDP = Engine("ddp", "DDP", ranks=2)
DDP_FP16 = Engine("ddp", "DDP", ranks=2, precision="fp16")
FSDP1 = Engine("fsdp1", "FSDP1")
FSDP2 = Engine("fsdp2", "FSDP2")
ZERO2 = Engine("zero2", "DeepSpeed ZeRO-2")
ZERO2_FP16 = Engine("zero2", "DeepSpeed ZeRO-2", ranks=2, precision="fp16")
ZERO3 = Engine("zero3", "DeepSpeed ZeRO-3")


def logged_norms(directory):
    """The total norm by step, from a log of `watch`."""
    lines = [json.loads(line) for line in (directory / "gradients.jsonl").read_text().splitlines()]
    return {line["step"]: line["norm"] for line in lines if "norm" in line}


@dataclass
class Script:
    """What a user adds to the training: a watch, a read, an edit, a skipped step, and in fp16 an overflow."""

    engine: Engine
    directory: object
    clip: float = CLIP
    micro_batches: int = RECIPE.accumulation
    seen: list = field(default_factory=list)
    finished: list = field(default_factory=list)
    backwards: list = field(default_factory=list)

    def add_to(self, grads):
        self.grads, self.biases = grads, grads.select("*.bias")
        self.trainer_clips = grads._view.tap.trainer_steps is not None
        gradtap.watch(grads, self.directory / "watched")
        grads.after_backward(lambda grads: self.backwards.append((grads.step, grads.norm())))
        grads.before_step(self._before_step)
        grads.after_step(lambda grads: self.finished.append(grads.step))

    def _before_step(self, grads):
        assert f"{self.engine.name} on {self.engine.ranks or 1} rank" in repr(grads)
        self.seen.append((grads.step, grads.gather()))
        if grads.step == EDITED:
            self.biases.scale_(-30)
        elif grads.step == SKIPPED:
            grads.skip_step()
        elif grads.step == OVERFLOWED and self.engine.precision == "fp16":
            grads["gain"] = torch.tensor([math.inf])

    def check(self, first_step=0):
        gradients, weights = one_process(clip=self.clip, overflow=self.engine.precision == "fp16")
        tolerance = TOLERANCE[self.engine.precision]
        assert [step for step, _ in self.seen] == list(range(first_step, STEPS))
        assert self.finished == list(range(first_step + 1, STEPS + 1))
        assert self.grads.step == STEPS
        assert [step for step, _ in self.backwards] == sorted([*range(first_step, STEPS)] * self.micro_batches)
        for step, norm in dict(self.backwards).items():
            assert norm == pytest.approx(norm_of(gradients[step]), rel=tolerance)
        for step, seen in self.seen:
            assert_all_close(seen, gradients[step], tolerance)
        assert_all_close(self.grads.weights.gather(), weights, tolerance)
        if not dist.is_initialized() or dist.get_rank() == 0:
            expected = {step: norm_of(gradient) for step, gradient in enumerate(gradients)}
            assert logged_norms(self.directory / "watched") == pytest.approx(expected, rel=tolerance)
            if self.clip and self.trainer_clips and not self.engine.is_deepspeed:
                last = json.loads((self.directory / "watched" / "gradients.jsonl").read_text().splitlines()[-1])
                assert last["clip"] == pytest.approx(self.clip / expected[STEPS - 1], rel=max(tolerance, 1e-4))
