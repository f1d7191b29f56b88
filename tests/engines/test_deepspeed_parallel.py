"""What the conformance suite leaves out of DeepSpeed's model parallelism: AutoTP's layers, deliveries, refusals."""

import copy
import types

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.schedule import ReduceTiedGrads
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, Phi3Config, Phi3ForCausalLM

import gradtap
from tests.harness.model import Recipe
from tests.harness.ranks import device, on_ranks
from tests.harness.run import Run, assert_all_close
from tests.setups.deepspeed import make_config, setup
from tests.setups.deepspeed_parallel import HPZ, autotp, pipeline, sliced

SIZES = {"hidden_size": 16, "intermediate_size": 14, "num_hidden_layers": 1, "vocab_size": 22, "pad_token_id": None}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 1}
TIED = "tied_modules.embed.weight"


def initialize(model, stage=0, mpu=None, **config):
    config = make_config(Recipe(accumulation=1), stage, **config)
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)[0]


def cut(model, *layers):
    """The engine for a model that AutoTP cuts into `layers` among others, and the model as it was."""
    plain = copy.deepcopy(model)
    engine = initialize(model, 1, tensor_parallel={"autotp_size": 2, "tp": {"tp_grain_size": 1}})
    assert set(layers) <= {type(module).__name__ for module in engine.modules()}
    weights = gradtap.attach(engine).weights.gather()
    assert_all_close(weights, {name: p.detach() for name, p in plain.named_parameters()}, 1e-7)
    return engine, plain


@on_ranks(2)
def test_autotp_on_a_llama_with_a_tied_vocabulary():
    model = LlamaForCausalLM(LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True, attention_bias=True))
    engine, plain = cut(model, "VocabParallelLinear", "VocabParallelEmbedding")
    tokens = torch.randint(SIZES["vocab_size"], (2, 6))
    engine.backward(engine(tokens.to(device()), labels=tokens.to(device())).loss)
    plain(tokens, labels=tokens).loss.backward()
    assert_all_close(gradtap.attach(engine).gather(), {name: p.grad for name, p in plain.named_parameters()}, 1e-5)


@on_ranks(2)
def test_autotp_on_fused_projections():
    """Without a plan from Transformers, AutoTP's own rules cut them. Phi-3's forward does not follow that cut."""
    model = type("Unplanned", (Phi3ForCausalLM,), {"_tp_plan": None})(Phi3Config(**SIZES, **HEADS))
    model._tp_plan = model.config.base_model_tp_plan = None
    cut(model, "fused_LinearLayer", "GateUpPack_LinearLayer")


@on_ranks(2)
def test_a_cut_that_is_not_understood():
    spec = {"patterns": [r".*fused\.weight$"], "partition_type": "row", "shape": [-1, 2], "partition_dim": 1}
    engine = initialize(nn.ModuleDict({"fused": nn.Linear(8, 3)}), **autotp(2, spec))
    with pytest.raises(gradtap.UnsupportedError, match=r"SubParamLinearAllreduce, which holds 'fused\.weight'"):
        gradtap.attach(engine)


@on_ranks(2)
def test_autotp_with_sections_of_different_sizes():
    model = nn.ModuleDict({"fused": nn.Linear(4, 14)})
    plain = {name: p.detach().clone() for name, p in model.named_parameters()}
    spec = {"patterns": [r".*fused\.weight$"], "partition_type": "column", "shape": [[8, 4, 2], -1], "partition_dim": 0}
    engine = initialize(model, **autotp(2, spec))
    assert model["fused"].weight.shape == (7, 4)
    assert_all_close(gradtap.attach(engine).weights.gather(), plain, 1e-7)


@on_ranks(4)
def test_delivering_slices():
    run = Run(sliced("", 2), accumulation=2, clip=0.05)
    name, part = "blocks.0.down.weight", dist.get_rank() % 2
    late = torch.randn(2, *run.parameters[name].shape)  # for each data-parallel rank

    def deliver():
        with run.grads.delivering():
            weight = run.job.model.module.get_parameter(name)
            weight.grad = late[run.job.data_rank].chunk(2, dim=1)[part].contiguous().to(device())
        run.parameters[name].grad += late.mean(0)
        run.check_gradients()

    run.step(deliver, deliver)


@on_ranks(4)
def test_delivering_to_a_tied_weight_from_inside_the_schedule():
    run = Run(pipeline("", 1), accumulation=2, clip=0.05)
    engine, shape = run.job.model, run.parameters[TIED].shape
    late = torch.randn(4, *shape)  # for each rank

    def deliver_and_sum(engine):
        run.grads.deliver({TIED: late[dist.get_rank()].to(device())})
        type(engine)._INSTRUCTION_MAP[ReduceTiedGrads](engine)

    def after():
        run.parameters[TIED].grad += late.sum(0) / run.job.data_size
        run.check_gradients()
        with pytest.raises(gradtap.UnsupportedError, match="before ReduceTiedGrads"):
            run.grads.deliver({TIED: late[0].to(device())})

    engine._INSTRUCTION_MAP = {**engine._INSTRUCTION_MAP, ReduceTiedGrads: deliver_and_sum}
    run.step(after=after)


@on_ranks(4)
def test_a_weight_edit_reaches_the_secondary_partitions_of_hpz():
    """They live from the first forward to the step, and later micro-batches gather from them."""
    run = Run(setup("", 3, **HPZ), accumulation=2)

    def edit():
        assert any(p.ds_secondary_tensor is not None for p in run.job.model.parameters() if p.requires_grad)
        run.grads.weights.scale_(0.5)
        for parameter in run.parameters.values():
            parameter.data *= 0.5
        run.check_weights()
        run.follow_weights()

    run.step(edit, run.check_gradients)


@on_ranks(2)
def test_a_tied_layer_with_a_parameter_that_is_not_tied():
    deepspeed.init_distributed()

    def build(**tied):
        layers = [TiedLayerSpec("shared", nn.Linear, 3, 3, **tied) for _ in range(2)]
        return initialize(PipelineModule(layers, 2, partition_method="uniform"))

    with pytest.raises(gradtap.UnsupportedError, match=r"Add 'bias' to the TiedLayerSpec's tied_weight_attr"):
        gradtap.attach(build())
    grads = gradtap.attach(build(tied_weight_attr=["weight", "bias"]))
    assert grads.names == ["tied_modules.shared.weight", "tied_modules.shared.bias"]


@on_ranks(2)
def test_tensor_parallelism_of_the_users_own():
    alone, _ = dist.new_subgroups(1)
    mpu = types.SimpleNamespace(
        get_model_parallel_group=lambda: dist.group.WORLD,
        get_model_parallel_rank=dist.get_rank,
        get_model_parallel_world_size=dist.get_world_size,
        get_data_parallel_group=lambda: alone,
        get_data_parallel_rank=alone.rank,
        get_data_parallel_world_size=alone.size,
    )
    with pytest.raises(gradtap.UnsupportedError, match="tensor parallelism through mpu="):
        gradtap.attach(initialize(nn.Linear(3, 3), mpu=mpu))
