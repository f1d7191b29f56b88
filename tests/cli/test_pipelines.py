"""`check` on pipelines, where no rank sees the whole forward."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import gradtap
from tests.cli.forked import checked, kinds
from tests.cli.test_earned import Wrong
from tests.harness.ranks import on_ranks


class Stage(nn.ModuleDict):
    def __init__(self, enter):
        torch.manual_seed(rank := dist.get_rank())
        super().__init__({str(rank): nn.Linear(8, 8) if rank else nn.Embedding(9, 8)})
        self.enter = enter
        if not rank:
            self["0"].gain = nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return (
            self["1"](self.enter(x) * getattr(self["1"], "gate", 1))
            if "1" in self
            else self["0"](x) * (1 + self["0"].gain)
        )


def trained(enter=lambda x: x, *, begins_at_zero="", evaluates=""):
    def script():
        torch.use_deterministic_algorithms(True)  # That fills the memory on which shapes are inferred with NaN.
        model, rank = Stage(enter), dist.get_rank()
        schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cpu")), 2, nn.MSELoss())
        if begins_at_zero and rank:
            setattr(model["1"], begins_at_zero, nn.Parameter(torch.zeros((8, 8) if begins_at_zero == "weight" else ())))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def run(call):
            call(target=torch.randn(4, 6, 8)) if rank else call(torch.randint(9, (4, 6)))

        for step in range(12):
            optimizer.param_groups[0]["lr"] = 0.0 if begins_at_zero and step < 2 else 0.1
            optimizer.zero_grad()
            run(schedule.step)
            evaluates == "before the step" and run(schedule.eval)
            optimizer.step()
            evaluates == "after the step" and run(schedule.eval)

    return checked(script)


@on_ranks(2)
def test_attaching_to_one_stages_module_names_the_schedule():
    with pytest.raises(gradtap.RankMismatchError, match="a pipeline is given as its schedule"):
        gradtap.attach(Stage(torch.tanh))


def test_a_stage_that_gets_only_zeros_back():
    result = trained(torch.detach)
    assert [(one.kind, one.parameters, one.rank) for one in result.findings] == [("cut", ["0.weight", "0.gain"], 0)], (
        result
    )
    for zeros in "weight", "gate":
        result = trained(begins_at_zero=zeros)
        assert (kinds(result), {note.kind for note in result.trial.notes}) == ([], {"cut"}), result


def test_a_sound_pipeline_is_told_what_its_stages_hide():
    result = trained()
    assert (kinds(result), result.trial.notes) == ([], []), result
    assert list(result.left_out.values()) == ["the embedding and the loss are on different stages"]


def test_an_evaluation_that_scales_the_gradient_once_more():
    assert [(one.kind, one.factor) for one in trained(evaluates="before the step").findings] == [("factor", 0.5)]


@pytest.mark.parametrize(("enter", "expected"), [(Wrong.apply, ["backward"]), (torch.tanh, [])])
def test_an_evaluation_with_a_graph_hides_nothing(enter, expected):
    assert kinds(trained(enter, evaluates="after the step")) == expected
