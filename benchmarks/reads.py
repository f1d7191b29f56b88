"""gradtap's calls beside each engine's own way.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.reads [--gpu] [ENGINE ...]
"""

import torch
import torch.distributed as dist

from benchmarks.workload import device, llama, medians, say, start, wrap

TARGETS = {"norms()": (15, 40), "stats()": (4, 15), "gather()": (2, 15)}


def peers(loop, values):
    """For each of gradtap's calls, the engine's own way to the same result: its name, and a function."""
    parameters = loop.parameters
    if loop.engine == "fsdp2":
        norms = "p.grad.norm().full_tensor()", lambda: [p.grad.norm().full_tensor() for p in parameters]
        return {
            "norms()": norms,
            "stats()": norms,
            "gather()": ("full_tensor()", lambda: [p.grad.full_tensor() for p in parameters]),
            "norm()": (
                "get_total_norm",
                lambda: torch.nn.utils.get_total_norm([p.grad for p in parameters]).full_tensor().item(),
            ),
        }
    if loop.engine == "fsdp1":

        def summon():
            with type(loop.model).summon_full_params(loop.model, with_grads=True):
                return [p.grad.clone() for p in parameters]

        return {"gather()": ("summon_full_params", summon)}
    if loop.engine == "colossalai":
        return {"gather()": ("get_param_grad", lambda: [loop.optimizer.get_param_grad(p) for p in parameters])}

    from deepspeed.utils import safe_get_full_grad, safe_set_full_grad

    norms = "safe_get_full_grad().norm()", lambda: [safe_get_full_grad(p).norm() for p in parameters]
    return {
        "norms()": norms,
        "stats()": norms,
        "gather()": ("safe_get_full_grad", lambda: [safe_get_full_grad(p) for p in parameters]),
        "update()": (
            "safe_set_full_grad",
            lambda: [safe_set_full_grad(p, value) for p, value in zip(parameters, values.values(), strict=True)],
        ),
    }


def measure(engine, lora, repeats):
    loop = wrap(llama(lora), engine)
    grads = loop.attach()
    loop.backward()
    values = grads.gather()
    ours = {
        "norms()": grads.norms,
        "stats()": grads.stats,
        "gather()": grads.gather,
        "norm()": grads.norm,
        "update()": lambda: grads.update(values),
    }
    shard = torch.cat([piece.tensor.flatten() for piece in grads.local().values()])
    figures = torch.zeros(len(grads), dtype=torch.float64, device=device())

    def floor():
        figures[0] = torch.linalg.vector_norm(shard)
        dist.all_reduce(figures)
        return figures.tolist()

    theirs = peers(loop, values)
    found = medians({"floor": floor, **{call: ours[call] for call in theirs}, **dict(theirs.values())}, repeats)
    for call, (peer, _) in theirs.items():
        target = f"{TARGETS[call][lora]}×" if call in TARGETS and engine in ("zero2", "zero3", "fsdp2") else ""
        above = f"{found['floor']:.1f} ({found[call] / found['floor']:.1f}×)" if call == "norms()" else ""
        ratio = f"{found[peer] / found[call]:.1f}×"
        say(
            engine,
            "LoRA" if lora else "full",
            f"`{call}`",
            f"{found[call]:.1f}",
            f"`{peer}`",
            f"{found[peer]:.0f}",
            ratio,
            target,
            above,
        )
    grads.detach()


if __name__ == "__main__":
    arguments = start(__doc__, ["zero2", "zero3", "fsdp2", "fsdp1"])
    say("Engine", "Model", "Call", "ms", "Peer", "ms", "Speed-up", "Target", "Floor, ms", header=True)
    for name in arguments.engines:
        for with_lora in (False, True):
            measure(name, with_lora, arguments.repeats)
    dist.destroy_process_group()
