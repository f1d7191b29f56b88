"""The public names and arguments. A change here breaks programs that were written against a release."""

import inspect
import subprocess
import sys

import pytest

import gradtap

pytestmark = pytest.mark.quick

FUNCTIONS = {
    "attach": "(model, optimizer=None, *, scaler=None, keep=False, timeout=120.0, group=None, contributions=False, "
    "updates=False)",
    "load": "(path)",
    "audit": "(grads, every=1)",
    "guard": "(grads, *, sigma=6.0, window=128)",
    "watch": "(grads, directory, every=1, *, to=(), by=None, histograms=False, ratios=False, updates=False, "
    "noise=None, background=False, activations=False)",
}
ERRORS = ["PhaseError", "RankMismatchError", "UnsupportedError"]
PROPERTIES = ["names", "state_keys", "step", "updates", "weights"]
METHODS = {
    "add_": "(other, alpha=1)",
    "add_noise_": "(std, seed)",
    "after_backward": "(fn)",
    "after_step": "(fn)",
    "apply_": "(fn, *others)",
    "before_step": "(fn)",
    "clip_norm_": "(max_norm, ord=2)",
    "clip_value_": "(limit)",
    "contributions": "()",
    "copy_": "(other)",
    "cosine": "(other)",
    "cosines": "(other, by=None)",
    "deliver": "(mapping)",
    "delivering": "()",
    "detach": "()",
    "dot": "(other)",
    "dots": "(other, by=None)",
    "gather": "(dst=None, device=None)",
    "histograms": "()",
    "items": "()",
    "keys": "()",
    "local": "()",
    "mask_": "(mapping)",
    "materialize": "()",
    "mul_": "(other)",
    "noise_scale": "(batch_size)",
    "norm": "(ord=2)",
    "norms": "(ord=2)",
    "quantile": "(q)",
    "save": "(path)",
    "scale_": "(factor)",
    "select": "(*patterns)",
    "sketch": "(size, seed=0)",
    "skip_step": "()",
    "slice_norms": "(dim=0)",
    "snapshot": "()",
    "state": "(key)",
    "stats": "(by=None)",
    "transform_": "(fn)",
    "update": "(mapping)",
    "zero_": "()",
}


def arguments_of(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def test_the_module():
    assert sorted(gradtap.__all__) == sorted([*FUNCTIONS, *ERRORS, "GradtapError", "GradtapWarning", "Gradients"])
    assert {name: arguments_of(getattr(gradtap, name)) for name in FUNCTIONS} == FUNCTIONS
    assert all(issubclass(getattr(gradtap, name), gradtap.GradtapError) for name in ERRORS)


def test_the_object():
    public = [name for name in dir(gradtap.Gradients) if not name.startswith("_")]
    assert public == sorted([*METHODS, *PROPERTIES])
    assert {name: arguments_of(getattr(gradtap.Gradients, name)) for name in METHODS} == METHODS
    assert all(getattr(gradtap.Gradients, name).__doc__ for name in public)


def test_attaching_imports_no_engine():
    program = """if True:
        import sys, torch, gradtap
        assert "torch._dynamo" not in sys.modules
        model = torch.nn.Linear(2, 2)
        grads = gradtap.attach(model, torch.optim.SGD(model.parameters()))
        model(torch.ones(2)).sum().backward()
        print(grads.norms()["bias"] ** 2)
        heavy = {"deepspeed", "colossalai", "megatron", "transformers", "accelerate", "lightning", "plotly", "wandb"}
        print(sorted(heavy & set(sys.modules)))
    """
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    square, imported = output.splitlines()
    assert (float(square), imported) == (pytest.approx(2), "[]")
