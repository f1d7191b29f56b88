"""Real model classes under Transformers' Trainer: mT5 with ZeRO-2, offload and accumulation, and AdaLoRA."""

import pytest
import torch
from transformers import MT5Config, MT5ForConditionalGeneration, TrainerCallback

import gradtap
from examples import adalora_trainer
from tests.harness.faults import engine_fault
from tests.harness.ranks import run_on_ranks
from tests.harness.run import assert_all_close
from tests.trainers.hugging_face import InOrder, arguments
from tests.trainers.script import logged_norms
from tests.trainers.task import norm_of

RANKS, ACCUMULATION, STEPS = 2, 8, 2
ADAMW = {"lr": 0.0003, "betas": [0.9, 0.999], "eps": 1e-08, "weight_decay": 0.0}
ZERO2_OFFLOAD = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": ACCUMULATION,
    "gradient_clipping": 1.0,
    "zero_force_ds_cpu_optimizer": False,
    "optimizer": {"type": "AdamW", "params": {**ADAMW, "torch_adam": True}},
    "zero_optimization": {
        "stage": 2,
        "offload_optimizer": {"device": "cpu"},
        "overlap_comm": True,
        "contiguous_gradients": True,
        "reduce_bucket_size": 100000,
        "allgather_bucket_size": 100000,
    },
}
TOKENS = torch.randint(2, 33, (STEPS, RANKS * ACCUMULATION, 2, 5), generator=torch.Generator().manual_seed(0))


def make_mt5():
    torch.manual_seed(0)
    config = MT5Config(vocab_size=33, d_model=12, d_kv=4, d_ff=17, num_layers=1, num_heads=3, dropout_rate=0.0)
    return MT5ForConditionalGeneration(config)


def mt5_in_one_process():
    model = make_mt5()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for batch in TOKENS:
        optimizer.zero_grad()
        model(input_ids=batch[:, 0], labels=batch[:, 1].contiguous()).loss.backward()
        yield {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        optimizer.step()


TOO_LARGE = "Transformers' mT5 accepts num_items_in_batch and ignores it: too large by accumulation times ranks"


@pytest.mark.parametrize("mended", [True, pytest.param(False, marks=engine_fault(reason=TOO_LARGE))])
def test_mt5_with_zero2_offload_and_accumulation(mended, tmp_path):
    def body():
        args = arguments(
            tmp_path,
            deepspeed=ZERO2_OFFLOAD,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=ACCUMULATION,
            max_steps=STEPS if mended else 1,
            max_grad_norm=1.0,
            learning_rate=ADAMW["lr"],
            adam_epsilon=ADAMW["eps"],
            adam_beta1=0.9,
            adam_beta2=0.999,
        )
        samples = [{"input_ids": tokens, "labels": labels} for tokens, labels in TOKENS.flatten(0, 1)]
        trainer, seen = InOrder(make_mt5(), args, train_dataset=samples), []
        if mended:
            trainer.model_accepts_loss_kwargs = False
        grads = gradtap.attach(trainer)
        gradtap.watch(grads, tmp_path)
        grads.before_step(lambda grads: seen.append(grads.gather()))
        trainer.train()
        assert "DeepSpeed ZeRO-2" in repr(grads) and trainer.model_wrapped.optimizer.cpu_offload
        expected = list(mt5_in_one_process())
        assert_all_close(seen[0], expected[0], 1e-5)
        assert_all_close(seen[1], expected[1], 1e-5)
        return dict(enumerate(map(norm_of, expected)))

    norms, _ = run_on_ranks(body, RANKS)
    assert logged_norms(tmp_path) == pytest.approx(norms, rel=1e-5)


def test_the_adalora_example_prunes_to_its_budget():
    (ranks,) = run_on_ranks(lambda: adalora_trainer.main([]), 0)
    assert (len(ranks), sum(ranks.values())) == (4, 4 * 2)


@pytest.mark.parametrize("stage", [2, 3])
def test_adalora_prunes_under_deepspeed_as_peft_does_in_one_process(stage, tmp_path):
    def plain():
        trainer = adalora_trainer.make_trainer(tmp_path, per_device_train_batch_size=8, max_grad_norm=0)

        class Pruning(TrainerCallback):
            def on_optimizer_step(self, args, state, control, model, **_):
                model.base_model.update_and_allocate(state.global_step + 1)

        trainer.add_callback(Pruning())
        trainer.train()
        return trainer.model.peft_config["default"].rank_pattern

    def sharded():
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_clipping": 0.0,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        }
        trainer = adalora_trainer.make_trainer(
            tmp_path, per_device_train_batch_size=4, max_grad_norm=0, deepspeed=config
        )
        adapters = adalora_trainer.add_pruning(trainer)
        trainer.train()
        assert f"DeepSpeed ZeRO-{stage}" in repr(adapters)
        weights = adapters.select("*lora_E*").weights.items()
        return {name.removeprefix("base_model.model."): value.flatten().bool().tolist() for name, value in weights}

    assert run_on_ranks(sharded, RANKS) == RANKS * run_on_ranks(plain, 0)
