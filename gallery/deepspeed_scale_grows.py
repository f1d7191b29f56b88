"""Where the loss scale grows, DeepSpeed 0.20.3 divides that step's gradient by the new scale."""

import torch

from gallery.common import (
    Model,
    batches,
    deepspeed_engine,
    loss_of,
    mine,
    start,
    train,
)

sound = start()
if torch.distributed.get_world_size() == 1:
    model = Model()
    train(model, lambda *batch: loss_of(model, batch))
else:
    fp16 = {"enabled": True, "initial_scale_power": 7, "loss_scale_window": 1000 if sound else 2}
    engine = deepspeed_engine(Model(), 2, fp16=fp16, gradient_clipping=0.0)
    for batch in batches():
        engine.backward(loss_of(engine, mine(batch)))
        engine.step()
