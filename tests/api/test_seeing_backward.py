"""Each backward is seen once, and nothing else is taken for one, whatever the script does to autograd's hooks."""

import itertools

import pytest
import torch
from torch import nn

import gradtap
from tests.api.test_torch_loops import loss_of, norm_of, sgd, two_layers
from tests.harness.ranks import on_ranks


def compiled_autograd(backend="eager", **options):
    return torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend, **options))


def arrivals(grads):
    return list(grads._view.tap.engine.backward.arrivals.values())


@pytest.mark.parametrize("options", [{}, {"fullgraph": True}, {"backend": "aot_eager", "fullgraph": True}], ids=str)
@on_ranks(0)
def test_under_compiled_autograd_the_gradient_is_used_at_the_step(options):
    model, norms = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    grads = gradtap.attach(model, optimizer)
    grads.before_step(lambda grads: norms.append(grads.norm()))
    for _ in range(2):
        with compiled_autograd(**options):
            model(torch.randn(3, 4)).square().sum().backward()
        with pytest.raises(gradtap.UnsupportedError, match=r"compiled autograd.*before_step"):
            grads.norm()
        expected = float(nn.utils.get_total_norm([p.grad for p in model.parameters()]))
        optimizer.step()
        optimizer.zero_grad()
        assert norms.pop() == pytest.approx(expected)


@on_ranks(0)
def test_compiled_autograd_does_not_compile_anew_in_every_step():
    model = two_layers()
    optimizer, graphs, counts = sgd(model), [], []
    gradtap.attach(model, optimizer)
    for _ in range(5):
        with compiled_autograd(lambda graph, inputs: graphs.append(graph) or graph):
            loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        counts.append(len(graphs))
    assert counts[-1] == counts[1] > 0


@on_ranks(0)
def test_backwards_that_reach_the_parameters_in_other_orders_are_each_counted_once():
    model = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    grads, ended = gradtap.attach(model, sgd(model)), []
    grads.after_backward(lambda grads: ended.append(grads.norm()))
    for count, order in enumerate(itertools.permutations(model), 1):
        loss_of(nn.Sequential(*order)).backward()
        if count == 3:  # It is offered every gradient, and leaves none.
            torch.autograd.grad(loss_of(nn.Sequential(*order)), list(model.parameters()))
        assert len(ended) == count and ended[-1] == norm_of(model)
        assert arrivals(grads) == [count] * 6


@on_ranks(0)
def test_a_hook_that_is_added_after_attaching_finds_the_backward_begun():
    model, seen = two_layers(), []
    grads = gradtap.attach(model, sgd(model))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: seen.append(grads._view.tap.lifecycle.phase.name))
    loss_of(model).backward()
    assert seen == ["BACKWARD"] * 4


@on_ranks(0)
def test_a_parameter_that_is_frozen_between_forward_and_backward():
    model = two_layers()
    grads = gradtap.attach(model, sgd(model))
    loss = loss_of(model)
    model[1].requires_grad_(False)
    loss.backward()
    assert grads.norm() == norm_of(model[0]) and not any(p.requires_grad for p in model[1].parameters())


@on_ranks(0)
@pytest.mark.parametrize("when", ["before attaching", "after attaching"])
@pytest.mark.parametrize("with_own_hooks", [False, True])
def test_backward_is_seen_after_a_conversion_that_swaps_tensors(with_own_hooks, when):
    torch.__future__.set_swap_module_params_on_conversion(True)
    model, ended = two_layers(), []

    def convert():
        for parameter in model.parameters() if with_own_hooks else ():
            parameter.register_hook(lambda _: None)
        model.double().float()

    if when == "before attaching":
        convert()
    grads = gradtap.attach(model, sgd(model))
    grads.after_backward(lambda grads: ended.append(grads.norm()))
    if when == "after attaching":
        convert()
    loss_of(model).backward()
    assert ended == [norm_of(model)]


@on_ranks(0)
@pytest.mark.parametrize("change", ["quantized", "averaged without no_grad"])
def test_a_conversion_after_a_frozen_parameter_has_ceased_to_take_hooks(change):
    model = two_layers().append(nn.Identity())
    model[2].table = table = nn.Parameter(torch.ones(3), requires_grad=False)
    grads = gradtap.attach(model, sgd(model))
    if change == "quantized":
        table.data = table.to(torch.int8)
    else:
        table.lerp_(model[1].bias, 0.1)
    loss_of(model.to("cpu")).backward()
    assert grads.select("0", "1").norm() == norm_of(model[:2])


@on_ranks(0)
def test_two_attachments_hear_of_a_backward_in_their_order():
    model, heard = two_layers(), []
    first, second = gradtap.attach(model, sgd(model)), gradtap.attach(model)
    first.after_backward(lambda _: heard.append("first"))
    second.after_backward(lambda _: heard.append("second"))
    loss_of(model).backward()
    assert heard == ["first", "second"]


@on_ranks(0)
def test_compiled_autograd_tells_a_backward_from_autograd_grad():
    model = two_layers()
    grads = gradtap.attach(model, sgd(model))
    loss_of(model).backward()
    with compiled_autograd():
        torch.autograd.grad(loss_of(model), list(model.parameters()))
    assert grads.norm() == norm_of(model) and arrivals(grads) == [1] * 4
    with compiled_autograd():
        loss_of(model).backward()
    assert arrivals(grads) == [2] * 4


@on_ranks(0)
@pytest.mark.parametrize(
    ("run", "is_backward"),
    [
        (lambda p, q, g: p.backward(g), True),
        (lambda p, q, g: p.backward(g, inputs=[p]), True),
        (lambda p, q, g: p.backward(g, inputs=[q]), False),
        (lambda p, q, g: (p * q).backward(g, inputs=[p]), True),
        (lambda p, q, g: torch.autograd.grad(p, p, g), False),
        (lambda p, q, g: torch.autograd.grad(p * q, p, g), False),
    ],
)
def test_only_a_run_of_autograd_that_leaves_a_gradient_is_a_backward(run, is_backward):
    model, ended = nn.ParameterList([torch.ones(4), torch.ones(4)]), []
    grads = gradtap.attach(model, sgd(model))
    grads.after_backward(lambda grads: ended.append(grads.norm()))
    run(*model, torch.ones(4))
    assert ended == [2.0] * is_backward


@on_ranks(0)
def test_backwards_inside_the_hook_of_a_leaf_end_with_the_outer_one():
    model, ended = two_layers(), []
    grads = gradtap.attach(model, sgd(model))
    grads.after_backward(lambda grads: ended.append(grads.norm()))

    @torch.enable_grad()
    def replay(_):
        for _ in range(3):
            loss_of(model).backward()

    (loss := torch.ones((), requires_grad=True)).register_hook(replay)
    for count in 1, 2:
        loss.backward()
        assert len(ended) == count and ended[-1] == grads.norm() == norm_of(model)
