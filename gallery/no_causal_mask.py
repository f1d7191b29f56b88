"""A decoder attends to all positions, and so to the token that it is to predict."""

from torch.nn.parallel import DistributedDataParallel

from gallery.common import Decoder, loss_of, start, train

sound = start()
model = DistributedDataParallel(Decoder(causal=sound))
train(model, lambda tokens, _: loss_of(model, (tokens[:, :-1], tokens[:, 1:])))
