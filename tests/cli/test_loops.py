"""`check` and `run --watch` on loops that people write by hand: several models, no wrapper, no optimizer."""

import contextlib
import copy
import gc
import json

import lightning
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradtap
from gallery.common import adamw
from gradtap import cli
from gradtap.launch.orders import Orders
from tests.cli.forked import become_worker, checked, kinds
from tests.cli.test_run import logged_norms, run_on_ranks, start_as_worker

STEPS = 30


class Actor(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


class Critic(Actor):
    pass


def inputs(step):
    """This rank's share of a batch."""
    batch = torch.randn(12, 8, generator=torch.Generator().manual_seed(step))
    return batch.chunk(dist.get_world_size())[dist.get_rank()] if dist.is_initialized() else batch


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor.detach().div_(dist.get_world_size()))


def stepped(optimizer, norms):
    gradients = [p.grad.flatten() for group in optimizer.param_groups for p in group["params"]]
    norms.append(float(torch.cat(gradients).norm()))
    optimizer.step()


def head_and_temperature(around=False, averaged=True):
    body, head, scale = DistributedDataParallel(Actor()), DistributedDataParallel(Critic()), nn.Parameter(torch.ones(1))
    optimizer, norms = adamw([*body.parameters(), *head.parameters(), scale]), []
    for step in range(STEPS):
        optimizer.zero_grad()
        (scale * (head.module if around else head)(body(inputs(step)))).square().mean().backward()
        average([scale.grad] * averaged)
        stepped(optimizer, norms)
    return {"": norms}


def cached_gradients():
    """The loss is a leaf, and its hook runs the model's backwards."""
    model = DistributedDataParallel(Actor()) if dist.is_initialized() else Actor()
    optimizer, norms = adamw(model.parameters()), []

    def loss_of(chunks):
        with torch.no_grad():
            outputs = [model(chunk).requires_grad_() for chunk in chunks]
        (loss := torch.cat(outputs).square().mean()).backward()

        @torch.enable_grad()
        def replay(factor):
            for chunk, output in zip(chunks, outputs, strict=True):
                model(chunk).backward(factor * output.grad)

        (loss := loss.detach().requires_grad_()).register_hook(replay)
        return loss

    for step in range(STEPS):
        optimizer.zero_grad()
        for half in inputs(step).chunk(2):
            (loss_of(half.chunk(3)) / 2).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 1e-3)))
        optimizer.step()
    return {"": norms}


