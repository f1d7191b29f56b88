"""Lightning's Trainer and Fabric on each engine. Their DeepSpeed and FSDP1 strategies insist on a GPU."""

import lightning
import torch
from lightning import pytorch as pl
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from tests.harness.job import LOSS_SCALE
from tests.harness.model import Block
from tests.harness.ranks import GPU, device
from tests.trainers.task import ACCUMULATION, CLIP, Model, batch_size, optimizer_for, own_loader


class Module(Model, lightning.LightningModule):
    loss_factor = 1

    def training_step(self, batch):
        loss = self(**batch)["loss"]
        self.log("loss", loss)
        return loss * self.loss_factor

    def configure_optimizers(self):
        return optimizer_for(self)

    def configure_model(self):
        if isinstance(self.trainer.strategy, pl.strategies.ModelParallelStrategy):
            shard(self, self.device_mesh)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        if isinstance(self.trainer.model, FullyShardedDataParallel):  # Lightning leaves this one to the module
            self.trainer.model.clip_grad_norm_(gradient_clip_val)
        else:
            super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)


def shard(model, mesh):
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh["data_parallel"])
    return model


def make_trainer(engine, directory, **options):
    defaults = {
        "max_epochs": 1,
        "accumulate_grad_batches": ACCUMULATION,
        "gradient_clip_val": CLIP,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
    }
    return pl.Trainer(default_root_dir=directory, **_placement(engine, pl), **{**defaults, **options})


def set_up_fabric(engine):
    fabric, model = lightning.Fabric(**_placement(engine, lightning.fabric)), Model()
    fabric.launch()
    if engine.is_deepspeed:
        return fabric, *fabric.setup(model, optimizer_for(model))
    model = fabric.setup_module(model)
    return fabric, model, fabric.setup_optimizers(optimizer_for(model))


def fabric_loop(engine, fabric, model, optimizer, **steps):
    """Under DeepSpeed a step is one batch, since there Fabric leaves the engine no way to accumulate."""
    parts = 1 if engine.is_deepspeed else ACCUMULATION
    samples = own_loader(**steps).dataset
    for index, batch in enumerate(torch.utils.data.DataLoader(samples, batch_size() * ACCUMULATION // parts), start=1):
        fabric.backward(model(**fabric.to_device(batch))["loss"] / parts)
        if index % parts == 0:
            optimizer.step()
            optimizer.zero_grad()


def _placement(engine, package):
    options = {"accelerator": device().type, "devices": engine.ranks or 1, "plugins": []}
    if GPU and engine.ranks > torch.cuda.device_count():  # Lightning wants a GPU for each rank of a node
        options.update(devices=1, num_nodes=engine.ranks)
    if engine.ranks:
        options["strategy"] = _strategy(engine, package)
        options["plugins"].append(TorchElasticEnvironment())  # the ranks are running already
    if engine.precision == "fp16":
        scaler = torch.amp.GradScaler(device().type, init_scale=LOSS_SCALE)
        options["plugins"].append(package.plugins.MixedPrecision("16-mixed", device().type, scaler))
    return options


def _strategy(engine, package):
    strategies = package.strategies
    if engine.kind == "ddp":
        return strategies.DDPStrategy()
    if engine.kind == "fsdp2":
        options = {"parallelize_fn": shard} if package is lightning.fabric else {}
        return strategies.ModelParallelStrategy(data_parallel_size=engine.ranks, tensor_parallel_size=1, **options)
    if engine.kind == "fsdp1":

        class Fsdp1(strategies.FSDPStrategy):
            def _setup_model(self, model):
                return super()._setup_model(_wrapped(model))

            def setup_module(self, module):
                return super().setup_module(_wrapped(module))

        return Fsdp1()

    class DeepSpeed(strategies.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            self._config_initialized = package is lightning.fabric

    config = engine.deepspeed_config()
    del config["gradient_accumulation_steps"]  # the Trainer sets it, and under Fabric the engine counts nothing
    return (strategies.DeepSpeedStrategy if GPU else DeepSpeed)(config=config)


def _wrapped(model):
    policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy({Block})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device(), use_orig_params=True)
