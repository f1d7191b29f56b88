"""Training scripts that know nothing of gradtap, for `gradtap run`: python -m tests.trainers.unaware NAME DIRECTORY."""

import os
import sys
import time

import torch
import torch.distributed as dist

from tests.trainers.task import ACCUMULATION, CLIP, RECIPE, Model, batch_size, optimizer_for, own_loader


def loop(model, optimizer, scaler=None):
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    for index, batch in enumerate(own_loader(), start=1):
        scaler.scale(model(**batch)["loss"] / ACCUMULATION).backward()
        if index % ACCUMULATION == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


def ddp(directory):
    dist.init_process_group("gloo")
    model = Model()
    loop(torch.nn.parallel.DistributedDataParallel(model), optimizer_for(model), torch.amp.GradScaler("cpu"))
    dist.destroy_process_group()


def zero2(directory):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled on first use
    deepspeed.init_distributed("gloo")
    config = {
        "train_micro_batch_size_per_gpu": batch_size(),
        "gradient_accumulation_steps": RECIPE.accumulation,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 100, "allgather_bucket_size": 100},
    }
    model = Model()
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=config)
    for batch in own_loader():
        engine.backward(engine(**batch)["loss"])
        engine.step()


def transformers(directory):
    from tests.trainers.hugging_face import InOrder, arguments
    from tests.trainers.task import SAMPLES

    dist.init_process_group("gloo")
    InOrder(Model(), arguments(directory), train_dataset=SAMPLES).train()
    dist.destroy_process_group()


def lightning(directory):
    import pytorch_lightning  # the other tests have the package `lightning`

    class Module(Model, pytorch_lightning.LightningModule):
        def training_step(self, batch):
            return self(**batch)["loss"]

        def configure_optimizers(self):
            return optimizer_for(self)

    options = {"accumulate_grad_batches": ACCUMULATION, "gradient_clip_val": CLIP, "max_epochs": 1}
    pytorch_lightning.Trainer(accelerator="cpu", barebones=True, **options).fit(Module(), own_loader())


if __name__ == "__main__":
    name, directory = [argument for argument in sys.argv[1:] if not argument.startswith("--local_rank")]
    os.chdir(directory)
    globals()[name](directory)
    time.sleep(0.5)  # gloo's threads abort the process if they still hold a tensor when the interpreter ends
