"""DeepSpeed 0.20.3 without ZeRO leaves the loss unscaled in fp16, and still divides the gradient by the scale."""

from gallery.common import Model, batches, deepspeed_engine, loss_of, mine, start

sound = start()
engine = deepspeed_engine(Model(), 1 if sound else 0, fp16={"enabled": True, "initial_scale_power": 7})
for batch in batches():
    engine.backward(loss_of(engine, mine(batch)))
    engine.step()
