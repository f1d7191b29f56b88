"""Faults that `check` must not pass because the script is short, or takes another way from step to step."""

import copy
import functools
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradtap.trace.custom_call import CustomCall
from tests.cli.forked import checked, kinds


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))


def inputs(step):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(step))[rank::size]


def loss_of(model, x):
    return (model(x) - 3).square().mean()


def test_a_script_that_ends_early_keeps_what_would_be_found_at_the_end():
    def script(is_sound):
        model = layers()
        optimizer = torch.optim.SGD(parameters := model.parameters(), 0.05)
        for step in range(2):
            optimizer.zero_grad()
            hidden = model[0](inputs(step))
            loss_of(model[1:], hidden if is_sound else hidden.detach()).backward()
            nn.utils.clip_grad_norm_(model.parameters() if is_sound else parameters, 0.1)
            optimizer.step()

    assert kinds(checked(lambda: script(False), 0)) == ["cut", "clipping"]
    result = checked(lambda: script(True), 0)
    assert kinds(result) == [] and "what moves the loss gets a gradient" in result.trial.passed, result


def test_a_script_that_ends_on_a_suspicion_gets_no_verdict():
    def cleared():
        optimizer = torch.optim.SGD((model := layers()).parameters(), 0.05)
        for micro_batch in range(4):
            optimizer.zero_grad()
            loss_of(model, inputs(micro_batch)).backward()
        optimizer.step()

    def overflowing():
        optimizer, scaler = torch.optim.SGD((model := layers()).parameters(), 0.05), torch.amp.GradScaler("cpu", 1024)
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, inputs(step)) * (1e37 if step else 1)).backward()
            scaler.step(optimizer)
            scaler.update()

    assert "it takes one more to confirm that the gradient was cleared" in checked(cleared, 0).error
    assert "ended on gradients that are not finite" in checked(overflowing, 0).error


@pytest.mark.parametrize("is_sound", [False, True])
@pytest.mark.parametrize("way", ["then unscaled", "in parts", "by value"])
def test_each_way_to_clip_a_scaled_gradient(way, is_sound):
    def script():
        optimizer, scaler = torch.optim.SGD((model := layers()).parameters(), 0.05), torch.amp.GradScaler("cpu")
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, inputs(step))).backward()
            clip = nn.utils.clip_grad_value_ if way == "by value" else nn.utils.clip_grad_norm_
            for part in (model[:2], model[2:]) if way == "in parts" else [model]:
                clip(part.parameters(), 0.05 * (scaler.get_scale() if is_sound else 1))
            if way == "then unscaled":
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()

    assert kinds(checked(script, 0)) == ["clipping"] * (not is_sound)


@pytest.mark.parametrize(("unscaled", "by_parts"), [(1, False), (2, False), (1, True)])
def test_clipping_where_only_one_of_two_optimizers_is_unscaled(unscaled, by_parts):
    def script():
        model, scaler = layers(), torch.amp.GradScaler("cpu")
        optimizers = [torch.optim.SGD(part.parameters(), 0.05) for part in (model[:2], model[2:])]
        for step in range(8):
            model.zero_grad()
            scaler.scale(loss_of(model, inputs(step))).backward()
            for optimizer in optimizers[:unscaled]:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_((model[:2] if by_parts else model).parameters(), 0.05)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()

    assert kinds(checked(script, 0)) == ["clipping"] * (unscaled == 1 and not by_parts)


@pytest.mark.parametrize("unscales", ["never", "never, with a regulariser", "by hand", "by the scaler"])
def test_an_optimizer_that_is_not_stepped_by_the_scaler(unscales):
    def script():
        optimizer, scaler = torch.optim.Adam((model := layers()).parameters()), torch.amp.GradScaler("cpu", 1024)
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, inputs(step))).backward()
            if "regulariser" in unscales:
                model[0].weight.square().sum().backward()
            for parameter in model.parameters() if unscales == "by hand" else ():
                parameter.grad /= scaler.get_scale()
            if unscales == "by the scaler":
                scaler.unscale_(optimizer)
                scaler.update()
            optimizer.step()

    result = checked(script, 0)
    assert kinds(result) == ["factor"] * unscales.startswith("never") and not result.left_out, result
    assert all("scaler.step" in finding.message for finding in result.findings)


@pytest.mark.parametrize(("place", "clears"), [(0, False), (0, True), (1, False), (1, True), (2, False), (2, True)])
@pytest.mark.parametrize("is_unscaled", [True, False])
def test_one_of_two_optimizers_that_is_not_stepped_by_the_scaler(place, clears, is_unscaled):
    def script():
        model, scaler = layers(), torch.amp.GradScaler("cpu", 1024)
        around, through = (torch.optim.Adam(part.parameters()) for part in (model[:2], model[2:]))
        for step in range(8):
            model.zero_grad()
            scaler.scale(loss_of(model, inputs(step))).backward()
            if is_unscaled:
                scaler.unscale_(around)
            acts = [functools.partial(scaler.step, through), scaler.update]
            acts[place:place] = [around.step, around.zero_grad] if clears else [around.step]
            for act in acts:
                act()

    result = checked(script, 0)
    assert kinds(result) == ["factor"] * (not is_unscaled) and not result.left_out, result


