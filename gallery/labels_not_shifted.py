"""A decoder's labels are its inputs, so it learns to copy them."""

from torch.nn.parallel import DistributedDataParallel

from gallery.common import Decoder, loss_of, start, train

sound = start()
model = DistributedDataParallel(Decoder())
train(model, lambda tokens, _: loss_of(model, (tokens[:, :-1], tokens[:, 1:] if sound else tokens[:, :-1])))
