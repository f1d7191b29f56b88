"""How many times the gradient's bytes each call moves on a GPU without Triton. It needs no GPU.

python -m benchmarks.passes
"""

import torch

from benchmarks.workload import say
from tests.harness.passes import CALLS, META, passes


def llama_shapes(layers, width, hidden, vocabulary):
    attention = [(width, width), (width // 4, width), (width // 4, width), (width, width)]
    layer = [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return [(vocabulary, width), *layer * layers, (width,), (vocabulary, width)]


MODELS = {
    "1.1B in 201 tensors": llama_shapes(22, 2048, 5632, 32000),
    "1,000 tensors of 32×32": [(32, 32)] * 1000,
}

if __name__ == "__main__":
    say("Gradient", "Format", *CALLS, header=True)
    for model, shapes in MODELS.items():
        for dtype in torch.float32, torch.bfloat16:
            tensors = [torch.empty(shape, dtype=dtype, device=META) for shape in shapes]
            found = [passes(call, tensors) for call in CALLS]
            say(model, str(dtype).removeprefix("torch."), *(f"{times:.2f}× ({count:,})" for times, count in found))