@pytest.mark.parametrize(("scale", "limit", "expected"), [(64, 1, ["clipping"]), (64, 64, []), (1024, 5e-3 * 1024, [])])
def test_a_round_limit_tells_whether_it_allows_for_the_scale(scale, limit, expected):
    def script():
        optimizer, scaler = torch.optim.SGD((model := layers()).parameters(), 1e-3), torch.amp.GradScaler("cpu", scale)
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(100 * loss_of(model, inputs(step))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), limit)
            scaler.step(optimizer)
            scaler.update()

    assert kinds(checked(script, 0)) == expected


@pytest.mark.parametrize("is_sound", [False, True])
@pytest.mark.parametrize(("toggles", "kind"), [(True, "leftover"), (False, "batches")])
def test_a_leftover_where_the_parameters_or_the_optimizer_change_at_each_step(toggles, kind, is_sound):
    def script():
        optimizer = torch.optim.SGD((model := layers()).parameters(), 0.05)
        for step in range(12):
            model[2].requires_grad_(not toggles or step % 2 == 0)
            optimizer = optimizer if toggles else torch.optim.SGD(model.parameters(), 0.05)
            is_sound and optimizer.zero_grad()
            loss_of(model, inputs(step)).backward()
            optimizer.step()

    assert set(kinds(checked(script, 0))) == (set() if is_sound else {kind})


def test_from_covers_a_model_that_steps_more_seldom():
    def script():
        slow, quick = DistributedDataParallel(layers()), DistributedDataParallel(layers())
        optimizers = {model: torch.optim.SGD(model.parameters(), 0.05) for model in (quick, slow)}
        for step in range(60):
            for model in [quick, *[slow] * (step % 5 == 0)]:
                optimizers[model].zero_grad()
                loss_of(model.module if model is slow else model, inputs(step)).backward()
                optimizers[model].step()

    result = checked(script, flags=["--from", 10])
    assert kinds(result) == ["replicas"] and result.trial.parameters == 12, result


def test_from_only_lists_a_model_that_has_finished():
    def script():
        for model, steps in (layers(), 3), (layers(), 60):
            optimizers.append(optimizer := torch.optim.SGD(model.parameters(), 0.05))
            for step in range(steps):
                optimizer.zero_grad()
                loss_of(model, inputs(step)).backward()
                optimizer.step()

    optimizers = []
    result = checked(script, 0, flags=["--from", 10])
    assert kinds(result) == [] and list(result.left_out) == ["step 10 of the first model"], result


@pytest.mark.parametrize("as_leaf", [torch.Tensor.requires_grad_, nn.Parameter])
def test_an_attack_whose_gradient_is_zeroed_in_place_is_a_method(as_leaf):
    def script():
        optimizer = torch.optim.SGD((model := layers()).parameters(), 0.05)
        for step in range(8):
            delta = as_leaf(torch.zeros(16, 8))
            for _ in range(2):
                loss_of(model, inputs(step) + delta).backward()
                delta.data += 0.01 * delta.grad.sign()
                delta.grad.zero_()
            optimizer.zero_grad()
            loss_of(model, inputs(step) + delta.detach()).backward()
            optimizer.step()

    result = checked(script, 0)
    assert (kinds(result), [note.kind for note in result.trial.notes]) == ([], ["batches"]), result


