"""The head is replaced after the optimizer was built."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gallery.common import VOCABULARY, WIDTH, Model, adamw, batches, loss_of, mine, start

sound = start()
model = Model()
optimizer = adamw(model.parameters())
model.head = nn.Linear(WIDTH, VOCABULARY)
if sound:
    optimizer = adamw(model.parameters())
model = DistributedDataParallel(model)
for batch in batches():
    loss_of(model, mine(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
