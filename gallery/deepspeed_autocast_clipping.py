"""DeepSpeed 0.20.3 with torch_autocast in fp16 clips by a norm that still holds the loss scale."""

from gallery.common import Model, batches, deepspeed_engine, loss_of, mine, start

sound = start()
precision = {"fp16": {"enabled": True, "initial_scale_power": 7}}
if not sound:
    precision = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
engine = deepspeed_engine(Model(), 2, gradient_clipping=1.0, **precision)
for batch in batches():
    engine.backward(loss_of(engine, mine(batch)))
    engine.step()
