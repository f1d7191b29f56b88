"""What it costs on a CPU to sketch each parameter's gradient on its own, as the audit does, beside a training step.

python -m benchmarks.sketch
"""

import statistics
import time

import torch

from benchmarks.workload import Loop, llama, say
from gradtap.kernels.sketch import Term, sketches
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement


def seconds(work):
    began = time.thread_time()
    work()
    return time.thread_time() - began


def measure(lora, repeats=3):
    model = llama(lora)
    loop = Loop(model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5), "plain")
    placements = [Placement(tuple(parameter.shape)) for parameter in loop.parameters]

    def sketch_each():
        for at, (parameter, placement) in enumerate(zip(loop.parameters, placements, strict=True)):
            sketches([Term(0, str(at), Piece(parameter.grad, placement))], 1, 64, 0, parameter.device)

    turns = [list(map(seconds, (loop.backward, sketch_each, loop.step))) for _ in range(repeats + 1)][1:]
    backward, own, update = map(statistics.median, zip(*turns, strict=True))
    step = backward + update
    say("LoRA" if lora else "full", f"{1e3 * step:.0f}", f"{1e3 * own:.0f}", f"{own / step:.1%}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    say("Model", "Step, ms", "Sketches, ms", "Share", header=True)
    for with_lora in False, True:
        measure(with_lora)
