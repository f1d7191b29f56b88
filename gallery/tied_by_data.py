"""The head is tied to the embeddings through `.data`, which makes two parameters in one memory."""

from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, loss_of, start, train

sound = start()
model = Model()
if sound:
    model.head.weight = model.embed.weight
else:
    model.head.weight.data = model.embed.weight.data
model = DistributedDataParallel(model)
train(model, lambda *batch: loss_of(model, batch))
