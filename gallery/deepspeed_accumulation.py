"""DeepSpeed 0.17.6 keeps only the last micro-batch under ZeRO-2. Run it with that release."""

from gallery.common import Model, batches, deepspeed_engine, loss_of, micro_batches, mine, start

sound = start()
engine = deepspeed_engine(Model(), 1 if sound else 2, gradient_accumulation_steps=3)
for batch in batches():
    for part in micro_batches(mine(batch), 3):
        engine.backward(loss_of(engine, part))
        engine.step()
