"""Every read, at every moment, against one process."""

import math

import pytest
import torch
import torch.distributed as dist

import gradtap
from tests.conformance.contributions import check_contributions, check_sketch
from tests.conformance.research import check_distribution, check_state, check_updates
from tests.conformance.watches import Watches
from tests.harness.ranks import GPU, device
from tests.harness.run import Run, assert_all_close, assert_close
from tests.harness.traffic import without_piggybacking
from tests.harness.waits import synchronizations
from tests.setups import conforms


def filled(run):
    """What gradtap gathers, in fp64, with zeros where there is no gradient."""
    gathered = run.grads.gather(device="cpu")
    return {n: torch.zeros(run.parameters[n].shape).double() if g is None else g.double() for n, g in gathered.items()}


def check_figures(run):
    """Figures must be those of the gathered values to 1e-6, whatever the precision of training."""
    grads, values = run.grads, filled(run)
    everything = torch.cat([value.flatten() for value in values.values()])
    for order in (2, 1, 3.5, math.inf):
        assert grads.norms(order) == pytest.approx({n: float(v.norm(order)) for n, v in values.items()}, rel=1e-6)
    assert grads.norm() == pytest.approx(float(everything.norm()), rel=1e-6)
    values["all"] = everything
    for name, stat in {**grads.stats(), **grads.stats(by=lambda name: "all")}.items():
        value = values[name]
        std = float(value.std()) if value.numel() > 1 else 0.0
        assert (stat.numel, stat.zeros, stat.nonfinite) == (value.numel(), int((value == 0).sum()), 0)
        assert (stat.norm, stat.mean, stat.std, stat.min, stat.max) == pytest.approx(
            (float(value.norm()), float(value.mean()), std, float(value.min()), float(value.max())),
            abs=1e-6 * float(value.abs().max()),
            rel=1e-6,
        )
    for name, found in grads.histograms().items():
        value, edges = values[name].flatten(), torch.tensor(found.edges).double()
        for counts, side in ((found.positive, value[value > 0]), (found.negative, -value[value < 0])):
            assert list(counts) == torch.bincount(torch.bucketize(side, edges, right=True) - 1, None, 58).tolist()
        assert found.zeros == int((value == 0).sum())


def check_local(run):
    """The pieces of all ranks cover each gradient, and hold its values."""
    values, local = filled(run), run.grads.local()
    for name, value in values.items():
        covered = torch.zeros(value.shape, device=device())
        if name in local:
            tensor, placement = local[name]
            assert_close(tensor, placement.take(value), 1e-6, name)
            placement.put(torch.ones(tensor.shape), covered)
            tensor.zero_()  # a copy: the step must not notice
        if dist.is_initialized():
            dist.all_reduce(covered)
        assert covered.all() or not value.any()
    if dist.is_initialized():
        check_axes(local)


def part_of(placement):
    return placement.spans, placement.flat and placement.flat.index


def check_axes(local):
    """The ranks that a placement names as its replicas hold the same piece, and those that it is split over do not."""
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, {name: part_of(placement) for name, (_, placement) in local.items()})
    for name, (_, placement) in local.items():
        holders = {rank for rank, theirs in enumerate(everyone) if theirs.get(name) == part_of(placement)}
        # Another flat buffer may be cut so that its rank has none of this parameter.
        empty = {rank for rank, theirs in enumerate(everyone) if placement.flat and name not in theirs}
        assert placement.replicas - len(empty) <= len(holders) <= placement.replicas and not placement.summed_over
        for axis in (*placement.replicated_over, *placement.split_over):
            assert axis.ranks[axis.index] == dist.get_rank()
            same = set(axis.ranks) - empty if axis in placement.replicated_over else {dist.get_rank()}
            assert holders.intersection(axis.ranks) == same, (name, axis)


@conforms("gradient", "accumulation", depth=-1)
def test_reads_match_one_process(setup):
    run = Run(setup)
    grads = run.grads
    assert grads.names == list(grads) == list(run.parameters)
    audit, watches = gradtap.audit(grads), Watches(run)

    def between():
        run.check_gradients()
        check_figures(run)
        check_sketch(grads)

    def after():
        between()
        with without_piggybacking():
            check_figures(run)
        expected = run.expected()
        assert_all_close(dict(grads.items()), expected, run.tolerance)
        assert_all_close(gathered := grads.gather(), expected, run.tolerance)
        assert all(value is None or value.dtype == torch.float32 for value in gathered.values())
        first_names = {parameter: name for name, parameter in run.parameters.items()}
        for name, parameter in run.model.named_parameters(remove_duplicate=False):
            if not parameter.requires_grad:
                assert grads[name] is None
            elif parameter.grad is not None:
                assert_all_close({name: grads[name]}, {name: gathered[first_names[parameter]]}, run.tolerance)
        last = dist.get_world_size() - 1 if dist.is_initialized() else 0
        on_last = grads.gather(dst=last)
        if dist.is_initialized() and dist.get_rank() != last:
            assert on_last == {}
        else:
            assert_all_close(on_last, expected, run.tolerance)
        if "local" not in setup.lacks:
            check_local(run)
        # The tolerance for 16 bits could hide a small tensor that is wrong. Loss scales are powers of two.
        own = run.job.own_gradients() if setup.precision != "fp32" and not setup.pipeline else {}
        for name in filter(own.__contains__, run.parameters):
            assert torch.equal(grads[name].cpu(), own[name].cpu()), name

    run.step(None if "between" in setup.lacks else between, after)

    backwards = []

    def after_backward(_):
        backwards.append(grads.step)
        if "between" not in setup.lacks or setup.pipeline:
            run.check_gradients()
            if len(backwards) == 1 and not setup.pipeline:
                check_distribution(grads)

    def at_the_end():
        run.check_gradients()
        check_contributions(run)
        check_distribution(grads)

    grads.after_backward(after_backward)
    run.attach(contributions=True, updates=True)
    before = run.weights
    run.step(None if "between" in setup.lacks else run.check_gradients, at_the_end)
    assert backwards == [1] * (1 if setup.pipeline else run.recipe.accumulation)
    assert (audit.findings, audit.steps) == ([], 2), audit.findings
    assert all("by design" in why for why in audit.unchecked.values()), audit.unchecked
    watches.check(run, before)
    check_updates(run, before)
    check_state(run)