class Wrapper(torch.optim.Optimizer):
    """Torch learns of it at its first `zero_grad`."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}

    def step(self):
        self.inner.step()


def wrapped_without_init():
    model = Actor()
    optimizer, norms = Wrapper(adamw(model.parameters())), []
    for step in range(STEPS):
        optimizer.zero_grad()
        model(inputs(step)).square().mean().backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 1e-3)))
        optimizer.step()
    return {"": norms}


def freezing_in_turn():
    models = {"actor": Actor(), "critic": Critic()}
    optimizers, norms = {name: adamw(one.parameters()) for name, one in models.items()}, {"actor": [], "critic": []}
    for step in range(STEPS):
        for name in "critic", "actor":
            for other, model in models.items():
                model.requires_grad_(other == name)
            optimizers[name].zero_grad()
            models["critic"](models["actor"](inputs(step))).square().mean().backward()
            stepped(optimizers[name], norms[name])
    return norms


def actor_and_critic(every=1, forgets=False, mean=True, offset=0):
    actor, critic, log_alpha = Actor(), Critic(), torch.zeros(1, requires_grad=True)
    optimizers = {
        "actor": adamw(actor.parameters()),
        "critic": adamw(critic.parameters()),
        "tensor": adamw([log_alpha]),
    }
    norms = {name: [] for name in optimizers}
    for step in range(STEPS):
        losses = {
            "actor": lambda x: critic(actor(x)).square().mean(),
            "critic": lambda x: (critic(x) - 1).square().mean() * (1 if mean else len(x)),
            "tensor": lambda x: (log_alpha.exp() * x.square()).mean(),
        }
        for name, optimizer in optimizers.items():
            if name != "critic" or step % every == offset:
                optimizer.zero_grad()
                losses[name](inputs(step)).backward()
                if not (forgets and name == "critic"):
                    average(parameter.grad for parameter in optimizer.param_groups[0]["params"])
                stepped(optimizer, norms[name])
    return norms


class Gan(lightning.LightningModule):
    def __init__(self, generator_first, clears, toggles):
        super().__init__()
        self.automatic_optimization, self.generator_first, self.clears = False, generator_first, clears
        self.toggles = toggles
        self.generator, self.discriminator, self.norms = Actor(), Critic(), {"generator": [], "discriminator": []}

    def training_step(self, real):
        losses = [
            lambda: (self.discriminator(self.generator(real)) - 1).square().mean(),
            lambda: self.discriminator(self.generator(real).detach()).square().mean(),
        ]
        turns = list(zip(self.norms, self.optimizers(), losses, strict=True))
        for name, optimizer, loss in turns if self.generator_first else reversed(turns):
            if self.clears or name == "generator":
                optimizer.zero_grad()
            if self.toggles:
                self.toggle_optimizer(optimizer)
            self.manual_backward(loss())
            stepped(optimizer, self.norms[name])
            if self.toggles:
                self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [adamw(self.generator.parameters()), adamw(self.discriminator.parameters())]


def gan(generator_first=False, clears=True, toggles=False, prepare=lambda trainer: None):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    module, batches = Gan(generator_first, clears, toggles), [inputs(step) for step in range(8)]
    ranks = {"strategy": "ddp_find_unused_parameters_true", "devices": 2} if dist.is_initialized() else {}
    prepare(trainer := lightning.Trainer(max_epochs=1, accelerator="cpu", **ranks, **quiet))
    trainer.fit(module, iter(batches))
    return module.norms


def by_hand(alias=False, updates=True):
    """The teacher gets a gradient too, which nothing uses."""
    model, teacher, norms = Actor(), Critic().requires_grad_(alias), []
    for step in range(STEPS if updates else 200):
        model.zero_grad()
        for part in inputs(step).chunk(2):
            (model(part) - teacher(part)).square().mean().backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
        for parameter in model.parameters() if updates else ():
            if alias:
                parameter.data.add_(parameter.grad, alpha=-0.1)
            else:
                with torch.no_grad():
                    parameter -= 0.1 * parameter.grad
    return {"": norms}


def two_by_hand():
    models = Actor(), Critic()
    for step in range(STEPS):
        (model := models[step % 2]).zero_grad()
        model(inputs(step)).square().mean().backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad


def one_step(optimizer, loss):
    optimizer.zero_grad()
    loss.square().mean().backward()
    optimizer.step()


def shared_parameters():
    actor, critic = Actor(), Critic()
    optimizers = [adamw(nn.ModuleList(some).parameters()) for some in ([actor], [critic], [actor, critic])]
    for step in range(STEPS):
        one_step(optimizers[step % 3], critic(actor(inputs(step))))


def late_temperature():
    model, log_alpha = Actor(), torch.zeros(1, requires_grad=True)
    optimizers = adamw(model.parameters()), adamw([log_alpha])
    for step in range(STEPS):
        one_step(optimizers[0], model(inputs(step)))


def saliency_first():
    model = Actor()
    for step in range(140):
        model(inputs(step)).square().mean().backward()
    optimizer = adamw(model.parameters())
    for step in range(STEPS):
        one_step(optimizer, model(inputs(step)))


def attack_with_an_optimizer():
    model = DistributedDataParallel(Actor())
    optimizer = adamw(model.parameters())
    for step in range(STEPS):
        attack = adamw([shift := inputs(STEPS + step).clone().requires_grad_()])
        for _ in range(3):
            one_step(attack, model(inputs(step) + shift))
        one_step(optimizer, model(inputs(step) + shift.detach()))


def in_backward():
    model, squares, norms = Actor(), [], []
    optimizers = {parameter: adamw([parameter]) for parameter in model.parameters()}

    def step_and_free(parameter):
        squares.append(float(parameter.grad.square().sum()))
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step_and_free)
    for step in range(STEPS):
        model(inputs(step)).square().mean().backward()
        assert all(parameter.grad is None for parameter in optimizers)
        norms.append(sum(squares[-4:]) ** 0.5)
    return {"": norms}


def two_on_one_backward():
    encoder, decoder, norms = Actor(), Critic(), []
    optimizers = adamw(encoder.parameters()), adamw(decoder.parameters())
    for step in range(8):
        decoder(encoder(inputs(step))).square().mean().backward()
        norms.append(float(nn.utils.get_total_norm([p.grad for p in (*encoder.parameters(), *decoder.parameters())])))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return {"": norms}


def own_masters(sharded=False, by_shard=False, prepare=lambda model, optimizer: None, trained=0, copies=0):
    models, norms = [Actor().bfloat16()], []
    models += [copy.deepcopy(models[0]) for _ in range(copies)]  # as a reference model or a moving average begins
    model = models[trained]
    if sharded:
        model = FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))
    pairs = [(p, p.detach().float().requires_grad_()) for p in model.parameters()]
    masters = [master for _, master in pairs]
    prepare(model, optimizer := adamw(masters))
    for step in range(8):
        model(inputs(step).bfloat16()).float().square().mean().backward()
        for p, master in pairs:
            master.grad, p.grad = None if p.grad is None else p.grad.float(), None
        square = sum(master.grad.square().sum() for master in masters if master.grad is not None)
        if sharded and not by_shard:
            dist.all_reduce(square)
        norms.append(float(square.sqrt()))
        nn.utils.clip_grads_with_norm_(masters, 0.0123, square.sqrt())
        optimizer.step()
        for p, master in pairs:
            p.detach().copy_(master.detach())
    return {"": norms}


def twins(shares_trunk=False, by_hand=False):
    first, second = Actor(), Actor()
    second[0] = first[0] if shares_trunk else second[0]
    parameters = list(dict.fromkeys([*first.parameters(), *second.parameters()]))
    optimizer = None if by_hand else adamw(parameters)
    for step in range(STEPS):
        first.zero_grad(), second.zero_grad()
        second(first(inputs(step))).square().mean().backward()
        average(p.grad for p in parameters)
        for p in parameters if by_hand else ():
            p.data -= 0.1 * p.grad
        if optimizer:
            optimizer.step()


def discarded_optimizer():
    """It is in a cycle, which the collector has reached on one rank."""
    gc.disable()
    model = DistributedDataParallel(Actor())
    cycle = [torch.optim.SGD(model.parameters(), 0.1)]
    cycle.append(cycle)
    del cycle
    if dist.get_rank() == 0:
        gc.collect()
    optimizer = adamw(model.parameters())
    for step in range(STEPS):
        model(inputs(step)).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()


def adversarial(set_to_none=True, attacks=True):
    model = Actor()
    optimizer = adamw(model.parameters())
    for step in range(STEPS):
        shift = torch.zeros(12, 8, requires_grad=attacks)
        model(inputs(STEPS + step) + shift).square().mean().backward()
        optimizer.zero_grad(set_to_none)
        model(inputs(step) + (0.1 * shift.grad.sign() if attacks else 0)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)


def local_sgd(hook=False):
    model = DistributedDataParallel(Actor()) if hook else Actor()
    if hook:
        model.register_comm_hook(
            PostLocalSGDState(None, None, 1, post_local_gradient_allreduce=False), post_localSGD_hook
        )
    optimizer = adamw(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        model(inputs(step)).square().mean().backward()
        optimizer.step()
        average(model.parameters() if step % 6 == 5 else ())


def own_counts(clips):
    model = fully_shard(Actor())
    optimizer = adamw(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        model(inputs(step)).square().sum().backward()
        for parameter in model.parameters():
            parameter.grad.div_(37 + 4 * dist.get_rank())
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()


def unfrozen_under_ddp():
    (model := Actor())[0].requires_grad_(False)
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.Adam(model.parameters())
    warning = pytest.warns(gradtap.GradtapWarning, match="step 1 could not be audited")
    with warning if dist.get_rank() == 0 else contextlib.nullcontext():
        for step in range(6):
            wrapped(inputs(step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            model.requires_grad_(True)


def line_search():
    optimizer = torch.optim.LBFGS((model := Actor()).parameters(), lr=0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long())).backward()
        return loss

    for step in range(8):
        x = inputs(step)
        optimizer.step(closure)


@pytest.mark.parametrize(
    ("script", "ranks", "options", "parameters", "notes"),
    [
        (head_and_temperature, 2, {}, 9, []),
        (actor_and_critic, 2, {"every": 5, "offset": 4}, 9, []),
        (gan, 0, {}, 8, []),
        (gan, 0, {"generator_first": True}, 8, []),
        (gan, 2, {"generator_first": True, "toggles": True}, 8, []),
        (by_hand, 0, {}, 4, []),
        (cached_gradients, 2, {}, 4, []),
        (attack_with_an_optimizer, 2, {}, 4, []),
        (saliency_first, 0, {}, 4, []),
        (line_search, 0, {}, 4, []),
        (in_backward, 0, {}, 4, []),
        (own_masters, 2, {"sharded": True}, 4, []),
        (own_masters, 0, {"copies": 2, "trained": 1}, 4, []),
        (twins, 2, {"shares_trunk": True}, 6, []),
        (twins, 2, {"by_hand": True}, 8, []),
        (discarded_optimizer, 2, {}, 4, []),
        (adversarial, 0, {}, 4, ["batches"]),
        (adversarial, 0, {"set_to_none": False}, 4, ["batches"]),
        (local_sgd, 2, {}, 4, ["replicas"]),
        (local_sgd, 2, {"hook": True}, 4, ["replicas"]),
    ],
)
def test_a_sound_loop_is_covered_whole(script, ranks, options, parameters, notes):
    trial = (result := checked(lambda: script(**options), ranks)).trial
    assert kinds(result) == [] and [note.kind for note in trial.notes] == notes, result
    assert trial.steps >= 3 and trial.parameters == parameters, result
    assert "the backwards of each step add up" in trial.passed, result


def test_a_wrapper_that_torch_learns_of_late_leaves_nothing_unchecked():
    trial = checked(wrapped_without_init, 0).trial
    assert "the weights move" in trial.passed and trial.left_out == {}


@pytest.mark.parametrize(
    ("script", "ranks", "options", "kind", "says"),
    [
        (head_and_temperature, 2, {"around": True}, "replicas", "critic.0.weight"),
        (head_and_temperature, 2, {"averaged": False}, "replicas", "in optimizer.group0.8."),
        (actor_and_critic, 2, {"forgets": True}, "replicas", "in the training of critic"),
        (gan, 0, {"clears": False}, "leftover", "in the training of discriminator"),
        (own_masters, 2, {"sharded": True, "by_shard": True}, "clipping", "the norm of its own part"),
        (adversarial, 0, {"attacks": False}, "batches", "only the last 1 of 2 counts"),
        (own_counts, 2, {"clips": False}, "factor", "rank 0 divided its part by 37, and rank 1 by 41"),
        (own_counts, 2, {"clips": True}, "factor", "rank 0 divided its part by 37, and rank 1 by 41"),
    ],
)
def test_a_fault_is_found_wherever_it_is(script, ranks, options, kind, says):
    result = checked(lambda: script(**options), ranks)
    assert kinds(result) == [kind] and says in result.findings[0].message, result


@pytest.mark.parametrize(
    ("script", "ranks", "options", "reason"),
    [
        (actor_and_critic, 1, {"every": 99, "offset": 98}, "2.bias of critic: their optimizer took no step"),
        (by_hand, 0, {"updates": False}, "never took an optimizer step"),
        (two_by_hand, 0, {}, "its models cannot be told apart"),
        (shared_parameters, 0, {}, "take turns on parameters that they share"),
        (late_temperature, 0, {}, "tensor: their optimizer took no step"),
        (in_backward, 2, {}, "step inside backward"),
        (unfrozen_under_ddp, 2, {}, "which DDP ignores or found frozen"),
    ],
)
def test_what_was_not_audited_gets_no_ok(script, ranks, options, reason):
    result = checked(lambda: script(**options), ranks)
    assert result.findings == [] and reason in result.error, result


def test_against_compares_every_model():
    def script():
        actor_and_critic(mean=False)

    result = checked(script, 2, against=script)
    assert kinds(result) == ["factor"] and "in the training of critic" in result.findings[0].message, result


@pytest.mark.parametrize(
    ("script", "ranks", "options", "first"),
    [
        (head_and_temperature, 2, {}, 0),
        (actor_and_critic, 2, {"every": 5}, 1),
        (gan, 0, {}, 0),
        (gan, 0, {"generator_first": True}, 1),
        (gan, 2, {"generator_first": True, "toggles": True}, 0),
        (freezing_in_turn, 0, {}, 0),
        (by_hand, 0, {}, 0),
        (cached_gradients, 0, {}, 0),
        (cached_gradients, 2, {}, 0),
        (wrapped_without_init, 0, {}, 0),
        (in_backward, 0, {}, 0),
        (two_on_one_backward, 0, {}, 0),
        (own_masters, 0, {}, 0),
        (own_masters, 0, {"copies": 2, "trained": 1}, 0),
    ],
)
def test_each_model_has_a_log_of_what_it_steps_on(script, ranks, options, first, tmp_path, capfd):
    def body():
        start_as_worker(tmp_path)
        return script(**options)

    norms = run_on_ranks(body, ranks)[0]
    for name, true in norms.items():
        start = first * (
            name in ("generator", "actor")
        )  # Its first step was over before it showed that they take turns.
        assert logged_norms(tmp_path / name) == pytest.approx(dict(list(enumerate(true))[start:]), rel=1e-5), name
    capfd.readouterr()
    assert cli.main(["report", "--json", str(tmp_path)]) == 0
    assert {run["path"] for run in json.loads(capfd.readouterr().out)["runs"]} == {str(tmp_path / n) for n in norms}


@pytest.mark.parametrize("forgets", [False, True])
def test_run_names_the_model_whose_optimizer_never_steps(forgets, tmp_path, capfd):
    def body():
        become_worker(Orders(audit=True), tmp_path)
        actor, critic = Actor(), Critic()
        optimizers = adamw(actor.parameters()), adamw(critic.parameters())
        for step in range(4):
            critic(actor(inputs(step))).square().mean().backward()
            for optimizer in optimizers[: 2 - forgets]:
                optimizer.step()
            actor.zero_grad(), critic.zero_grad()

    run_on_ranks(body, 0)
    said = [line for line in capfd.readouterr().err.splitlines() if "never took a step" in line]
    assert len(said) == forgets and all(
        "left out 0.weight, 0.bias, 2.weight, 2.bias of critic" in line for line in said
    )


def test_a_loop_with_no_optimizer_logs_only_what_it_updates(tmp_path):
    def body():
        start_as_worker(tmp_path)
        return by_hand(alias=True)[""]

    (true,) = run_on_ranks(body, 0)
    assert list(logged_norms(tmp_path).values()) == pytest.approx(true[1:], rel=1e-5)


@pytest.mark.parametrize(("ranks", "generator_first"), [(0, False), (0, True), (2, False)])
def test_a_trainer_that_the_script_attaches_to_has_a_log_for_each_turn(ranks, generator_first, tmp_path):
    def body():
        audits, read = [], []

        def prepare(trainer):
            grads = gradtap.attach(trainer)
            grads.before_step(lambda grads: read.append(grads.norm()))
            gradtap.watch(grads, tmp_path)
            audits.append(gradtap.audit(grads))

        norms = gan(generator_first, toggles=bool(ranks), prepare=prepare)
        assert audits[0].findings == [] and "the weights move" in audits[0].passed
        turns = list(norms.values())[:: 1 if generator_first else -1]
        assert read[2:] == pytest.approx([norm for pair in zip(*turns, strict=True) for norm in pair][2:], rel=1e-5)
        return norms

    for name, true in run_on_ranks(body, ranks)[0].items():
        first = int(generator_first and name == "generator")
        assert logged_norms(tmp_path / name) == pytest.approx(dict(list(enumerate(true))[first:]), rel=1e-5), name
    assert not (tmp_path / "gradients.jsonl").exists()


def test_master_weights_of_the_scripts_own_are_watched_before_their_clipping(tmp_path):
    def body():
        return own_masters(True, prepare=lambda *both: gradtap.watch(gradtap.attach(*both), tmp_path))[""]

    true = run_on_ranks(body, 2)[0]
    assert list(logged_norms(tmp_path).values()) == pytest.approx(true, rel=1e-5)


def test_a_model_is_never_asked_for_its_length():
    """Before torch 2.16, a compiled one raises as this does."""

    class Unsized(Actor):
        def __len__(self):
            raise TypeError("no len()")

    def script():
        optimizer = adamw((model := Unsized()).parameters())
        for _ in range(STEPS):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert (result := checked(script, 0)).trial.steps == 3 and kinds(result) == []


def test_a_lazy_module_is_attached_once_it_has_its_shapes():
    def script():
        optimizer = adamw((model := nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 1))).parameters())
        for _ in range(STEPS):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert kinds(result := checked(script, 0)) == [] and (result.trial.steps, result.trial.parameters) == (3, 4)
    with pytest.raises(gradtap.GradtapError, match=r"'weight' is lazy.* one forward before attaching"):
        gradtap.attach(nn.LazyLinear(8))
