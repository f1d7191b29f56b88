"""One GPU and a Llama of 1.1B parameters: each call beside one read of the gradient, and monitors as shares of a step.

    python -m benchmarks.gpu [--dtype bfloat16] [--tokens 8192]

It runs with the Triton kernels and then without. A kernel that fails its check is an error here. `--tiny` runs a small
model on a CPU, which only shows that the script works.
"""

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
import time
import warnings

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import gradtap
from benchmarks.workload import say
from gradtap.kernels import fused

SEQUENCE, STEPS = 2048, 8

IN_BACKGROUND = "`watch(background=True)`"
MONITORS = {
    IN_BACKGROUND: functools.partial(gradtap.watch, background=True),
    "With `activations=True`": functools.partial(gradtap.watch, background=True, activations=True),
    "`watch`": gradtap.watch,
    "`audit`": lambda grads, _: gradtap.audit(grads),
}
TARGETS = {IN_BACKGROUND: "1%", "`audit`": "10%"}


class Loop:
    def __init__(self, arguments):
        self.device = torch.device("cpu" if arguments.tiny else "cuda")
        layers, width, hidden, vocabulary = (1, 64, 64, 99) if arguments.tiny else (22, 2048, 5632, 32000)
        sizes = {"hidden_size": width, "intermediate_size": hidden, "vocab_size": vocabulary}
        config = LlamaConfig(num_hidden_layers=layers, num_attention_heads=32, num_key_value_heads=8, **sizes)
        with self.device:
            self.model = LlamaForCausalLM(config).to(getattr(torch, arguments.dtype))
            shape = (1, 8) if arguments.tiny else (max(arguments.tokens // SEQUENCE, 1), SEQUENCE)
            self.tokens = torch.randint(vocabulary, shape)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)

    def backward(self):
        with torch.autocast(self.device.type, torch.bfloat16):
            loss = self.model(input_ids=self.tokens, labels=self.tokens, use_cache=False).loss
        loss.backward()

    def steps(self, count):
        for _ in range(count):
            self.optimizer.zero_grad()
            self.backward()
            self.optimizer.step()

    def milliseconds(self, work):
        wait = torch.cuda.synchronize if self.device.type == "cuda" else lambda: None
        wait()
        began = time.perf_counter()
        work()
        wait()
        return 1e3 * (time.perf_counter() - began)


def time_calls(loop, route, repeats):
    grads = gradtap.attach(loop.model, loop.optimizer)
    loop.backward()
    flat = torch.cat([parameter.grad.flatten() for parameter in loop.model.parameters()])
    calls = {
        "one read": flat.sum,
        "`norms()`": grads.norms,
        "`stats()`": grads.stats,
        "`histograms()`": grads.histograms,
        "`dots(weights)`, which reads two": lambda: grads.dots(grads.weights),
        "`sketch(64)`": lambda: grads.sketch(64),
    }
    turns = [[loop.milliseconds(call) for call in calls.values()] for _ in range(repeats + 1)][1:]
    times = list(map(statistics.median, zip(*turns, strict=True)))
    for name, own in zip(calls, times, strict=True):
        say(route, name, f"{own:.2f}", f"{own / times[0]:.2f}× one read", "1.5×" if name == "`stats()`" else "")
    grads.detach()


def time_monitors(loop, route, repeats):
    """The host is left to run ahead for several steps, as in training, so that any wait of a monitor shows."""
    times = {name: [] for name in (None, *MONITORS) if route != "torch" or name in (None, IN_BACKGROUND)}
    for _ in range(repeats):
        for name, found in times.items():
            with contextlib.ExitStack() as cleanup:
                if name:
                    directory = cleanup.enter_context(tempfile.TemporaryDirectory())
                    cleanup.callback((grads := gradtap.attach(loop.model, loop.optimizer)).detach)
                    cleanup.callback(MONITORS[name](grads, directory).remove)
                loop.steps(2)
                found.append(loop.milliseconds(lambda: loop.steps(STEPS)) / STEPS)
    plain = statistics.median(times.pop(None))
    for name, found in times.items():
        extra = statistics.median(found) - plain
        say(route, name, f"{extra:.2f}", f"{extra / plain:.2%} of a step of {plain:.0f} ms", TARGETS.get(name, ""))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"], help="of the parameters")
    parser.add_argument("--tokens", type=int, default=8192, help="in a step")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if not options.tiny and not (torch.cuda.is_available() and fused.may_serve(torch.zeros(1, device="cuda"))):
        parser.error(f"this needs a GPU and Triton, and {fused.SWITCH} must not be 0")
    warnings.filterwarnings("error", "gradtap's Triton kernel")
    training = Loop(options)
    say("Route", "Call", "ms", "Share", "Target", header=True)
    for label, switch in [("CPU", "0")] if options.tiny else [("Triton", "1"), ("torch", "0")]:
        os.environ[fused.SWITCH] = switch
        time_calls(training, label, 4 * options.repeats)
        time_monitors(training, label, options.repeats)