@conforms("gradient", "reduced", depth=0, where=lambda setup: GPU and (setup.depth == 2 or "offload" in setup.name))
def test_a_call_waits_for_the_gpu_once(setup):
    run = Run(setup, accumulation=1)
    grads = run.grads

    def waits(call):
        with synchronizations() as found:
            call()
        return found

    def after():
        copy, for_the_scale = grads.snapshot(), setup.precision == "fp16"
        for call in (grads.norms, grads.stats, grads.histograms, lambda: grads.cosine(copy)):
            call()  # On its first use a Triton kernel checks itself, and waits for that.
            assert 1 <= len(found := waits(call)) <= 1 + for_the_scale, found
        if "offload" not in setup.name:  # there, data has to cross
            for call in (grads.gather, grads.snapshot, lambda: grads.scale_(1.0), lambda: grads.copy_(copy)):
                assert waits(call) == []

    run.step(after=after)


@conforms("gradient", "checkpointing")
@pytest.mark.parametrize("checkpointing", ["reentrant", pytest.param("plain", marks=pytest.mark.long)])
def test_activation_checkpointing(setup, checkpointing):
    # DDP cannot look for unused parameters through a reentrant checkpoint.
    run = Run(setup, checkpointing=checkpointing, unused=False, accumulation=1 if "accumulation" in setup.faults else 2)
    for _ in range(2):
        run.step(None if "between" in setup.lacks else run.check_gradients, run.check_gradients)


@conforms("gradient", "evaluation", depth=2)
def test_an_evaluation_before_the_step(setup):
    run = Run(setup, accumulation=1 if "accumulation" in setup.faults else 2)

    def evaluate():
        with torch.no_grad():
            run.job.loss(run.job.model, run.job.batch((0, 0, 0)))
        run.follow_gradients()
        run.grads.scale_(2.0)
        for parameter in run.parameters.values():
            if parameter.grad is not None:
                parameter.grad *= 2

    for _ in range(2):
        run.step(None if "between" in setup.lacks else evaluate, evaluate)


@conforms("gradient")
def test_moments_hooks_and_keep(setup):
    run = Run(setup, accumulation=1 if "accumulation" in setup.faults else 2)
    grads, events = run.grads, []
    first, second = grads.names[1], grads.names[0]
    for refused in (grads.norm, grads.zero_, lambda: grads[first]):
        with pytest.raises(gradtap.PhaseError, match="no backward yet"):
            refused()

    grads.before_step(lambda g: events.append(("first", g.step, g.norm() > 0)))
    removed = grads.before_step(lambda g: events.append(("second", g.step)))
    grads.after_step(lambda g: events.append(("after", g.step)))
    run.step()
    for refused in (grads.norms, grads.zero_, grads.gather):
        with pytest.raises(gradtap.PhaseError, match=r"already stepped.*before_step.*keep="):
            refused()
    removed.remove()
    run.step()
    assert events == [("first", 0, True), ("second", 0), ("after", 1), ("first", 1, True), ("after", 2)]

    run.attach(keep=[first])
    kept = {}

    def edit():
        grads.scale_({first: 3.0})
        run.parameters[first].grad *= 3
        kept.update(run.expected())

    run.step(after=edit)
    assert len(events) == 7, "attaching again must not stack hooks"
    assert_close(grads[first], kept[first], 10 * run.tolerance)
    with pytest.raises(gradtap.PhaseError, match="keep= does not cover"):
        grads[second]
    with pytest.raises(gradtap.PhaseError, match="already stepped"):
        grads.select(first).zero_()
    run.attach(keep=True)
    run.step(after=lambda: (run.check_gradients(), kept.update(run.expected())))
    assert_all_close(grads.gather(), kept, run.tolerance)
    assert grads.step == 4

    grads.detach()
    run.grads = None
    run.step()
    assert len(events) == 9
    with pytest.raises(gradtap.GradtapError, match="detached"):
        grads.norm()


@conforms("gradient", "outside")
def test_attaching_after_backward(setup):
    run = Run(setup, attach=False, accumulation=1)

    def attach():
        run.attach()
        if "late-attach" in setup.lacks:
            with pytest.raises(gradtap.PhaseError, match="Attach before backward"):
                run.grads.norm()
        else:
            run.check_gradients()

    run.step(after=attach, check=False)
    run.grads.detach()
    with pytest.raises(gradtap.PhaseError):
        run.attach().norm()


@conforms("rebuild")
def test_looking_changes_nothing(setup):
    results = []
    for attached in (False, True):
        run = Run(setup, attach=attached, keep=True, clip=0.1, accumulation=2)

        def look(grads=run.grads):
            if grads:
                grads.gather(), grads.stats(), grads.histograms(), grads.snapshot().dot(grads.weights)
                with grads.materialize():
                    pass

        for _ in range(3):
            run.step(None if "between" in setup.lacks else look, look, check=False)
            look()
        random_state = torch.get_rng_state()
        results.append((run.losses, run.attach().weights.gather(), random_state))
    (losses, weights, state), (same_losses, same_weights, same_state) = results
    assert losses == same_losses
    assert all(torch.equal(weights[name], same_weights[name]) for name in weights)
    assert torch.equal(state, same_state)