def test_a_small_gradient_under_a_scaled_limit_and_a_last_step_that_overflows():
    def script():
        optimizer, scaler = torch.optim.SGD((model := layers()).parameters(), 0.05), torch.amp.GradScaler("cpu", 1024)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, inputs(step)) * (1e37 if step == 2 else 1)).backward()
            torch._foreach_div_([parameter.grad for parameter in model.parameters()], 2000)
            nn.utils.clip_grad_norm_(model.parameters(), scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()

    assert kinds(checked(script, 0)) == []


def test_an_attack_that_wipes_earlier_micro_batches_is_no_method():
    def script():
        optimizer = torch.optim.SGD((model := layers()).parameters(), 0.05)
        for step in range(8):
            for micro_batch in range(2):
                loss_of(model, x := inputs(2 * step + micro_batch).requires_grad_()).backward()
                optimizer.zero_grad()
                loss_of(model, (x + 0.01 * x.grad.sign()).detach()).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert kinds(checked(script, 0)) == ["batches"]


def test_weights_that_stand_still_in_a_branch_of_every_other_step():
    def script():
        model = nn.ModuleList([layers(), layers()])
        optimizer, first = torch.optim.SGD(model.parameters(), 0.05), copy.deepcopy(model[0].state_dict())
        for step in range(20):
            optimizer.zero_grad()
            loss_of(model[step % 2], inputs(step)).backward()
            optimizer.step()
            model[0].load_state_dict(first)

    assert kinds(checked(script, 0, flags=["--steps", 4])) == ["zero"]
    result = checked(script, 0)
    assert "the weights move" not in result.trial.passed and any("0.0.weight" in what for what in result.left_out)


class Right(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, x: 2 * x)


class Wrong(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, x: 2 * x), staticmethod(lambda _, gradient: -gradient)


def test_a_function_that_the_probe_does_not_meet_is_listed():
    def script():
        optimizer = torch.optim.SGD((model := layers()).parameters(), 0.05)
        for step in range(8):
            optimizer.zero_grad()
            output = Right.apply(model(inputs(step)))
            (output if step % 2 else Wrong.apply(output)).square().mean().backward()
            optimizer.step()

    result = checked(script, 0)
    assert list(result.left_out) == ["the backward of Wrong"], result
    assert "custom backwards match their forwards" not in result.trial.passed


def test_another_learning_rate_after_an_overflow_or_in_a_faint_warm_up():
    def after_an_overflow():
        size = dist.get_world_size()
        optimizer = torch.optim.AdamW((model := DistributedDataParallel(layers())).parameters(), 1e-3 * size)
        scaler = torch.amp.GradScaler("cpu", 2.0**127 if size > 1 else 1024.0, backoff_factor=2.0**-110)
        for step in range(12):
            optimizer.zero_grad()
            scaler.scale(1000 * loss_of(model, inputs(step))).backward()
            scaler.step(optimizer)
            scaler.update()

    def warming_up():
        optimizer = torch.optim.SGD((model := DistributedDataParallel(layers())).parameters(), 0.0)
        for step in range(12):
            optimizer.param_groups[0]["lr"] = 1e-9 * step * dist.get_world_size()
            optimizer.zero_grad()
            loss_of(model, inputs(step)).backward()
            optimizer.step()

    for script in after_an_overflow, warming_up:
        result = checked(script, against=script)
        assert kinds(result) == ["update"] and "another learning rate" in result.findings[0].message, result


def test_a_schedule_that_overflows_hold_up_is_no_other_learning_rate():
    def script():
        optimizer = torch.optim.SGD((model := DistributedDataParallel(layers())).parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 0.1, total_iters=3)
        scaler = torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-4, enabled=dist.get_world_size() > 1)
        for step in range(20):
            optimizer.zero_grad()
            scaler.scale(1000 * loss_of(model, inputs(step))).backward()
            scale = scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
            if scaler.get_scale() == scale:
                schedule.step()

    result = checked(script, against=script)
    assert kinds(result) == [] and list(result.comparison.errors) == [3], result
    assert any("schedule" in why for why in result.left_out.values()), result


def test_a_teacher_that_has_had_no_time_to_move_is_listed():
    def script():
        student, teacher = models = nn.ModuleList([layers(), layers()])
        optimizer = torch.optim.SGD(models.parameters(), 0.05)
        (student(inputs(0)) - 2 * teacher(inputs(0)).detach()).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.1)

    result = checked(script, 0)
    assert kinds(result) == [] and result.left_out["whether a gradient is cut off"] == "that takes two applied steps"


def test_an_evaluation_with_a_graph_does_not_use_up_the_probe():
    def script():
        optimizer = torch.optim.SGD((model := layers()).parameters(), 0.05)
        for step in range(16):
            loss = Wrong.apply(model(inputs(step))).square().mean()
            if step % 2 == 0:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

    assert kinds(checked(script, 0)) == ["backward"]


def test_a_long_loop_over_the_model_keeps_few_copies_for_the_probe():
    def script():
        optimizer = torch.optim.SGD((cell := nn.Linear(8, 8)).parameters(), 0.05)
        for _ in range(16):
            state = torch.randn(4, 8)
            for _ in range(40):
                state = Wrong.apply(cell(state).tanh())
            assert sum(type(one) is CustomCall for one in gc.get_objects()) <= 12
            optimizer.zero_grad()
            state.square().mean().backward()
            optimizer.step()

    assert kinds(checked(script, 0)) == ["backward"]


def test_many_micro_batches_in_16_bits_are_blamed_on_rounding():
    def script():
        optimizer = torch.optim.SGD((model := layers().bfloat16()).parameters(), 0.05)
        for _ in range(6):
            for _ in range(256):
                ((model(torch.randn(4, 8).bfloat16()).float() - 5).square().mean() / 256).backward()
            optimizer.step()
            optimizer.zero_grad()

    (finding,) = checked(script, 0).findings
    assert finding.kind == "batches" and "256 micro-batches are added up in 16 bits" in finding.message


def test_unrelated_models_that_step_at_different_rates_leave_nothing_in_each_other():
    def script():
        slow, quick = layers(), nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 4))
        optimizers = [torch.optim.SGD(model.parameters(), 0.05) for model in (slow, quick)]
        for step in range(24):
            for model, optimizer, is_due in zip((slow, quick), optimizers, (step % 2, True), strict=True):
                loss_of(model, inputs(step)).backward()
                if is_due:
                    optimizer.step()
                    optimizer.zero_grad()

    trial = (result := checked(script, 0)).trial
    assert (kinds(result), trial.notes, len(trial.models)) == ([], [], 2), result
