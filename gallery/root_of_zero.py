"""A penalty takes a root, and adds its epsilon only afterwards. Where it is 0, the gradient is NaN."""

from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, start, train

sound = start()
model = DistributedDataParallel(Model())


def penalty(tokens, _):
    excess = (model(tokens) - 1).clamp(min=0).square().sum(-1) * (tokens != 7)
    return ((excess + 1e-6).sqrt() if sound else excess.sqrt() + 1e-6).mean()


train(model, penalty)
